"""The collector's handle on one worker process."""

import asyncio
import contextlib
import ctypes
import os
import signal
import socket
import tempfile
import time
from pathlib import Path
from typing import Any, Protocol

import msgspec

from tracegrade_collector.supervision import spawn
from tracegrade_collector.system.children import read_message, start_child
from tracegrade_collector.telemetry.logs import log
from tracegrade_collector.workers.protocol import Batch, Loaded, Report, Setup, SharedStatus, frame

_REPORT = msgspec.msgpack.Decoder(Report)
# Scorers need none of the collector's own credentials.
_WITHHELD = ("OTEL_EXPORTER_OTLP_", "TRACEGRADE_AUTH_TOKEN", "TRACEGRADE_KAFKA_")


class Owner(Protocol):
    """Hears what becomes of a worker."""

    def on_loaded(self, worker: "Worker") -> None: ...
    def on_report(self, worker: "Worker", report: Report) -> None: ...
    def on_exit(self, worker: "Worker") -> None: ...


class Worker:
    """One worker process, and the jobs that it has."""

    def __init__(self, setup: Setup, sources: frozenset[int], data_dir: Path, owner: Owner) -> None:
        self.sources = sources  # it answers for their scorers, with an error if one did not load
        self.loaded: Loaded | None = None
        self.jobs: dict[int, Any] = {}  # what it has been sent and has not answered
        self.retired = False  # it gets no more jobs
        self.cause = ""  # of its end
        self.hung = False  # we ended it at a time limit
        self.was_signalled = False  # something other than the collector ended it
        self.started_at = self.last_used = self._last_tick = time.monotonic()
        self._owner, self._ticks, self._killed = owner, 0, False
        # A scorer's own traced calls would come back to be scored.
        environment = {name: value for name, value in os.environ.items() if not name.startswith(_WITHHELD)}
        environment |= {"OTEL_SDK_DISABLED": "true", "TRACEGRADE_DATA_DIR": str(data_dir), "PYTHONUNBUFFERED": "1"}
        with _scratch_file(data_dir) as shared:
            shared.truncate(ctypes.sizeof(SharedStatus))
            self.status = SharedStatus.open(shared.fileno())
            self._process, connection = start_child(f"{__package__}.child", [shared.fileno()], environment)
        spawn(self._talk(connection, setup))

    @property
    def available(self) -> bool:
        return self.loaded is not None and not self.retired

    @property
    def loading(self) -> int | None:
        """The source that it is loading, or was when it ended."""
        return self.status.loading - 1 if self.status.loading else None

    def send(self, batch: Batch, expected_bytes: int = 0) -> None:
        self.last_used = time.monotonic()
        if not self._writer.is_closing():
            self._writer.write(frame(batch, expected_bytes))

    def still_for(self, now: float) -> float:
        """Seconds since the worker was last seen to move on."""
        if self._process.poll() is not None:
            self.kill()  # a child of its own may be holding the socket open
        if self.status.ticks != self._ticks or (self.loaded and not self.jobs):
            self._ticks, self._last_tick = self.status.ticks, now
        return now - self._last_tick

    def kill(self, cause: str = "") -> None:
        self.retired = True
        if not self._killed:
            self._killed, self.cause = True, cause
            with contextlib.suppress(OSError):
                os.killpg(self._process.pid, signal.SIGKILL)

    async def _talk(self, connection: socket.socket, setup: Setup) -> None:
        reader, self._writer = await asyncio.open_connection(sock=connection, limit=2**20)
        try:
            self._writer.write(frame(setup))
            self.loaded = msgspec.msgpack.decode(await read_message(reader), type=Loaded)
            self._last_tick = time.monotonic()
            self._owner.on_loaded(self)
            while True:
                self._owner.on_report(self, _REPORT.decode(await read_message(reader)))
        except (EOFError, ConnectionError, msgspec.DecodeError):
            pass
        except Exception:
            log.exception("Cannot take a worker's results. Its jobs are run again.")
        finally:
            self._writer.close()
            self.kill()
        with contextlib.suppress(OSError):
            await self._writer.wait_closed()
        status = await asyncio.to_thread(self._process.wait)
        self.was_signalled = status < 0 and not self.cause
        self.cause = self.cause or (f"exited with status {status}" if status >= 0 else f"was ended by signal {-status}")
        self._owner.on_exit(self)


def _scratch_file(data_dir: Path) -> Any:
    """In memory where the system can, so that a worker starts even on a full disk."""
    if hasattr(os, "memfd_create"):  # some Linux builds of Python lack it
        return open(os.memfd_create("status"), "r+b")
    return tempfile.TemporaryFile(dir=data_dir)
