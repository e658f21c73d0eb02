"""The terms of a rationale, in any language and with no dictionary."""

import re
import unicodedata
from functools import cache, lru_cache
from importlib.resources import files
from itertools import chain
from typing import NamedTuple

_MOST_CHARACTERS = 2_000
_STEM = 6  # letters. Most languages inflect at the end of a word
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"  # Thai to Chinese
_MARKS = "\u0300-\u036f\u0591-\u05c7\u064b-\u065f\u0900-\u0963\u0970-\u0dff"  # vowel signs, which \w leaves out
_WORD = re.compile(rf"([{_UNSPACED}]+)|(?:[^\W_{_UNSPACED}]|[{_MARKS}])+|([.!?:;](?!\w)|。)")
_HIRAGANA = re.compile("[\u3040-\u309f]")  # the grammar of Japanese
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+(?![a-z\d])|(?<=。)|\n+")
_ENDING = re.compile(r"(?<=...)(?:ations?|ings?|ed|ly|en|[aeiouyáéíóаеийоуыьюя]+s?|(?<!s)s)$")


class Word(NamedTuple):
    """A word, and the term that it counts as. A number, a common word or the end of a sentence has none."""

    text: str
    term: str = ""


def words_of(text: str) -> list[Word]:
    return list(chain.from_iterable(map(_words, text[:_MOST_CHARACTERS].split())))


def terms_of(text: str) -> tuple[str, ...]:
    """Each once."""
    return tuple(dict.fromkeys(chain.from_iterable(map(_terms, text[:_MOST_CHARACTERS].split()))))


def sentences_of(text: str) -> list[str]:
    return [" ".join(sentence.split()) for sentence in _SENTENCE_END.split(text[:_MOST_CHARACTERS].strip())]


@lru_cache(maxsize=20_000)
def _terms(chunk: str) -> list[str]:
    return [word.term for word in _words(chunk) if word.term]


def _words(chunk: str) -> list[Word]:
    found = []
    for match in _WORD.finditer(unicodedata.normalize("NFKC", chunk).lower()):
        word = match[0]
        if match[1]:  # a script without spaces, in which most words are two characters long
            pairs = [word[at : at + 2] for at in range(len(word) - 1)]
            found += [Word(pair, "" if _HIRAGANA.search(pair) else pair) for pair in pairs]
        elif match[2]:
            found.append(Word("."))
        elif not word.isalpha() and any(map(str.isdigit, word)):
            found.append(Word("0"))
        else:
            is_common = len(word) < 2 or word in _common_words()
            stem = word[:2] if "가" <= word[0] <= "힣" else _ENDING.sub("", word)[:_STEM]  # Korean is in syllables
            found.append(Word(word, "" if is_common else stem))
    return found


@cache
def _common_words() -> frozenset[str]:
    return frozenset(re.sub("#.*", "", (files(__package__) / "common_words.txt").read_text(encoding="utf-8")).split())
