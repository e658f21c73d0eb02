"""Scores in Langfuse, which replaces the one that has the same id and timestamp, and takes it ahead of its trace."""

import re
from collections.abc import Sequence
from typing import Any

import msgspec

from tracegrade_collector.exporter.transport import Refused
from tracegrade_collector.score_api.product import Product
from tracegrade_collector.score_api.scores import Score

_ENVIRONMENT = re.compile(r"(?!langfuse)[a-z0-9_-]{1,40}")  # it refuses a score that names any other


class _PartlyTaken(msgspec.Struct):
    rejected: int


class Langfuse(Product):
    """An assessment is a score of the trace, or of its span's observation."""

    name = "Langfuse"
    otlp_path = "/api/public/otel/v1/traces"

    async def write(self, scores: Sequence[Score], *, alone: bool) -> int:
        bodies = [_body(score) for score in scores]
        # Older servers refuse a list, so a score that is tried again goes without one.
        reply = await self._call("POST", "/api/public/scores", bodies[0] if alone else bodies)
        reply.check()
        if reply.status != 207:
            return 0
        try:
            return msgspec.json.decode(reply.body, type=_PartlyTaken).rejected
        except msgspec.DecodeError:
            raise Refused("HTTP 207") from None


def _body(score: Score) -> dict[str, Any]:
    feedback, number, label = score.feedback, score.number, score.label
    body = {
        "id": score.id,
        "timestamp": score.time,
        "traceId": feedback.trace_id,
        "observationId": None if score.is_root else feedback.span_id,
        "name": feedback.name,
        "dataType": "NUMERIC" if label is None else "CATEGORICAL" if number is None else "BOOLEAN",
        "value": label if number is None else number,
        "comment": feedback.rationale,
        "metadata": score.metadata,
        "environment": score.environment if _ENVIRONMENT.fullmatch(score.environment or "") else None,
    }
    return {key: value for key, value in body.items() if value is not None}
