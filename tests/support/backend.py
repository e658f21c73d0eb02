"""An OTLP backend that keeps what it gets, and misbehaves on request."""

import contextlib
import gzip
import json
import socket
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
from google.rpc import error_details_pb2, status_pb2

from tests.support.servers import free_port, wait_until
from tracegrade.otlp import json_codec
from tracegrade.otlp.signals import Signal

_GRPC_CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    401: grpc.StatusCode.UNAUTHENTICATED,
    403: grpc.StatusCode.PERMISSION_DENIED,
    404: grpc.StatusCode.UNIMPLEMENTED,
    413: grpc.StatusCode.RESOURCE_EXHAUSTED,
    429: grpc.StatusCode.RESOURCE_EXHAUSTED,
    500: grpc.StatusCode.INTERNAL,
    503: grpc.StatusCode.UNAVAILABLE,
}


@dataclass
class Attempt:
    signal: Signal
    request: object = field(repr=False)  # megabytes, which a failed assertion would print
    headers: dict
    path: str = ""
    at: float = field(default_factory=time.monotonic)

    @property
    def spans(self):
        resources = getattr(self.request, "resource_spans", ())
        return [span for resource in resources for scope in resource.scope_spans for span in scope.spans]


@dataclass
class Answer:
    status: int = 200  # as HTTP has it; gRPC gets the equivalent
    message: str = ""
    retry_after: int | None = None
    rejected: int = 0


class Backend:
    """Set `answer` to a function of an `Attempt` that gives an `Answer`, or None to accept. It may block."""

    def __init__(self, protocol="http", tls=None):
        """`tls` is an SSLContext for HTTP, or server credentials for gRPC."""
        self.protocol, self.port, self._tls = protocol, free_port(), tls
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.port}"
        self.answer = lambda attempt: None
        self.attempts, self.accepted = [], []
        self.spans, self.logs = [], []
        self._by_trace = defaultdict(list)
        self._server = None
        self.start()

    @property
    def environment(self):
        protocol = "grpc" if self.protocol == "grpc" else "http/protobuf"
        return {"OTEL_EXPORTER_OTLP_ENDPOINT": self.url, "OTEL_EXPORTER_OTLP_PROTOCOL": protocol}

    def start(self):
        if self.protocol == "grpc":
            self._server = grpc.server(ThreadPoolExecutor(8), options=[("grpc.max_receive_message_length", 2**27)])
            for signal in Signal:
                export = {"Export": grpc.unary_unary_rpc_method_handler(partial(self._grpc, signal))}
                self._server.add_generic_rpc_handlers(
                    [grpc.method_handlers_generic_handler(signal.grpc_service, export)]
                )
            address = f"127.0.0.1:{self.port}"
            self._server.add_secure_port(address, self._tls) if self._tls else self._server.add_insecure_port(address)
            self._server.start()
        else:
            self._server = ThreadingHTTPServer(("127.0.0.1", self.port), partial(_Handler, self))
            self._server.handle_error = lambda *_: None
            if self._tls:
                self._server.socket = self._tls.wrap_socket(self._server.socket, server_side=True)
            threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def stop(self):
        server, self._server = self._server, None
        if server and self.protocol == "grpc":
            server.stop(0).wait()
        elif server:
            server.shutdown()
            server.server_close()

    close = stop

    def trace(self, trace_id):
        """The spans of a trace so far, in the order they came. The id is bytes or hex."""
        return list(self._by_trace[bytes.fromhex(trace_id) if isinstance(trace_id, str) else trace_id])

    def wait_for(self, span, timeout=30):
        """What arrives for this span."""
        found = lambda: next((got for got in self.trace(span.trace_id) if got.span_id == span.span_id), None)  # noqa: E731
        return wait_until(found, timeout, f"span {span.name!r} reaches the backend")

    def wait_for_all(self, spans, timeout=60):
        ids = {(span.trace_id, span.span_id) for span in spans}
        missing = lambda: ids - self.copies().keys()  # noqa: E731
        wait_until(
            lambda: len(self.spans) >= len(ids) and not missing(), timeout, lambda: f"{len(missing())} spans missing"
        )

    def evaluations(self, parent):
        return [
            span
            for span in self.trace(parent.trace_id)
            if (span.name, span.parent_span_id) == ("evaluation", parent.span_id)
        ]

    def copies(self):
        """How often each span has come."""
        return Counter((span.trace_id, span.span_id) for span in list(self.spans))

    def repeats(self):
        return sum(self.copies().values()) - len(self.copies())

    def _take(self, attempt):
        self.attempts.append(attempt)
        answer = self.answer(attempt) or Answer()
        if answer.status == 200:
            self.accepted.append(attempt)
            for span in attempt.spans:
                self._by_trace[span.trace_id].append(span)
            self.spans += attempt.spans
            resources = getattr(attempt.request, "resource_logs", ())
            self.logs += [
                record for resource in resources for scope in resource.scope_logs for record in scope.log_records
            ]
        return answer

    def _grpc(self, signal, body, context):
        answer = self._take(Attempt(signal, signal.request.FromString(body), dict(context.invocation_metadata())))
        if answer.status != 200:
            code = _GRPC_CODES[answer.status]
            if answer.retry_after is not None:
                status = status_pb2.Status(code=code.value[0], message=answer.message)
                status.details.add().Pack(error_details_pb2.RetryInfo(retry_delay={"seconds": answer.retry_after}))
                context.set_trailing_metadata([("grpc-status-details-bin", status.SerializeToString())])
            context.abort(code, answer.message)
        return _body(signal, answer)


