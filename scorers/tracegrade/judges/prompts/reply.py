"""Finds the verdict in a model's reply, and never takes one that the reply only quotes from the trace."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from tracegrade.judges import failures
from tracegrade.judges.failures import JudgeError
from tracegrade.judges.prompts.layout import Question
from tracegrade.scoring.usage import TOKEN_KINDS, ModelCall
from tracegrade.text import compact

# Not msgspec: models put raw line breaks in strings, and prose around the object.
_DECODER = json.JSONDecoder(strict=False)
_CODE_FENCE = re.compile(r"\A```[a-zA-Z]*|```\Z")
_REASONING_START = re.compile(r"<(think|thinking|reasoning)>", re.IGNORECASE)
_REASONING_END = re.compile(r"</(think|thinking|reasoning)>", re.IGNORECASE)
_LANDMARK = re.compile(rf'\{{\s*"|{_REASONING_START.pattern}|{_REASONING_END.pattern}', re.IGNORECASE)
_VERDICT_KEY = re.compile(r'"(result|rationale)"\s*:')
_LAYOUT = re.compile(r"""[\s\\"']+""")
_MOST_BROKEN_OBJECTS = 200


def read_reply(text: str, question: Question, model: str) -> tuple[Any, str]:
    """The checked result and its rationale."""
    found = _whole(text) or _last_own(text, question)
    if found is None:
        problem = "no JSON object with a `result` of its own" if text.strip() else "nothing"
        raise JudgeError(f"{model} replied with {problem}.", failures.BAD_REPLY, text)
    try:
        value = question.result.read(found["result"])
    except ValueError as expected:
        shown = repr(found["result"])
        shown = shown if len(shown) <= 30 else "something else"  # a long one may quote the trace
        raise JudgeError(f"{model} was asked for {expected}, and gave {shown}.", failures.BAD_REPLY, text) from None
    return value, compact(found.get("rationale") or "")


def is_nearly_json(text: str, question: Question) -> bool:
    """Whether the model tried to give its verdict as an object, and got the syntax wrong."""
    prose, position = [], 0
    for start, end, _ in _landmarks(text):
        prose.append(text[position:start])
        position = end
    is_attempt = "{" in "".join(prose) + text[position:] and "result" in text.casefold()
    return is_attempt and not _whole(text) and _last_own(text, question) is None


def _whole(text: str) -> dict[str, Any] | None:
    try:
        found = _DECODER.decode(_CODE_FENCE.sub("", text.strip()))
    except (ValueError, RecursionError):
        return None
    return found if isinstance(found, dict) and "result" in found else None


def _last_own(text: str, question: Question) -> dict[str, Any] | None:
    content = _squashed("".join(block.text for block in question.blocks))
    last, thinking, prose_from = None, False, 0
    for start, end, item in _landmarks(text):
        if _VERDICT_KEY.search(text, prose_from, start):
            last = None  # a later verdict is broken, and an earlier one may be a draft
        prose_from = end
        if isinstance(item, bool):
            # Some servers put the opening tag in the prompt, so a closing one alone ends reasoning too.
            last, thinking = last if item or thinking else None, item
        elif not thinking and "result" in item and not _is_quoted(item, content):
            last = item
    return None if thinking or _VERDICT_KEY.search(text, prose_from) else last


def _landmarks(text: str) -> Iterator[tuple[int, int, dict[str, Any] | bool]]:
    """The outermost JSON objects, and the tags outside them that open (True) and close (False) reasoning."""
    position = broken = 0
    while broken < _MOST_BROKEN_OBJECTS and (match := _LANDMARK.search(text, position)):
        item: Any = bool(_REASONING_START.match(match[0]))
        position = match.end()
        if match[0].startswith("{"):
            try:
                item, position = _DECODER.raw_decode(text, match.start())
            except (ValueError, RecursionError):
                broken += 1
                continue
        yield match.start(), position, item


def _is_quoted(found: dict[str, Any], content: str) -> bool:
    pairs = (f"{key}:{json.dumps(value, ensure_ascii=False)}" for key, value in found.items())
    return all(_squashed(pair) in content for pair in pairs)


def _squashed(text: str) -> str:
    return _LAYOUT.sub("", text).casefold()


class Verdict(msgspec.Struct):
    """A model's answer to one question."""

    value: Any
    rationale: str | None
    cut: int = 0  # characters of content that the model did not see
    calls: Sequence[ModelCall] = ()  # that were paid for it
    estimated: bool = False  # the provider reported no tokens
    reused: bool = False
    probability: float | None = None  # of the value, from a decision model

    def stored(self) -> bytes:
        # Not msgspec, which refuses the lone surrogates that a model may write.
        return json.dumps([self.value, self.rationale, self.cut, self.probability]).encode()

    @classmethod
    def restored(cls, stored: bytes) -> "Verdict":
        """It has no tokens, since nothing was spent on it this time."""
        value, rationale, cut, *more = json.loads(stored)
        return cls(value, rationale, cut, reused=True, probability=more[0] if more else None)


def metadata(model: str, verdicts: Sequence[Verdict]) -> dict[str, Any]:
    """What a Feedback says of the calls behind it."""
    described = {"model": model}
    for kind in TOKEN_KINDS:
        tokens = sum(getattr(call, kind) for verdict in verdicts for call in verdict.calls)
        if tokens or not kind.startswith("cache"):
            described[kind] = str(tokens)
    if len(verdicts) == 1 and verdicts[0].probability is not None:
        described["probability"] = str(verdicts[0].probability)
    if any(verdict.estimated for verdict in verdicts):
        described["estimated_tokens"] = "true"
    if verdicts and all(verdict.reused for verdict in verdicts):
        described["from_cache"] = "true"
    if cut := sum(verdict.cut for verdict in verdicts):
        described |= {"truncated": "true", "truncated_chars": str(cut)}
    return described
