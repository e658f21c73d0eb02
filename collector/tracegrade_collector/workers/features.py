"""A trace as the learner of suspects sees it: numbered slots in place of its words and attributes.

Many words share each slot, and their order is lost. Only the start of a long text is read.
"""

import math
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import islice
from zlib import crc32

import msgspec

from tracegrade.annotation import Result
from tracegrade.traces import Trace
from tracegrade.traces.values import decode
from tracegrade_collector.workers.traits import names_a_person, resource_traits, traits_of

# Stored learners depend on these slots, and on how each is found. A change needs a new format in `scoring/suspects`.
WORDS = range(2**14)
FACTS = range(WORDS.stop, WORDS.stop + 2**12)  # attributes, tools and models
SIGNS = range(FACTS.stop, FACTS.stop + 2**9)  # errors, and other scorers' results
NUMBERS = range(SIGNS.stop, SIGNS.stop + 2**9)

_ANSWER_WORDS, _QUESTION_WORDS, _DOCUMENT_CHARACTERS, _MOST_NUMBERS = 80, 40, 8000, 16
_MOST_PARTS = 4
_SPACED = bytes(byte if byte > 127 or chr(byte).isalnum() else 32 for byte in range(256)).lower()
_UNSPACED_BYTES = 30  # a longer "word" is a sentence, in a script that has no spaces
_LARGEST = 1e15  # whose square still fits the learner's tables
_NUMBER_TAGS = (b"\x18", b"\x21")  # of an `AnyValue` that is an integer or a double


class Features(msgspec.Struct, array_like=True, gc=False):
    """Each list holds slots."""

    answer: list[int]
    opening: list[int]  # the answer's first word, and its first two
    question: list[int]
    facts: list[int]
    signs: list[int]
    numbers: dict[int, float]


@lru_cache(maxsize=4096)
def slot_of(kind: range, *name: object) -> int:
    return kind[crc32(ascii(name).encode()) % len(kind)]


UNSUPPORTED = slot_of(NUMBERS, "unsupported")  # the share of the answer's words that its documents lack
_ECHOED = slot_of(NUMBERS, "echoed")  # the share of the question's words that the answer has
_SIZES = [slot_of(NUMBERS, name) for name in ("answer", "question", "spans", "tools", "documents", "duration")]


def features_of(trace: Trace, parts: Sequence[Trace] = ()) -> Features:
    """For a scorer with `on_spans`, the words are those of the `parts` that it would judge."""
    spans, root = trace.data.spans, trace.root
    subjects = parts[:_MOST_PARTS] or [trace]
    answer, question, answered, asked = "", "", [], []
    for subject in subjects:
        answer, question = answer + (subject.answer or ""), question + (subject.question or "")
        answered += _words(subject.answer or "", _ANSWER_WORDS // len(subjects))
        asked += _words(subject.question or "", _QUESTION_WORDS // len(subjects))
    said, wanted = set(answered), set(asked)
    kinds = [span.span_type for span in spans]
    documents = trace.documents if "RETRIEVER" in kinds else []
    milliseconds = max(root.view.end - root.view.start, 0) / 1e6 if root else 0
    sizes = len(answer), len(question), len(spans), kinds.count("TOOL"), len(documents), milliseconds
    numbers = dict(zip(_SIZES, map(math.log1p, sizes), strict=True))
    if wanted:
        numbers[_ECHOED] = len(wanted & said) / len(wanted)
    if documents and said:
        share = _DOCUMENT_CHARACTERS // len(documents) + 1
        retrieved = " ".join([(document.page_content or "")[:share] for document in documents])
        numbers[UNSUPPORTED] = len(said.difference(_words(retrieved, _DOCUMENT_CHARACTERS))) / len(said)
    signs = {slot_of(SIGNS, "error in", kind) for span, kind in zip(spans, kinds, strict=True) if span.failed}
    if not answer:
        signs.add(slot_of(SIGNS, "no answer"))
    facts = {slot_of(FACTS, *trait) for trait in traits_of(trace).items()}
    if root:
        facts.update(_resource_facts(root.origin.resource), [slot_of(FACTS, root.name[:100])])
        attributes = root.view.attributes
        measured = [key for key in attributes if attributes[key].startswith(_NUMBER_TAGS) and _is_a_measure(key)]
        for key in sorted(measured)[:_MOST_NUMBERS]:
            _add_number(numbers, decode(attributes[key]), "attribute", key)
    opening = _slots({b"".join(answered[:1]), b" ".join(answered[:2])}, 1)
    return Features(_slots(said, 0), opening, _slots(wanted, 2), list(facts), list(signs), numbers)


def add_results(features: Features, results: Iterable[Result]) -> None:
    signs, numbers = features.signs, features.numbers
    for result in results:
        ending = "skip" if result.skip else "error" if result.error else result.passed
        if ending is not None:
            signs.append(slot_of(SIGNS, result.scorer, ending))
        for category in set(result.categories[:_MOST_NUMBERS]):
            signs.append(slot_of(SIGNS, *category))
        if len(result.values) > 1 or result.passed is None:
            for name, number in result.values[:_MOST_NUMBERS]:
                _add_number(numbers, number, "result", name)


def _words(text: str, most: int) -> list[bytes]:
    words = text[: 8 * most].lower().encode(errors="replace").translate(_SPACED).split()
    if text.isascii() or max(map(len, words), default=0) <= _UNSPACED_BYTES:
        return words[:most]
    pieces = (_pairs_in(word.decode()) if len(word) > _UNSPACED_BYTES else [word] for word in words)
    return list(islice((piece for each in pieces for piece in each), min(most, 1000)))


def _pairs_in(text: str) -> Iterable[bytes]:
    return (text[start : start + 2].encode() for start in range(len(text) - 1))


def _slots(words: set[bytes], salt: int) -> list[int]:
    count = len(WORDS)
    return [crc32(word, salt) % count for word in words]


def _add_number(numbers: dict[int, float], value: float | None, *name: str) -> None:
    """Its scale is not known. A logarithm sets the low end apart, and the number itself the high end."""
    if value is not None and abs(value) < _LARGEST:
        numbers.setdefault(slot_of(NUMBERS, *name), value)
        numbers.setdefault(slot_of(NUMBERS, "log", *name), math.asinh(value))


@lru_cache(maxsize=256)
def _resource_facts(resource: bytes) -> list[int]:
    return [slot_of(FACTS, *trait) for trait in resource_traits(resource).items()]


@lru_cache(maxsize=4096)
def _is_a_measure(key: str) -> bool:
    return not names_a_person(key)
