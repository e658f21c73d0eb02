"""A worker process. Its arguments are the descriptors of its socket and its board."""

import contextlib
import ctypes
import gc
import os
import signal
import socket
import sys

from tracegrade_collector import logs
from tracegrade_collector.tuning import tune_allocator
from tracegrade_collector.workers.bench import Bench
from tracegrade_collector.workers.protocol import Setup, open_board

_PR_SET_PDEATHSIG = 1


def main() -> None:
    # A service manager signals every process of the unit, and the collector needs its workers while it drains.
    signal.signal(signal.SIGTERM, lambda *_: None)
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # a hung worker would outlive a killed collector
    tune_allocator()
    connection = socket.socket(fileno=int(sys.argv[1]))
    connection.set_inheritable(False)
    bench = Bench(connection, open_board(int(sys.argv[2])))
    sys.argv[1:] = []
    setup = bench.receive(Setup)
    logs.configure(setup.log_format, setup.log_level)
    loaded = bench.load(setup)
    gc.freeze()
    gc.set_threshold(20_000, 20, 20)
    bench.send(loaded)
    if setup.slow:
        from tracegrade_collector.workers.slow_child import serve
    else:
        from tracegrade_collector.workers.fast_child import serve
    serve(bench)


if __name__ == "__main__":
    with contextlib.suppress(EOFError, ConnectionError):  # the collector has gone
        main()
    sys.stdout.flush()
    os._exit(0)  # without waiting for threads that a scorer left behind
