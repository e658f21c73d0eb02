import re
import resource
from pathlib import Path

import psutil
import pytest

from tests.support.provider import Provider

MIB = 2**20
MEMORY_CAP, CPU_CAP = 1536 * MIB, 30


class Capped:
    """A collector whose processes the kernel holds to `MEMORY_CAP` bytes and `CPU_CAP` seconds each."""

    def __init__(self, collector):
        self.collector, self._process = collector, psutil.Process(collector.process.pid)
        for process in self._process, *collector.workers():
            process.rlimit(resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
            process.rlimit(resource.RLIMIT_CPU, (CPU_CAP, CPU_CAP))
            process.rlimit(resource.RLIMIT_CORE, (0, 0))
        self._idle, self._start_up = collector.memory(), sum(self._process.cpu_times()[:2])

    @property
    def peak_mib(self):
        """How far its memory has ever been above idle."""
        peak = re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{self._process.pid}/status").read_text())
        return (int(peak[1]) * 1024 - self._idle) / MIB

    @property
    def cpu_seconds(self):
        return sum(self._process.cpu_times()[:2]) - self._start_up


@pytest.fixture
def capped(serve):
    return lambda *arguments, **options: Capped(serve(*arguments, **options))


@pytest.fixture
def provider():
    with Provider() as scripted:
        yield scripted
