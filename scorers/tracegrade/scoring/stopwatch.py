"""Times scorer calls that share an interpreter, and charges each only the time that is its own.

On the wall clock, 32 calls that compute for 0.1 s each all take 3.2 s. So a thread looks at every call many times a
second. While the process is calm, a call is charged all the time that passes. While it is busy, a call that computes
is charged the CPU time that it got, and one that waits is charged only if what it waits for is outside the process.
"""

import asyncio
import contextlib
import ctypes
import math
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

_TICK = 0.02
_LONGEST_TICK = 0.035  # a longer one means that the whole process was held up, which is no call's fault
_CALM = 0.1  # of a core
_COMPUTING = 0.002  # seconds of CPU in a tick, which is more than polling takes
_LATELY = 0.5  # seconds for which a call that has computed still counts as computing
_LEAST_SHARE = 0.1  # of its fair share of a tick, so that a call that polls for ever runs out of time too
_GRACE = 0.05  # seconds of CPU that a call may use once it is out of time
_BLOCKING = 1.0  # seconds for which a call may hold its loop once it is out of time
_HAS_THREAD_CLOCKS = hasattr(time, "pthread_getcpuclockid")  # without them, calls get equal shares of a busy tick


class OutOfTime(BaseException):
    """Raised in a call that goes on computing after its time limit."""


class Stopwatch:
    """The own time of one call. It runs on a thread, or in steps on `loop`."""

    def __init__(self, loop: asyncio.AbstractEventLoop | None = None, outer: "Stopwatch | None" = None) -> None:
        self.loop, self.outer = loop, outer
        self.on_expiry: Callable[[], object] = lambda: None
        self.on_blocking: Callable[[Stopwatch], object] | None = None
        self.restart(None)
        self.expired = False
        self.cpu_seen = self.cpu_at_expiry = 0.0  # its CPU time at the last tick, and when it ran out
        self.computed_at = -math.inf
        self.still_ticks = 0  # ticks in a row with no CPU at all. Waiting for the GIL uses a little
        self.thread: int | None = None  # while its code runs
        self._lock = threading.Lock()
        self._clock = 0
        self._cpu_before = self._entered_at = 0.0

    def restart(self, limit: float | None) -> float:
        """Begin a call, and give the time."""
        self.started = time.monotonic()
        self.seconds = 0.0
        self.limit = limit
        return self.started

    def run(self, function: Callable[..., T], *arguments: Any) -> T:
        """Run a part of the call on this thread."""
        try:
            with self._lock:
                self.thread, self._entered_at = threading.get_ident(), time.thread_time()
                self._clock = time.pthread_getcpuclockid(self.thread) if _HAS_THREAD_CLOCKS else 0
            return function(*arguments)
        finally:
            with self._lock:
                self.thread = None
                self._cpu_before += time.thread_time() - self._entered_at

    def cpu(self) -> float:
        with self._lock:
            if self.thread is None or not _HAS_THREAD_CLOCKS:
                return self._cpu_before
            return self._cpu_before + time.clock_gettime(self._clock) - self._entered_at

    def look(self, now: float) -> float:
        """The CPU time that it has used since the last tick."""
        before, self.cpu_seen = self.cpu_seen, self.cpu()
        used = max(self.cpu_seen - before, 0)
        self.still_ticks = 0 if used else self.still_ticks + 1
        if used > _COMPUTING:
            self.computed_at = now
        return used

    def interrupt(self) -> None:
        with self._lock:
            if (thread := self.thread) is not None:
                self.thread = None  # once only: the exception may land before `run` has cleaned up
                ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(OutOfTime))

    @property
    def is_asleep(self) -> bool:
        return self.still_ticks > 1 and _HAS_THREAD_CLOCKS


