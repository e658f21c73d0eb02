"""Token counts and costs, under any library's names for them.

`input_tokens` includes the tokens read from and written to a cache, and `output_tokens` includes reasoning. Libraries
differ on whether theirs do, even for one provider, so the figures themselves decide.
"""

import re
from functools import lru_cache
from typing import Any

from tracegrade.traces.values import as_dict, first_of, from_json

_INPUT = ("input_tokens", "prompt_tokens", "input", "prompt", "inputTokens", "promptTokens", "promptTokenCount")
_OUTPUT = (
    *("output_tokens", "completion_tokens", "output", "completion", "outputTokens", "completionTokens"),
    "candidatesTokenCount",
)
_TOTAL = ("total_tokens", "total", "totalTokens", "totalTokenCount")
_MAIN = frozenset(_INPUT + _OUTPUT + _TOTAL)
_DETAILS = {
    "": re.compile("cost|miss|(no|non|un)[._]?cache"),
    "written": re.compile("cache.*(creation|write)"),
    "read": re.compile("cache"),
    "reasoning": re.compile("reasoning|thought|thinking"),
}


def token_usage(counts: Any, *, cache_apart: bool = False) -> dict[str, int] | None:
    """`cache_apart` says that the input is known to leave cached tokens out, as in Anthropic's own responses."""
    if not counts or not isinstance(counts, dict):
        return None
    given = [_number(first_of(counts, *keys)) for keys in (_INPUT, _OUTPUT, _TOTAL)]
    if given == [None, None, None]:
        return None
    read, written, total = (int(number or 0) for number in given)
    if not _MAIN.issuperset(counts):
        details = _details(counts)
        cached, reasoning = details.get("read", 0) + details.get("written", 0), details.get("reasoning", 0)
        unexplained = total - read - written
        if cached > read or unexplained in (cached, cached + reasoning) or (cache_apart and not total):
            read += cached
        if reasoning > written or unexplained in (reasoning, cached + reasoning):
            written += reasoning
    return {"input_tokens": read, "output_tokens": written, "total_tokens": max(total, read + written)}


def with_cache_of(response: Any, usage: dict[str, int]) -> dict[str, int]:
    """Anthropic's `input_tokens` leaves cached tokens out. Its response shows whether a library only copied that."""
    counts = as_dict(as_dict(response).get("usage"))
    is_copied = "cache_read_input_tokens" in counts and counts.get("input_tokens") == usage["input_tokens"]
    return (is_copied and token_usage(counts, cache_apart=True)) or usage


def _details(counts: dict[str, Any]) -> dict[str, int]:
    """The largest figure of each kind, since libraries write one under several names, or also in parts."""
    found: dict[str, int] = {}
    for key, value in counts.items():
        for name, figure in value.items() if isinstance(value, dict) else [("", value)]:
            if (kind := _detail(key, name)) and (number := _number(figure)):
                found[kind] = max(found.get(kind, 0), int(number))
    return found


@lru_cache(maxsize=512)
def _detail(key: str, inner_key: str) -> str:
    name = f"{key}.{inner_key}".lower()
    return next((kind for kind, pattern in _DETAILS.items() if pattern.search(name)), "")


def costs(amounts: Any) -> dict[str, float] | None:
    names = {
        "input_cost": ("input_cost", "input", "prompt"),
        "output_cost": ("output_cost", "output", "completion"),
        "total_cost": ("total_cost", "total"),
    }
    found = {name: cost for name, keys in names.items() if (cost := _number(first_of(as_dict(amounts), *keys)))}
    return {"total_cost": sum(found.values())} | found if found else None


def _number(value: Any) -> float | None:
    value = from_json(value) if type(value) is str else value
    return value if type(value) in (int, float) and 0 <= value < 1e18 else None