class Link:
    """A relay to a port on loopback. It can go silent, as a firewall that has forgotten its connections does."""

    def __init__(self, to_port):
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port, self.connections = self._listener.getsockname()[1], 0
        self._to_port, self._silenced, self._sockets = to_port, 0, []
        threading.Thread(target=self._accept, daemon=True).start()

    def silence(self):
        """The connections that are open stay so, and carry nothing more. New ones work."""
        self._silenced = self.connections

    def close(self):
        for each in [self._listener, *self._sockets]:
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                ends = self._listener.accept()[0], socket.create_connection(("127.0.0.1", self._to_port))
                self._sockets += ends
                self.connections += 1
                for source, target in ends, ends[::-1]:
                    threading.Thread(target=self._carry, args=(source, target, self.connections), daemon=True).start()

    def _carry(self, source, target, number):
        with contextlib.suppress(OSError):
            while (data := source.recv(2**16)) and number > self._silenced:
                target.sendall(data)


def _body(signal, answer):
    if answer.status != 200:
        return status_pb2.Status(message=answer.message).SerializeToString()
    partly = {"rejected_spans": answer.rejected, "error_message": answer.message} if answer.rejected else None
    return signal.response(partial_success=partly).SerializeToString()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def __init__(self, backend, *arguments):
        self.backend = backend
        super().__init__(*arguments)

    def do_POST(self):
        body = self.rfile.read(size := int(self.headers["Content-Length"]))
        if self.backend._server is not self.server or len(body) < size:  # stopped, or the sender was killed
            self.close_connection = True
            return
        signal = next((signal for signal in Signal if self.path.endswith(signal)), Signal.TRACES)
        if self.headers["Content-Encoding"] == "gzip":
            body = gzip.decompress(body)
        if self.headers["Content-Type"] == "application/json":
            body = json_codec.to_protobuf(json.loads(body), signal.request)
        headers = {key.lower(): value for key, value in self.headers.items()}
        answer = self.backend._take(Attempt(signal, signal.request.FromString(body), headers, self.path))
        reply = _body(signal, answer)
        self.send_response(answer.status)
        self.send_header("Content-Type", "application/x-protobuf")
        self.send_header("Content-Length", str(len(reply)))
        if answer.retry_after is not None:
            self.send_header("Retry-After", str(answer.retry_after))
        self.end_headers()
        self.wfile.write(reply)

    def log_message(self, *_):
        pass
