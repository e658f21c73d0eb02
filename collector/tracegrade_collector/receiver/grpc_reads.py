"""Reads gRPC messages, all at once, in bounded memory.

gRPC hands a message over only when it is whole, and says nothing of its size or progress until then. Taking turns would
make every sender wait for the slow ones. So nobody waits, and the process's own size is watched instead: when it has
grown too much while messages were arriving, most of them are given up, and their senders are told to try again.
"""

import asyncio
import math
from dataclasses import dataclass
from typing import Any

import psutil

from tracegrade_collector.receiver.bodies import UPLOAD_SECONDS, too_slow
from tracegrade_collector.receiver.refusals import Refusal, Status
from tracegrade_collector.tuning import release_memory

_WATCH_SECONDS = 0.02
# So many reads go on when the rest are given up, unless they are old enough to be the cause.
_SPARED, _SPARED_SECONDS = 2, 5


@dataclass(slots=True, eq=False)
class _Read:
    started: float
    least_memory: float = math.inf  # of the process, since the read was first seen


class GrpcReads:
    """The messages that are on their way in."""

    def __init__(self, room: float) -> None:
        self._room = room
        self._reads: dict[asyncio.Timeout, _Read] = {}  # the oldest first
        self._loop, self._process = asyncio.get_running_loop(), psutil.Process()
        self._watching = False

    async def read(self, context: Any) -> bytes:
        if not self._watching:
            self._watching = True
            self._loop.call_later(_WATCH_SECONDS, self._watch)
        try:
            async with asyncio.timeout(None) as deadline:
                self._reads[deadline] = _Read(self._loop.time())
                message = await context.read()
        except TimeoutError:
            raise too_slow() from None
        finally:
            self._reads.pop(deadline, None)
        if not isinstance(message, bytes):
            raise Refusal(Status.BAD_REQUEST, "the call carried no message")
        return message

    def _watch(self) -> None:
        self._watching = bool(self._reads)
        if not self._watching:
            return
        self._loop.call_later(_WATCH_SECONDS, self._watch)
        now, memory = self._loop.time(), self._process.memory_info().rss
        # A read that is seen for the first time is most likely a small message that is about to be handed over.
        lasting = [deadline for deadline, read in self._reads.items() if read.least_memory < math.inf]
        for read in self._reads.values():
            read.least_memory = min(read.least_memory, memory)
        if not lasting:
            return
        if memory - self._reads[lasting[0]].least_memory > self._room:
            spared = self._younger(lasting, now - _SPARED_SECONDS)[:_SPARED]
        else:
            spared = self._younger(lasting, now - UPLOAD_SECONDS)
        if len(spared) < len(lasting):
            for deadline in set(lasting).difference(spared):
                del self._reads[deadline]
                deadline.reschedule(now)
            self._loop.call_later(_WATCH_SECONDS, release_memory)

    def _younger(self, deadlines: list[asyncio.Timeout], moment: float) -> list[asyncio.Timeout]:
        return [deadline for deadline in deadlines if self._reads[deadline].started > moment]
