"""A stream of numbered traces. Everything about a trace follows from its number, so nothing sent needs keeping."""

import http.client
import itertools
import threading
import time

import grpc

from tests.support.spans import typed
from tracegrade.otlp.signals import Signal
from tracegrade.otlp.wire import attribute, field, fixed64

SPANS = 5  # in a trace; the first is its root
RATES = {"whole": 1, "moody": 0.5, "safety": 0.05}
SCORERS = """
    @scorer
    def whole(trace, outputs: str):
        return f"{outputs}: {len(trace.data.spans)} spans"

    @scorer
    def moody(outputs: str):
        if outputs.endswith("7"):
            raise ValueError("no sevens")
        return True

    @scorer
    def story(session):
        return "+".join(sorted(turn.answer for turn in session))
"""
_BLOCK = 40  # traces in a request
_TURN_EVERY = 10  # traces. The turns among those of one request make a session
_START = 1_800_000_000 * 10**9
_ORIGIN = field(1, attribute(1, "service.name", "chaos"))


def _pairs(attributes):
    return b"".join(attribute(9, key, value) for key, value in attributes.items())


_CHILD = _pairs(typed("TOOL", {"query": "returns"}, "Returns take 30 days. " * 40))


def trace_id(number):
    return b"chaos---" + number.to_bytes(8)


def answer(number):
    return f"ticket {number}"


def session_of(number):
    return number // _BLOCK


def story(session):
    return "+".join(sorted(map(answer, range(session * _BLOCK, (session + 1) * _BLOCK, _TURN_EVERY))))


def span(number, position):
    ids = field(1, trace_id(number)) + field(2, (position + 1).to_bytes(8))
    times = b"\x39" + fixed64(_START + position) + b"\x41" + fixed64(_START + 10**9 - position)
    if position:
        return ids + field(4, (1).to_bytes(8)) + field(5, b"step") + times + _CHILD
    attributes = typed("CHAIN", {"question": "Which ticket?"}, answer(number))
    if number % _TURN_EVERY == 0:
        attributes["session.id"] = f"session {session_of(number)}"
    return ids + field(5, b"answer") + times + _pairs(attributes)


class Stream:
    """Senders on both protocols, which retry until they are acknowledged and then catch up with `rate` spans a second.

    A root travels one request after its children, so that faults fall in the middle of traces.
    """

    def __init__(self, collector, ledger, rate, senders=2):
        self.pushed_back = 0
        self._collector, self._ledger, self._pause = collector, ledger, _BLOCK * SPANS * senders / rate
        self._ending, self._abandoned = threading.Event(), False
        protocols = itertools.islice(itertools.cycle([self._over_http, self._over_grpc]), senders)
        self._threads = [threading.Thread(target=self._run, args=[each], daemon=True) for each in protocols]
        options = [("grpc.initial_reconnect_backoff_ms", 100), ("grpc.max_reconnect_backoff_ms", 200)]
        self._channel = grpc.insecure_channel(collector.grpc_address, options)
        for thread in self._threads:
            thread.start()

    def close(self, timeout=60):
        """Send the roots that are still owed, and stop."""
        self._ending.set()
        deadline = time.monotonic() + timeout
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))
        self._abandoned = any(thread.is_alive() for thread in self._threads)
        if self._abandoned:
            self._ledger.broken("senders are still refused after the faults have ended")
        self._channel.close()

    def _run(self, offer):
        earlier, due = range(0), time.monotonic()
        while True:
            ending = self._ending.wait(max(due - time.monotonic(), 0))
            due += self._pause
            block = range(0) if ending else self._ledger.new_traces(_BLOCK)
            spans = [*((number, 0) for number in earlier), *itertools.product(block, range(1, SPANS))]
            body = field(1, _ORIGIN + field(2, b"".join(field(2, span(*each)) for each in spans)))
            while not offer(body):
                time.sleep(0.1)
                if self._abandoned:
                    return
            self._ledger.acknowledged(spans)
            if ending:
                return
            earlier = block

    def _over_http(self, body):
        try:
            reply = self._collector.post(body)
        except (OSError, http.client.HTTPException):
            return False
        if reply.status == 503:
            self.pushed_back += 1
        elif (reply.status, reply.body) != (200, b""):
            self._ledger.broken("a sender got an answer that it may not retry", (reply.status, reply.body))
        return reply.status == 200

    def _over_grpc(self, body):
        try:
            self._channel.unary_unary(f"/{Signal.TRACES.grpc_service}/Export")(body, 30)
        except grpc.RpcError as error:
            if error.code().name not in ("UNAVAILABLE", "CANCELLED", "DEADLINE_EXCEEDED"):
                self._ledger.broken("a sender got an answer that it may not retry", (error.code(), error.details()))
            self.pushed_back += "grpc-status-details-bin" in dict(error.trailing_metadata() or ())
            return False
        return True
