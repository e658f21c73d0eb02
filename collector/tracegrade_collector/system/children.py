"""Starts a child process, and carries length-prefixed messages between it and the collector."""

import asyncio
import ctypes
import signal
import socket
import struct
import subprocess
import sys
from collections.abc import Mapping, Sequence

from tracegrade_collector.system.tuning import tune_allocator

HEADER = struct.Struct("<I")  # the length of the message that follows
_PR_SET_PDEATHSIG = 1


def start_child(
    module: str, descriptors: Sequence[int] = (), environment: Mapping[str, str] | None = None
) -> tuple[subprocess.Popen[bytes], socket.socket]:
    """Run `module`, and give our end of its socket. Its arguments are `descriptors`, and then its own end."""
    ours, theirs = socket.socketpair()
    with theirs:
        for end in ours, theirs:
            end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**21)
        passed = [*descriptors, theirs.fileno()]
        # A new interpreter: gRPC's threads rule out a fork, and multiprocessing would import `__main__`.
        command = [sys.executable, "-P", "-m", module, *map(str, passed)]
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, env=environment, pass_fds=passed, start_new_session=True
        )
    return process, ours


async def read_message(child: asyncio.StreamReader) -> bytes:
    """Raises `EOFError` or `ConnectionError` if the child has ended."""
    [size] = HEADER.unpack(await child.readexactly(HEADER.size))
    return await child.readexactly(size)


class Parent:
    """The collector, as a child process sees it. Making one ties the child's life to the collector's."""

    def __init__(self) -> None:
        # A service manager signals every process of the unit, and the collector needs its children while it drains.
        signal.signal(signal.SIGTERM, lambda *_: None)
        if sys.platform == "linux":  # end with the collector, even if it is killed while we hang
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        tune_allocator()
        self.socket = socket.socket(fileno=int(sys.argv.pop()))
        self.socket.set_inheritable(False)
        self._incoming = self.socket.makefile("rb")

    def read_message(self) -> bytes:
        """Raises `EOFError` or `ConnectionError` if the collector has ended."""
        [size] = HEADER.unpack(self._read(HEADER.size))
        return self._read(size)

    def _read(self, size: int) -> bytes:
        if len(data := self._incoming.read(size)) < size:
            raise EOFError
        return data
