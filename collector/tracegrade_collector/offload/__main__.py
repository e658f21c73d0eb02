"""A helper process for `Offloaded`. Its standard input is its socket."""

import contextlib
import socket

from tracegrade_collector.offload.helper import serve
from tracegrade_collector.system.tuning import follow_collector, tune_allocator

follow_collector()
tune_allocator()
with contextlib.suppress(ConnectionError):
    serve(socket.socket(fileno=0))
