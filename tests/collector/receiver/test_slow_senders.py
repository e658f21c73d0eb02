"""Senders that are silent or stall cost only themselves, under a low limit on files too."""

import contextlib
import http.client
import socket
import ssl
import struct
import sys

import grpc
import pytest
import trustme

from tests.support import collector as collector_module
from tests.support.collector import PROTOBUF
from tests.support.servers import wait_until
from tests.support.spans import rag, request, span
from tracegrade.otlp.signals import Signal

MIB = 2**20
FILES = 200
EXPORT = f"/{Signal.TRACES.grpc_service}/Export"


@pytest.fixture
def connect():
    with contextlib.ExitStack() as stack:

        def connect(port, first_bytes=b""):
            connection = stack.enter_context(socket.create_connection(("127.0.0.1", port), 30))
            with contextlib.suppress(ConnectionError):
                connection.sendall(first_bytes)
            return connection

        yield connect


@pytest.fixture
def few_files(monkeypatch):
    limited = f"""
import resource, runpy
resource.setrlimit(resource.RLIMIT_NOFILE, ({FILES}, {FILES}))
runpy.run_module("tracegrade_collector", run_name="__main__")
"""
    monkeypatch.setattr(collector_module, "COMMAND", [sys.executable, "-c", limited])


def head(size):
    return f"POST /v1/traces HTTP/1.1\r\nHost: x\r\nContent-Type: {PROTOBUF}\r\nContent-Length: {size}\r\n\r\n".encode()


def post_on(connection):
    connection.request("POST", "/v1/traces", request(rag()).SerializeToString(), {"Content-Type": PROTOBUF})
    with connection.getresponse() as reply:
        reply.read()
        return reply.status


def test_silent_connections_make_way_and_leave_files_for_the_rest(few_files, serve, backend, connect):
    collector = serve(backend)
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", collector.http_port, timeout=30)) as kept_alive:
        assert post_on(kept_alive) == 200
        for number in range(FILES):
            connect(collector.http_port, b"POST /v1/traces HTTP/1.1\r\nHo" if number % 2 else b"")
            connect(collector.grpc_port)
        assert collector.call("GET", "/healthz").status == 200
        assert post_on(kept_alive) == 200
    for _ in range(FILES):
        connect(collector.http_port, head(1000) + b"half")
    collector.send([sent := span("over HTTP")])
    backend.wait_for(sent)
    collector.export(request([sent := span("over gRPC")]), wait_for_ready=True)
    backend.wait_for(sent)
    assert "Traceback" not in collector.log


def test_handshakes_that_never_finish_make_way(few_files, serve, backend, connect, tmp_path):
    authority = trustme.CA()
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem := tmp_path / "server.pem")
    collector = serve(backend, tls_certificate=pem, tls_key=pem)
    collector.tls = ssl.create_default_context(cadata=authority.cert_pem.bytes().decode())
    for number in range(2 * FILES):
        connect(collector.http_port, b"\x16\x03\x01\x02\x00\x01" if number % 2 else b"")
    collector.send([sent := span("after")])
    backend.wait_for(sent)
    assert "Traceback" not in collector.log


def test_stalled_uploads_give_up_the_memory_that_another_needs(serve, backend, connect):
    collector = serve(backend, memory_mb=64, max_request_mb=4)  # room for 8 MiB, and 1 more for ordinary requests
    stalled = [connect(collector.http_port, head(4 * MIB) + bytes(4 * MIB - 10)) for _ in range(2)]
    for connection in stalled:
        connection.setblocking(False)

    def told_to_retry(connection):
        with contextlib.suppress(BlockingIOError):
            return connection.recv(12, socket.MSG_PEEK) == b"HTTP/1.1 503"

    def made_way():
        collector.send([span("large", None, {"text": "x" * (3 * MIB // 2)})])
        return any(map(told_to_retry, stalled))

    wait_until(made_way)
    assert not all(map(told_to_retry, stalled))


def frame(kind, flags, stream, payload=b""):
    return len(payload).to_bytes(3) + struct.pack(">BBI", kind, flags, stream) + payload


def start_call(connect, port, size):
    """A gRPC call, in plain HTTP/2, that announces a message of `size` bytes."""
    headers = {":method": "POST", ":scheme": "http", ":path": EXPORT, ":authority": "x"}
    headers |= {"content-type": "application/grpc", "te": "trailers"}
    block = b"".join(b"\0%c%s%c%s" % (len(k), k.encode(), len(v), v.encode()) for k, v in headers.items())
    opening = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + frame(4, 0, 0) + frame(1, 4, 1, block)
    return connect(port, opening + frame(0, 0, 1, struct.pack(">BI", 0, size)))


def upload(connection, size):
    """Send so much of the message, as flow control allows. False if the call is refused first."""
    windows = [65_000, 65_000]  # of the connection and of the call
    with connection.makefile("rb") as replies:
        while size > 0:
            if min(windows) >= 16_000:
                connection.sendall(frame(0, 0, 1, bytes(16_000)))
                windows, size = [window - 16_000 for window in windows], size - 16_000
                continue
            length = int.from_bytes(replies.read(3))
            (kind, flags, stream), payload = struct.unpack(">BBI", replies.read(6)), replies.read(length)
            if kind == 4 and not flags:  # settings
                windows[1] += dict(struct.iter_unpack(">HI", payload)).get(4, 65_535) - 65_535
                connection.sendall(frame(4, 1, 0))
            elif kind == 8:
                windows[stream] += int.from_bytes(payload)
            elif kind in (1, 3):  # trailers, or a reset
                return False
    return True


def test_half_sent_grpc_messages_neither_delay_others_nor_pile_up(serve, backend, connect):
    collector = serve(backend, memory_mb=64, max_request_mb=4)
    idle = collector.memory()
    for _ in range(300):  # taking turns of a second, three at a time, they would outlast the next call's deadline
        start_call(connect, collector.grpc_port, 1000)
    collector.export(request(rag()))
    taken = sum(upload(start_call(connect, collector.grpc_port, 4 * MIB), 3 * MIB) for _ in range(100))
    assert taken > 50
    wait_until(lambda: collector.memory() - idle < 80 * MIB, what=lambda: collector.memory() - idle)
    collector.export(request([sent := span("after")]), compression=grpc.Compression.Deflate)
    backend.wait_for(sent)
