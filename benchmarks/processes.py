"""Runs a server, and measures all of its processes. Linux only."""

import asyncio
import contextlib
import re
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import psutil

from benchmarks.load import Failed


class Processes:
    def __init__(self, command: Sequence[str], environment: dict[str, str], folder: Path, wrap: Sequence[str]) -> None:
        """`wrap` goes before the command, as a profiler does."""
        self._command, self._log = list(command), folder / "log"
        self._started = time.monotonic()
        with self._log.open("wb") as log:
            directory = None if wrap else folder  # a profiler's files go where the user is
            self._top = subprocess.Popen([*wrap, *command], env=environment, cwd=directory, stdout=log, stderr=log)
        self._wrapped = bool(wrap)

    def _all(self) -> list[psutil.Process]:
        if self._top.poll() is not None:
            raise Failed(f"it exited with status {self._top.returncode}: {self._log.read_text()[-400:]}")
        top = psutil.Process(self._top.pid)
        below = top.children(recursive=True)
        return below if self._wrapped and top.cmdline() != self._command else [top, *below]

    def _each(self, read: Callable[[psutil.Process], float]) -> Iterator[float]:
        for process in self._all():
            with contextlib.suppress(psutil.Error, OSError):
                yield read(process)

    def cpu(self) -> float:
        """Seconds, user and system, with those of children that have ended."""

        def read(process: psutil.Process) -> float:
            # The clock of clock_getcpuclockid(3). /proc counts only in hundredths.
            times, own = process.cpu_times(), time.clock_gettime(~process.pid << 3 | 2)
            return own + times.children_user + times.children_system

        return sum(self._each(read))

    def memory(self, kind: str = "VmRSS") -> float:
        """Resident MB. With "VmHWM", the sum of each process's peak."""

        def read(process: psutil.Process) -> float:
            found = re.search(rf"{kind}:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())
            return int(found[1]) * 1024 / 1e6 if found else 0

        return sum(self._each(read))

    async def until(self, ready: Callable[[], object]) -> float:
        """Seconds from the start until it is ready."""
        while not await asyncio.to_thread(ready):
            if self._top.poll() is not None or time.monotonic() - self._started > 300:
                raise Failed(f"it did not start: {self._log.read_text()[-400:]}")
            await asyncio.sleep(0.01)
        return time.monotonic() - self._started

    async def until_quiet(self, window: float) -> None:
        """Until it uses under a tenth of a core for `window` seconds, so that work it put off is counted."""
        deadline, used = time.monotonic() + 60, self.cpu()
        while time.monotonic() < deadline:
            await asyncio.sleep(window)
            before, used = used, self.cpu()
            if used - before < window / 10:
                return

    def stop(self) -> None:
        with contextlib.suppress(Failed, psutil.Error):
            processes = self._all()
            if self._wrapped and processes:  # let the profiler see the end, and write its file
                processes[0].terminate()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self._top.wait(60)
            for process in processes:
                with contextlib.suppress(psutil.Error):
                    process.kill()
        self._top.kill()
        self._top.wait()
