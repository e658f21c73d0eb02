"""A worker process. Its arguments are the descriptors of its shared status and of its socket."""

import contextlib
import gc
import os
import sys

from tracegrade.scoring.usage import meter_threads
from tracegrade_collector.system.children import Parent
from tracegrade_collector.telemetry import logs
from tracegrade_collector.workers.child.batch import BatchLoop
from tracegrade_collector.workers.child.runtime import WorkerRuntime
from tracegrade_collector.workers.protocol import Setup, SharedStatus


def main() -> None:
    runtime = WorkerRuntime(Parent(), SharedStatus.open(int(sys.argv.pop())))
    setup = runtime.receive(Setup)
    logs.configure(setup.log_format, setup.log_level)
    meter_threads()
    loaded = runtime.load(setup)
    gc.freeze()
    gc.set_threshold(20_000, 20, 20)
    runtime.send(loaded)
    if setup.isolated:
        from tracegrade_collector.workers.child.isolated import serve

        serve(runtime)
    else:
        BatchLoop(runtime).serve()


if __name__ == "__main__":
    with contextlib.suppress(EOFError, ConnectionError):  # the collector has no more work for us
        main()
    sys.stdout.flush()
    os._exit(0)  # without waiting for threads that a scorer left behind
