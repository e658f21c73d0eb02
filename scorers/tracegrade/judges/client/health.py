"""Pauses the calls to a model while it is down, out of quota, or has asked us to wait."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import AsyncIterator

from tracegrade.judges import failures
from tracegrade.judges.failures import JudgeError

log = logging.getLogger("tracegrade.judges")

FAILURES_BEFORE_PAUSE = 5
PAUSE = 1.0  # seconds. No backoff: one probe a second is no load, and each second of delay costs verdicts
QUOTA_PAUSE = 30.0
PATIENT_SECONDS = 30.0  # this far into an outage, calls wait for the next probe instead of failing at once
PROBE_SECONDS = 10.0  # later on, they wait only for a probe that is under way and younger than this
_PAUSED = " Calls to it are paused, and resume once it answers."


class Health:
    """Pauses one model after repeated failures. When a pause ends, one call finds out for all whether it is back."""

    def __init__(self, model: str) -> None:
        self._model = model
        self._failures = 0
        self._cause: JudgeError | None = None  # set while paused
        self._resume_at = 0.0
        self._patient_until = 0.0
        self._probe: asyncio.Event | None = None
        self._probe_failed_at = 0.0
        self._logged: dict[str, float] = {}
        self.answered_at = -math.inf

    @property
    def holds_back(self) -> bool:
        return self._cause is not None or self._resume_at > time.monotonic()

    @contextlib.asynccontextmanager
    async def admitted(self, queued_at: float) -> AsyncIterator[bool]:
        """Wraps one attempt, and gives True if it is the probe. Raises if the model stays paused."""
        while True:
            now = time.monotonic()
            remaining = self._resume_at - now
            if self._cause is None:
                if remaining <= 0:
                    yield False
                    return
            elif queued_at < self._probe_failed_at:
                raise self._cause.copy(_PAUSED)
            elif remaining <= 0 and self._probe is None:
                break
            elif now > self._patient_until and (self._probe is None or -remaining > PROBE_SECONDS):
                raise self._cause.copy(_PAUSED)
            await (self._probe.wait() if self._probe else asyncio.sleep(remaining))
        self._probe = probe = asyncio.Event()
        self._resume_at = now
        try:
            yield True
        finally:
            self._probe = None
            asyncio.get_running_loop().call_soon(probe.set)

    def hold_off(self, seconds: float) -> None:
        """The provider asked for this with Retry-After, so it goes for every call."""
        self._resume_at = max(self._resume_at, time.monotonic() + seconds)

    def answered(self) -> None:
        if self._cause is not None:
            log.info("%s answers again.", self._model)
            self._resume_at = 0.0
        self._failures, self._cause = 0, None
        self.answered_at = time.monotonic()

    def failed(self, error: JudgeError, *, probe: bool = False, pause: float = 0.0) -> None:
        """A call has given up. With `pause`, the provider has said that it will not answer before then."""
        self._failures += 1
        now = time.monotonic()
        if probe:
            self._probe_failed_at = now
        if error.code == failures.QUOTA:
            pause = QUOTA_PAUSE
        if pause:
            self._patient_until = 0.0
        elif self._cause is None and self._failures >= FAILURES_BEFORE_PAUSE:
            pause, self._patient_until = PAUSE, now + PATIENT_SECONDS
        elif probe and self._cause is not None:
            pause = PAUSE
        if pause:
            self._cause = error.copy()
            self.hold_off(pause)
        self.report(error)

    def report(self, error: JudgeError) -> None:
        # Only the code: a provider's message may quote the prompt, and logs hold no trace content.
        if (now := time.monotonic()) > self._logged.get(error.code, 0):
            self._logged[error.code] = now + 60
            log.warning("Calls to %s fail with %s. Each assessment's error has the details.", self._model, error.code)
