"""What happens to a request, whichever protocol brought it. It is acknowledged only once it is in the journal."""

import hmac
from collections.abc import Callable

from google.protobuf.message import Message
from pydantic import SecretStr

from tracegrade.otlp.signals import Signal
from tracegrade.otlp.validation import BadRequest, TooDense, check
from tracegrade_collector.logged_feedback import feedback_in_logs
from tracegrade_collector.offload import Offloaded
from tracegrade_collector.receiver.bodies import Room
from tracegrade_collector.receiver.refusals import Refusal, Status
from tracegrade_collector.settings import MIB, Settings
from tracegrade_collector.store import TooLarge, Unavailable
from tracegrade_collector.store.base import Store
from tracegrade_collector.telemetry.logs import warn_rarely
from tracegrade_collector.telemetry.metrics import Metrics


class Intake:
    """Authorizes, checks, redacts and journals each request."""

    def __init__(
        self,
        settings: Settings,
        store: Store,
        metrics: Metrics,
        transform: Offloaded | None,
        blocker: Callable[[], str | None],
    ) -> None:
        """`transform` sees every request before it is stored. `blocker` says why none can be taken now."""
        self._store, self._metrics, self._transform, self._blocker = store, metrics, transform, blocker
        self._token, self._feedback_token = _encoded(settings.auth_token), _encoded(settings.feedback_token)
        max_request = int(settings.max_request_mb * MIB)
        self.room = Room(max(settings.memory.requests, 2 * max_request), max_request)
        self._receives = settings.role != "score"

    @property
    def needs_token(self) -> bool:
        return self._token is not None

    def why_not_ready(self) -> str | None:
        return self._blocker() or ("the journal is full" if self._store.fullness >= 0.98 else None)

    def authorize(self, header: str | None) -> None:
        if self._token is not None and not _shows(header, self._token):
            raise Refusal(Status.UNAUTHENTICATED, "send the header `Authorization: Bearer <TRACEGRADE_AUTH_TOKEN>`")

    def authorize_feedback(self, header: str | None) -> None:
        tokens = [token for token in (self._token, self._feedback_token) if token is not None]
        if tokens and not any(_shows(header, token) for token in tokens):
            name = "FEEDBACK" if self._feedback_token else "AUTH"
            raise Refusal(Status.UNAUTHENTICATED, f"send the header `Authorization: Bearer <TRACEGRADE_{name}_TOKEN>`")

    async def accept(self, signal: Signal, body: bytes, *, is_json: bool = False) -> Message | None:
        """The reply to a partial success, or None if all was accepted. Raises `Refusal`."""
        if not self._receives:
            raise Refusal(Status.NOT_FOUND, "this replica has TRACEGRADE_ROLE=score. Send to one that receives")
        if blocker := self._blocker():
            raise Refusal(Status.UNAVAILABLE, blocker)
        try:
            checked = check(signal, body, is_json=is_json)
            if signal is Signal.LOGS and (feedback := feedback_in_logs(checked.payload)):
                await self.accept(Signal.TRACES, feedback)
            if checked.count:
                payload = await self._transform(signal, checked.payload) if self._transform else checked.payload
                await self._store.append(signal, payload, trace_ids=checked.trace_ids)
        except TooLarge as error:
            checked.count, checked.rejected = error.accepted, checked.rejected + error.rejected
            checked.causes.add(str(error))
        except BadRequest as error:
            raise Refusal(Status.BAD_REQUEST, str(error)) from None
        except TooDense as error:
            raise Refusal(Status.TOO_LARGE, str(error)) from None
        except Unavailable as error:
            raise Refusal(Status.UNAVAILABLE, str(error)) from None
        self._metrics.accepted[signal,] += checked.count
        if not checked.rejected:
            return None
        self._metrics.rejected[signal,] += checked.rejected
        causes = "; ".join(sorted(checked.causes))
        warn_rarely("rejected", "Left %d items out of a request for %s: %s.", checked.rejected, signal, causes)
        counter = {"traces": "rejected_spans", "logs": "rejected_log_records", "metrics": "rejected_data_points"}
        reply: Message = signal.response(partial_success={counter[signal]: checked.rejected, "error_message": causes})
        return reply

    def note(self, refusal: Refusal) -> None:
        self._metrics.refused_requests[refusal.status.name.lower(),] += 1
        warn_rarely(refusal.status, "Refused a request with status %d: %s", refusal.status.http, refusal)


def _encoded(token: SecretStr | None) -> bytes | None:
    return token.get_secret_value().strip().encode() if token else None


def _shows(header: str | None, token: bytes) -> bool:
    scheme, _, shown = (header or "").partition(" ")
    return scheme.lower() == "bearer" and hmac.compare_digest(shown.strip().encode(errors="surrogateescape"), token)
