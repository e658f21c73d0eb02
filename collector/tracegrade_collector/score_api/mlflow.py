"""Assessments in an MLflow tracking server, which takes an id from us and refuses to create it twice."""

from collections.abc import Sequence
from typing import Any

from tracegrade.errors import ConfigError
from tracegrade.settings import PREFIX
from tracegrade_collector.exporter.destination import Destination
from tracegrade_collector.score_api.product import Missing, Product
from tracegrade_collector.score_api.scores import Score
from tracegrade_collector.settings import Settings

_EXPERIMENT = "x-mlflow-experiment-id"
_MAY_EXIST = 400, 409, 500  # it reports a repeated id as a constraint of its database, under no status of its own


class MLflow(Product):
    """An assessment is feedback on the trace, or on its span. Errors are written too."""

    name = "MLflow"
    batch = 1

    def _destination(self, settings: Settings, otlp: Destination | None) -> Destination:
        own = super()._destination(settings, otlp)
        if otlp and otlp.address == own.address and _EXPERIMENT not in otlp.headers:
            raise ConfigError(
                f"{PREFIX}SCORE_API is mlflow, and MLflow refuses spans that name no experiment. Add "
                f"{_EXPERIMENT}=ID to OTEL_EXPORTER_OTLP_HEADERS. The default experiment's id is 0."
            )
        return own

    def takes(self, score: Score) -> bool:
        return True

    async def write(self, scores: Sequence[Score], *, alone: bool) -> int:
        [score] = scores
        assessment = _assessment(score)
        path = f"/api/3.0/mlflow/traces/{assessment['trace_id']}/assessments"
        reply = await self._call("POST", path, {"assessment": assessment})
        if reply.status == 404 and b"RESOURCE_DOES_NOT_EXIST" in reply.body:
            raise Missing([score.id])
        if reply.status in _MAY_EXIST:
            change = {"assessment": assessment, "update_mask": "feedback,rationale,metadata"}
            changed = await self._call("PATCH", f"{path}/{assessment['assessment_id']}", change)
            reply = reply if changed.status == 404 else changed
        reply.check()
        return 0


def _assessment(score: Score) -> dict[str, Any]:
    feedback, error = score.feedback, score.feedback.error
    said = {"error": {"error_code": error.error_code, "error_message": error.error_message}} if error else {}
    return {
        "assessment_id": f"a-{score.id}",
        "assessment_name": feedback.name,
        "trace_id": f"tr-{feedback.trace_id}",
        "span_id": None if score.is_root else feedback.span_id,
        "source": {"source_type": feedback.source.source_type, "source_id": feedback.source.source_id},
        "create_time": score.time,
        "last_update_time": score.time,
        "feedback": {"value": feedback.value} | said,
        "rationale": feedback.rationale,
        "metadata": score.metadata,
        "valid": True,
    }
