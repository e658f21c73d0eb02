"""Annotations in Arize Phoenix, which replaces the one that has the same span, name and identifier."""

from collections.abc import Sequence
from typing import Any

from tracegrade_collector.score_api.product import Missing, Product
from tracegrade_collector.score_api.scores import Score

_KINDS = {"HUMAN": "HUMAN", "LLM_JUDGE": "LLM"}


class Phoenix(Product):
    """An assessment is an annotation of its span, or of its trace if no span is known."""

    name = "Phoenix"

    async def write(self, scores: Sequence[Score], *, alone: bool) -> int:
        for level in "span", "trace":
            if chosen := [score for score in scores if bool(score.feedback.span_id) == (level == "span")]:
                data = [{f"{level}_id": _target(score), **_annotation(score)} for score in chosen]
                # Without `sync` it answers 200 at once, and may drop the annotation later.
                reply = await self._call("POST", f"/v1/{level}_annotations", {"data": data}, "sync=true")
                if reply.status == 404 and (
                    ids := {each.id for each in chosen if _target(each).encode() in reply.body}
                ):
                    raise Missing(ids)
                reply.check()
        return 0


def _target(score: Score) -> str:
    return str(score.feedback.span_id or score.feedback.trace_id)


def _annotation(score: Score) -> dict[str, Any]:
    feedback = score.feedback
    return {
        "name": feedback.name,
        "annotator_kind": _KINDS.get(feedback.source.source_type, "CODE"),
        "result": {"label": score.label, "score": score.number, "explanation": feedback.rationale},
        "metadata": score.metadata,
        "identifier": score.id,
    }
