"""Reads gRPC messages, all at once, in bounded memory.

gRPC hands a message over only when it is whole, and says nothing of its size or progress until then. Taking turns would
make every sender wait for the slow ones. So nobody waits, and the process's own size is watched instead: when it has
grown too much while messages were arriving, most of them are given up, and their senders are told to try again.
"""

import asyncio
from dataclasses import dataclass
from typing import Any

import psutil

from tracegrade_collector.receiver.bodies import UPLOAD_SECONDS, too_slow
from tracegrade_collector.receiver.refusals import Refusal, Status
from tracegrade_collector.system.tuning import release_memory

_WATCH_SECONDS = 0.02
# So many reads go on when the rest are given up, unless they are old enough to be the cause.
_SPARED, _SPARED_SECONDS = 2, 5


_Task = asyncio.Task[Any]


@dataclass(slots=True)
class _Seen:
    since: float
    least_memory: int  # of the process, since then


class GrpcReads:
    """The messages that are on their way in."""

    def __init__(self, room: float) -> None:
        self._room = room
        # Both have the oldest first. A read is usually over before the next look, and then costs only an entry here.
        self._reading: dict[_Task, None] = {}
        self._seen: dict[_Task, _Seen] = {}
        self._loop, self._process = asyncio.get_running_loop(), psutil.Process()
        self._next_look: asyncio.TimerHandle | None = None

    async def read(self, context: Any) -> bytes:
        if self._next_look is None:
            self._next_look = self._loop.call_later(_WATCH_SECONDS, self._watch)
        task: Any = asyncio.current_task(self._loop)
        self._reading[task] = None
        try:
            message = await context.read()
        except asyncio.CancelledError:  # as `asyncio.timeout` does it, which is too slow for every small call
            if task in self._reading or task.uncancel():
                raise
            raise too_slow() from None
        finally:
            self._reading.pop(task, None)
        if not isinstance(message, bytes):
            raise Refusal(Status.BAD_REQUEST, "the call carried no message")
        return message

    def _watch(self) -> None:
        self._next_look = None
        now, memory = self._loop.time(), self._process.memory_info().rss if self._reading else 0
        lasting = {task: seen for task, seen in self._seen.items() if task in self._reading}
        for seen in lasting.values():
            seen.least_memory = min(seen.least_memory, memory)
        if any(memory - seen.least_memory > self._room for seen in lasting.values()):
            spared = [task for task, seen in lasting.items() if now - seen.since < _SPARED_SECONDS][:_SPARED]
        else:
            spared = [task for task, seen in lasting.items() if now - seen.since < UPLOAD_SECONDS]
        if given_up := lasting.keys() - spared:
            for task in given_up:
                del self._reading[task]
                task.cancel()
            self._loop.call_later(_WATCH_SECONDS, release_memory)
        self._seen = {task: lasting.get(task) or _Seen(now, memory) for task in self._reading}
        if self._reading:
            self._next_look = self._loop.call_later(_WATCH_SECONDS, self._watch)
