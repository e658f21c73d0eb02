"""A model's answer to one question, and how it goes on a Feedback."""

import json
from collections.abc import Sequence
from typing import Any

import msgspec


class Verdict(msgspec.Struct):
    value: Any
    rationale: str
    cut: int = 0  # characters of content that the model did not see
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    estimated: bool = False  # the provider reported no tokens
    cache_write_tokens: int = 0
    reused: bool = False

    def stored(self) -> bytes:
        # Not msgspec, which refuses the lone surrogates that a model may write.
        return json.dumps([self.value, self.rationale, self.cut]).encode()

    @classmethod
    def restored(cls, stored: bytes) -> "Verdict":
        """It has no tokens, since nothing was spent on it this time."""
        value, rationale, cut = json.loads(stored)
        return cls(value, rationale, cut, reused=True)


def metadata(model: str, verdicts: Sequence[Verdict]) -> dict[str, Any]:
    described = {
        "model": model,
        "input_tokens": str(sum(verdict.input_tokens for verdict in verdicts)),
        "output_tokens": str(sum(verdict.output_tokens for verdict in verdicts)),
    }
    if cached := sum(verdict.cached_tokens for verdict in verdicts):
        described["cached_tokens"] = str(cached)
    if written := sum(verdict.cache_write_tokens for verdict in verdicts):
        described["cache_write_tokens"] = str(written)
    if any(verdict.estimated for verdict in verdicts):
        described["estimated_tokens"] = "true"
    if verdicts and all(verdict.reused for verdict in verdicts):
        described["from_cache"] = "true"
    if cut := sum(verdict.cut for verdict in verdicts):
        described |= {"truncated": "true", "truncated_chars": str(cut)}
    return described
