"""Accepts HTTP connections, and keeps their number within the process's limit on open files.

A new connection is always let in. At the cap another makes way: one that has never sent a request if there are many
of those, and otherwise the one that has been quiet for longest. So silent peers cost only each other.
"""

import asyncio
import contextlib
import socket
import ssl
from collections import OrderedDict
from collections.abc import Awaitable, Callable

from aiohttp import web

from tracegrade_collector.settings import MIB
from tracegrade_collector.telemetry.logs import warn_rarely

_FIRST_REQUEST_SECONDS = 30
_ACCEPTS_AT_ONCE = 8  # so that a sender within a burst is heard before the rest can push it out
_PAUSE_SECONDS = 0.1


class Connections(web.Server):
    """aiohttp's server, with the accepting done here: the loop's own shows a connection only after its handshake."""

    def __init__(
        self, handle: Callable[[web.BaseRequest], Awaitable[web.Response]], tls: ssl.SSLContext | None, cap: int
    ) -> None:
        super().__init__(handle, access_log=None, auto_decompress=False, read_bufsize=MIB)
        self._tls, self._cap = tls, cap
        # Both have the longest quiet first.
        self._unheard: OrderedDict[object, tuple[socket.socket, asyncio.TimerHandle]] = OrderedDict()
        self._heard: OrderedDict[object, socket.socket] = OrderedDict()
        self._listeners: list[socket.socket] = []
        self._opening: set[asyncio.Task[None]] = set()

    def listen(self, listener: socket.socket) -> None:
        listener.setblocking(False)
        listener.listen(socket.SOMAXCONN)
        self._listeners.append(listener)
        self._resume(listener)

    async def close(self, grace: float) -> None:
        while self._listeners:
            self._loop.remove_reader(listener := self._listeners.pop())
            listener.close()
        for task in self._opening:
            task.cancel()
        self.pre_shutdown()
        await self.shutdown(grace)

    def heard(self, request: web.BaseRequest) -> None:
        """Note that this request's connection is in use."""
        handler = request.protocol
        if handler in self._heard:
            self._heard.move_to_end(handler)
        elif connection := self._forget(handler):
            self._heard[handler] = connection

    def connection_lost(self, handler: web.RequestHandler, exc: BaseException | None = None) -> None:
        self._forget(handler)
        super().connection_lost(handler, exc)

    def _resume(self, listener: socket.socket) -> None:
        if listener in self._listeners:
            self._loop.add_reader(listener, self._accept, listener)

    def _accept(self, listener: socket.socket) -> None:
        for _ in range(_ACCEPTS_AT_ONCE):
            try:
                connection, _ = listener.accept()
            except (BlockingIOError, ConnectionError):
                return
            except OSError:  # something else has taken the files that were meant for us
                self._make_way()
                self._loop.remove_reader(listener)
                self._loop.call_later(_PAUSE_SECONDS, self._resume, listener)
                return
            if len(self._unheard) + len(self._heard) >= self._cap:
                self._make_way()
            handler = self()
            self._unheard[handler] = connection, self._loop.call_later(_FIRST_REQUEST_SECONDS, self._hang_up, handler)
            task = self._loop.create_task(self._open(handler, connection))
            self._opening.add(task)
            task.add_done_callback(self._opening.discard)

    async def _open(self, handler: web.RequestHandler, connection: socket.socket) -> None:
        try:
            await self._loop.connect_accepted_socket(lambda: handler, connection, ssl=self._tls)
        except OSError:
            self._forget(handler)
            connection.close()

    def _make_way(self) -> None:
        text = "HTTP connections are at their cap of %d, so the quietest are closed. It follows `ulimit -Hn`."
        warn_rarely("connections", text, self._cap, every=300)
        mostly_heard = len(self._unheard) <= len(self._heard) // 4
        for handler in self._heard if mostly_heard else self._unheard:
            self._hang_up(handler)
            return

    def _hang_up(self, handler: object) -> None:
        # The loop owns the socket by now. It sees the end of the stream, in a TLS handshake too, and closes it.
        if connection := self._forget(handler):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def _forget(self, handler: object) -> socket.socket | None:
        if handler not in self._unheard:
            return self._heard.pop(handler, None)
        connection, deadline = self._unheard.pop(handler)
        deadline.cancel()
        return connection
