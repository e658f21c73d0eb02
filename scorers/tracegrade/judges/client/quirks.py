"""What a model refuses to be sent, learned from its own error messages."""

import re
import time
from collections.abc import Mapping
from typing import Any

from tracegrade.judges import failures
from tracegrade.judges.client.refusals import Rejected
from tracegrade.judges.prompts.results import YES_NO, ResultType

CACHE_MARKS = "cache_control"
SCHEMA_SECONDS = 60  # until a refused schema is tried again, since the refusal may have had another cause
_MARKS = re.compile(r"cache_control|prompt_cache_(breakpoint|options)|cachePoint|prompt caching", re.I)
_ESSENTIAL = ("model", "messages", "system", "input", "questions")
_STRUCTURE = re.compile(r"response.format|output.?(config|format)|schema|structured.output|json.mode|grammar", re.I)


class Quirks:
    """The parameters to leave out. An error may merely mention one, so it is kept out only once that has worked."""

    def __init__(self) -> None:
        self._refused: set[str] = set()
        self._refused_schemas: list[dict[str, Any]] = []
        self._schemas_at = 0.0  # when they are tried again
        self._took_a_schema = False

    @property
    def takes_marks(self) -> bool:
        return CACHE_MARKS not in self._refused

    def refused(self, result: ResultType, format_field: str) -> set[str]:
        if time.monotonic() >= self._schemas_at:
            self._refused_schemas.clear()
        # One that refuses the simplest schema takes none. Otherwise it may object to one schema only.
        is_refused = result.schema in self._refused_schemas or YES_NO.schema in self._refused_schemas
        return self._refused | ({format_field} if is_refused else set())

    def learn(self, known: set[str], refused: set[str], result: ResultType, format_field: str) -> None:
        """A call that began without `known` was answered without `refused`."""
        self._took_a_schema |= format_field not in refused
        if format_field in refused - known and result.schema not in self._refused_schemas:
            self._refused_schemas.append(result.schema)
            self._schemas_at = time.monotonic() + SCHEMA_SECONDS
        self._refused |= refused - {format_field}

    def blamed(self, problem: Rejected, body: dict[str, Any], refused: set[str], format_field: str) -> str | None:
        """The parameter to do without, if there is one that the provider may have objected to."""
        if problem.status not in (400, 403, 422) or problem.code != failures.BAD_REQUEST:
            return None
        if CACHE_MARKS not in refused and _MARKS.search(f"{problem.parameter} {problem.said}"):
            return CACHE_MARKS
        required = (*_ESSENTIAL, "max_tokens") if "system" in body else _ESSENTIAL
        optional = [name for name in body if name not in required]
        if (named := problem.parameter.partition(".")[0]) in optional:
            return named
        for name in optional:
            if re.search(rf"\b{re.escape(name).replace('_', '_?')}\b", problem.said, re.IGNORECASE):
                return name
        # Some gateways give no reason. Until a schema has worked, it is the likeliest one, but only as a first try.
        unexplained = not problem.parameter and not self._took_a_schema and refused <= self._refused
        return format_field if format_field in body and (unexplained or _STRUCTURE.search(problem.said)) else None


def with_params(body: dict[str, Any], params: Mapping[str, Any]) -> dict[str, Any]:
    """The user's parameters win. `output_config` holds the schema beside their settings, so it is merged."""
    merged = body | dict(params)
    if isinstance(theirs := params.get("output_config"), dict):
        merged["output_config"] = without(body.get("output_config", {}) | theirs, set())
    return merged


def without(body: dict[str, Any], refused: set[str]) -> dict[str, Any]:
    kept = {name: value for name, value in body.items() if name not in refused and value is not None}
    if "max_tokens" in refused and "max_tokens" in body and "max_completion_tokens" not in refused:
        kept.setdefault("max_completion_tokens", body["max_tokens"])
    return kept
