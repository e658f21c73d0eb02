"""The network between the collector and its backend."""

import contextlib
import math
import socket
import threading
import time

_CHUNK = 2**16
_DRAIN_SECONDS = 2  # for what the system had buffered while the link was slow


class SlowLink:
    """A relay to a port on loopback. While it is slow, all uploads share one rate."""

    def __init__(self, to_port):
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self._to_port, self._ends, self._wire = to_port, set(), threading.Lock()
        self._rate, self._slow_from, self._slow_until = None, math.inf, -math.inf
        threading.Thread(target=self._accept, daemon=True).start()

    @contextlib.contextmanager
    def slowed(self, bytes_a_second):
        self._rate, self._slow_from, self._slow_until = bytes_a_second, time.monotonic(), math.inf
        yield
        self._rate, self._slow_until = None, time.monotonic()

    def earliest_start(self, arrival):
        """When a request that arrived at this time may have left the collector."""
        return min(arrival, self._slow_from) if arrival < self._slow_until + _DRAIN_SECONDS else arrival

    def cut(self):
        """Drop every connection, with what it has not carried yet."""
        _hang_up(*self._ends)

    def close(self):
        _hang_up(self._listener, *self._ends)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._relay, args=self._listener.accept()[:1], daemon=True).start()

    def _relay(self, near):
        with near, contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self._to_port)) as far:
            for end in near, far:
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._ends |= {near, far}
            replies = threading.Thread(target=self._carry, args=(far, near, False), daemon=True)
            replies.start()
            self._carry(near, far, True)
            replies.join()
            self._ends -= {near, far}

    def _carry(self, source, target, is_upload):
        with contextlib.suppress(OSError):
            while data := source.recv(_CHUNK // 8 if self._rate else _CHUNK):
                if is_upload and (rate := self._rate):
                    with self._wire:
                        time.sleep(len(data) / rate)
                target.sendall(data)
        _hang_up(source, target)


def _hang_up(*ends):
    for end in ends:
        with contextlib.suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)
