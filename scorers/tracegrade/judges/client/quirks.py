"""What a model refuses to be sent, learned from its own error messages."""

import re
from typing import Any

from tracegrade.judges import failures
from tracegrade.judges.client.apis import Rejected
from tracegrade.judges.prompts.results import YES_NO, ResultType

CACHE_MARKS = "cache_control"
_ESSENTIAL = ("model", "messages", "system", "input", "questions")
_STRUCTURE = re.compile(r"response.format|output.(config|format)|schema|structured.output|json.mode|grammar", re.I)


class Quirks:
    """The parameters to leave out. An error may merely mention one, so it is kept out only once that has worked."""

    def __init__(self) -> None:
        self._refused: set[str] = set()
        self._refused_schemas: list[dict[str, Any]] = []
        self._took_a_schema = False

    def refused(self, result: ResultType, format_field: str) -> set[str]:
        return self._refused | ({format_field} if result.schema in self._refused_schemas else set())

    def learn(self, refused: set[str], result: ResultType, format_field: str) -> None:
        self._took_a_schema |= format_field not in refused
        if format_field in refused - self._refused and result.schema != YES_NO.schema:
            # It may object to this schema only.
            refused = refused - {format_field}
            if result.schema not in self._refused_schemas:
                self._refused_schemas.append(result.schema)
        self._refused |= refused

    def blamed(self, problem: Rejected, body: dict[str, Any], refused: set[str], format_field: str) -> str | None:
        """The parameter to do without, if there is one that the provider may have objected to."""
        if problem.status not in (400, 422) or problem.code != failures.BAD_REQUEST:
            return None
        required = (*_ESSENTIAL, "max_tokens") if "system" in body else _ESSENTIAL
        optional = [name for name in body if name not in required]
        if (named := problem.parameter.partition(".")[0]) in optional:
            return named
        for name in optional:
            if re.search(rf"\b{re.escape(name).replace('_', '_?')}\b", problem.said, re.IGNORECASE):
                return name
        if CACHE_MARKS in problem.said:
            return CACHE_MARKS
        # Some gateways give no reason. Until a schema has worked, it is the likeliest one, but only as a first try.
        unexplained = not problem.parameter and not self._took_a_schema and refused <= self._refused
        return format_field if format_field in body and (unexplained or _STRUCTURE.search(problem.said)) else None


def without(body: dict[str, Any], refused: set[str]) -> dict[str, Any]:
    kept = {name: value for name, value in body.items() if name not in refused and value is not None}
    if "max_tokens" in refused and "max_tokens" in body and "max_completion_tokens" not in refused:
        kept.setdefault("max_completion_tokens", body["max_tokens"])
    return kept