class Timekeeper:
    """Advances the stopwatches of one run."""

    def __init__(self) -> None:
        self.watches: set[Stopwatch] = set()
        self.cores_in_use = 0.0  # lately, by this process
        self.closed = False
        self._ticked_at = time.monotonic()
        self._unwatched_cores = 0.0
        self._blocked: set[asyncio.AbstractEventLoop] = set()  # loops that have not turned since the last tick

    def start(self, on_tick: Callable[[], None]) -> None:
        threading.Thread(target=self._keep_time, args=[on_tick], name="tracegrade-timekeeper", daemon=True).start()

    def watch(self, watch: Stopwatch, function: Callable[..., T], *arguments: Any) -> T:
        """Run the rest of a call on this thread."""
        self.watches.add(watch)
        try:
            return watch.run(function, *arguments)
        finally:
            self.watches.discard(watch)

    def seconds_of(self, watch: Stopwatch) -> float:
        """The time charged to this call, with what has passed since the last tick."""
        return watch.seconds + min(time.monotonic() - max(self._ticked_at, watch.started), _LONGEST_TICK)

    def has_idle_core(self, watches: list[Stopwatch]) -> bool:
        """Whether those of these calls that compute each have about a core."""
        if not _HAS_THREAD_CLOCKS and self.cores_in_use < _CALM:
            return True
        return sum(not watch.is_asleep for watch in watches) < self.cores_in_use + 0.75

    def _keep_time(self, on_tick: Callable[[], None]) -> None:
        cpu = time.process_time()
        # A call that spins must be stopped even if the run has ended.
        while not self.closed or any(watch.expired and watch.still_ticks < 2 for watch in self.watches.copy()):
            time.sleep(_TICK)
            cpu_before, cpu = cpu, time.process_time()
            before, self._ticked_at = self._ticked_at, time.monotonic()
            self._tick(self._ticked_at - before, cpu - cpu_before)
            on_tick()

    def _tick(self, elapsed: float, process_cpu: float) -> None:
        used = {watch: watch.look(self._ticked_at) for watch in self.watches.copy()}
        unwatched_cpu = max(process_cpu - sum(used.values()), 0)
        self.cores_in_use += 0.2 * (process_cpu / elapsed - self.cores_in_use)
        self._unwatched_cores += 0.2 * (unwatched_cpu / elapsed - self._unwatched_cores)
        charges = self._charges(used, elapsed, max(self._unwatched_cores, unwatched_cpu / elapsed) > _CALM)
        for watch, seconds in charges.items():
            self._charge(watch, seconds)
        self._probe({watch.loop for watch in used if watch.loop})

    def _charges(self, used: dict[Stopwatch, float], elapsed: float, others_compute: bool) -> dict[Stopwatch, float]:
        """Each call's own part of this tick. `others_compute` if unwatched threads, such as the app's, are busy."""
        computing = {watch for watch in used if watch.computed_at > self._ticked_at - _LATELY}
        # An async call cannot go on while another has its loop.
        free = [watch for watch in used if watch.thread or used[watch] or watch.loop not in self._blocked]
        whole = min(elapsed, _LONGEST_TICK)
        share = min(elapsed / max(len(free), 1), whole)
        charges = {}
        for watch in free:
            if not others_compute and computing <= {watch}:
                charges[watch] = elapsed
            elif not _HAS_THREAD_CLOCKS:
                charges[watch] = share
            elif watch.is_asleep:
                charges[watch] = share if others_compute else whole
            else:
                charges[watch] = max(used[watch], _LEAST_SHARE * share)
        # An ensemble waits for its members, and is held up as they are.
        for watch in used:
            if watch.outer and watch.outer in charges and not watch.expired:
                charges[watch.outer] = min(charges[watch.outer], max(charges.get(watch, 0), _LEAST_SHARE * share))
        return charges

    def _charge(self, watch: Stopwatch, seconds: float) -> None:
        watch.seconds = min(watch.seconds + seconds, self._ticked_at - watch.started)
        if watch.expired:
            # Only a call that computes is interrupted. One that waits might wake with a lock, and never release it.
            if watch.cpu_seen - watch.cpu_at_expiry > _GRACE:
                watch.interrupt()
            elif (tell := watch.on_blocking) and watch.thread and watch.seconds > (watch.limit or 0) + _BLOCKING:
                watch.on_blocking = None
                tell(watch)
        elif watch.limit and watch.seconds > watch.limit:
            watch.expired, watch.cpu_at_expiry = True, watch.cpu_seen
            with contextlib.suppress(RuntimeError):  # its loop is closed
                watch.on_expiry()

    def _probe(self, loops: set[asyncio.AbstractEventLoop]) -> None:
        for loop in loops - self._blocked:
            self._blocked.add(loop)
            with contextlib.suppress(RuntimeError):  # it is closed
                loop.call_soon_threadsafe(self._blocked.discard, loop)
