"""A worker process. Its arguments are the descriptors of its socket and its board."""

import contextlib
import gc
import os
import socket
import sys

from tracegrade.scoring.usage import meter_threads
from tracegrade_collector.system.tuning import follow_collector, tune_allocator
from tracegrade_collector.telemetry import logs
from tracegrade_collector.workers.child.runtime import WorkerRuntime
from tracegrade_collector.workers.protocol import Setup, open_board


def main() -> None:
    follow_collector()
    tune_allocator()
    connection = socket.socket(fileno=int(sys.argv[1]))
    connection.set_inheritable(False)
    runtime = WorkerRuntime(connection, open_board(int(sys.argv[2])))
    sys.argv[1:] = []
    setup = runtime.receive(Setup)
    logs.configure(setup.log_format, setup.log_level)
    meter_threads()
    loaded = runtime.load(setup)
    gc.freeze()
    gc.set_threshold(20_000, 20, 20)
    runtime.send(loaded)
    if setup.slow:
        from tracegrade_collector.workers.child.isolated import serve
    else:
        from tracegrade_collector.workers.child.batch import serve
    serve(runtime)


if __name__ == "__main__":
    with contextlib.suppress(EOFError, ConnectionError):  # the collector has gone
        main()
    sys.stdout.flush()
    os._exit(0)  # without waiting for threads that a scorer left behind
