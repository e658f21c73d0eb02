"""The two answers that only a replica gives."""

from collections.abc import Callable

from google.protobuf.message import Message

from tracegrade.otlp.signals import Signal
from tracegrade_collector.journal import Journal, TooLarge
from tracegrade_collector.logs import warn_rarely
from tracegrade_collector.metrics import Metrics
from tracegrade_collector.receiver.intake import Intake, Refusal, Status
from tracegrade_collector.settings import Settings


class ReplicaIntake(Intake):
    def __init__(
        self,
        settings: Settings,
        journal: Journal,
        metrics: Metrics,
        transform: Callable[[Signal, bytes], bytes] | None,
        blocker: Callable[[], str | None],
    ) -> None:
        super().__init__(settings, journal, metrics, transform, blocker)
        self._receives, self._counts = settings.role != "score", metrics

    async def accept(self, signal: Signal, body: bytes, *, is_json: bool = False) -> Message | None:
        if not self._receives:
            raise Refusal(Status.NOT_FOUND, "this replica has TRACEGRADE_ROLE=score. Send to one that receives")
        try:
            return await super().accept(signal, body, is_json=is_json)
        except TooLarge as error:
            self._counts.accepted[signal,] += error.accepted
            self._counts.rejected[signal,] += error.rejected
            warn_rarely("too large", "Left %d items out of a request for %s: %s.", error.rejected, signal, error)
            counter = signal.response().partial_success.DESCRIPTOR.fields_by_number[1].name
            reply: Message = signal.response(partial_success={counter: error.rejected, "error_message": str(error)})
            return reply
