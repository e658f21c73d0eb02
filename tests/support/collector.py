"""A real `tracegrade serve` process, and the ways in which tests talk to it."""

import contextlib
import http.client
import os
import ssl
import subprocess
import sys
import textwrap
from dataclasses import dataclass

import grpc
import psutil
from prometheus_client.parser import text_string_to_metric_families

from tests.support import spans as build
from tests.support.servers import free_port, wait_until
from tracegrade.otlp.signals import Signal

COMMAND = [sys.executable, "-m", "tracegrade_collector"]
PROTOBUF = "application/x-protobuf"


@dataclass
class Reply:
    status: int
    headers: http.client.HTTPMessage
    body: bytes


class Collector:
    """Keyword settings are `TRACEGRADE_` variables in lower case. `code` becomes `checks.py`, and is run whole
    unless `scorers` says otherwise. It settles in 0.2 s by default; None unsets a variable.
    """

    def __init__(self, folder, backend=None, *, code=None, environment=None, **settings):
        self.folder = folder
        self.grpc_port, self.http_port = free_port(), free_port()
        self.url = f"http://127.0.0.1:{self.http_port}"
        self.grpc_address = f"127.0.0.1:{self.grpc_port}"
        self.environment = (backend.environment if backend else {}) | (environment or {})
        self.settings = {
            "grpc_address": self.grpc_address,
            "http_address": f"127.0.0.1:{self.http_port}",
            "data_dir": folder / "data",
            "settle_seconds": 0.2,
            "scorers": "checks.py" if code else None,
        } | settings
        if code:
            (folder / "checks.py").write_text("from tracegrade import *\n" + textwrap.dedent(code))
        self.log_file = folder / f"collector-{self.http_port}.log"
        self.process = None
        self.tls: ssl.SSLContext | None = None  # for `call`

    def variables(self):
        ours = {f"TRACEGRADE_{name.upper()}": str(value) for name, value in self.settings.items() if value is not None}
        return os.environ | ours | self.environment

    def start(self, **changes):
        self.settings |= changes
        started = self.log.count("Data directory")
        with self.log_file.open("ab") as log:
            self.process = subprocess.Popen(
                [*COMMAND, "serve"], cwd=self.folder, env=self.variables(), stdout=log, stderr=log
            )
        wait_until(
            lambda: self.process.poll() is not None or self.log.count("Data directory") > started, 60, lambda: self.log
        )
        assert self.process.poll() is None, self.log
        return self

    def run(self, *arguments):
        """Another command, with this collector's variables."""
        command = [*COMMAND, *arguments]
        return subprocess.run(
            command, cwd=self.folder, env=self.variables(), capture_output=True, text=True, timeout=90
        )

    def stop(self):
        """SIGTERM, and the exit status."""
        self.process.terminate()
        return self.process.wait(25)

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    @property
    def log(self):
        return self.log_file.read_text(errors="replace") if self.log_file.exists() else ""

    def wait_for_log(self, text):
        wait_until(lambda: text in self.log, what=lambda: f"{text!r} in:\n{self.log}")

    def workers(self):
        return psutil.Process(self.process.pid).children()

    def memory(self):
        return psutil.Process(self.process.pid).memory_info().rss

    def call(self, method, path, body=None, headers=None):
        address = "127.0.0.1", self.http_port
        connection = (
            http.client.HTTPSConnection(*address, timeout=30, context=self.tls)
            if self.tls
            else http.client.HTTPConnection(*address, timeout=30)
        )
        with contextlib.closing(connection):
            connection.request(method, path, body, headers or {})
            reply = connection.getresponse()
            return Reply(reply.status, reply.headers, reply.read())

    def post(self, body, path="/v1/traces", content_type=PROTOBUF, **headers):
        """`body` is bytes or a protobuf message. Keywords are headers, with _ for -."""
        body = body if isinstance(body, bytes) else body.SerializeToString()
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        return self.call("POST", path, body, {"Content-Type": content_type} | headers)

    def send(self, spans, service="shop", **resource):
        reply = self.post(build.request(spans, service, **resource))
        assert (reply.status, reply.body) == (200, b""), reply

    def export(self, body, signal=Signal.TRACES, credentials=None, **options):
        """Over gRPC. Gives the response message, or raises `grpc.RpcError`."""
        body = body if isinstance(body, bytes) else body.SerializeToString()
        address = self.grpc_address
        with grpc.secure_channel(address, credentials) if credentials else grpc.insecure_channel(address) as channel:
            return signal.response.FromString(
                channel.unary_unary(f"/{signal.grpc_service}/Export")(body, 30, **options)
            )

    def metric(self, metric, /, **labels):
        """The sum of the samples of `tracegrade_<metric>` that have these labels."""
        token = self.settings.get("auth_token")
        page = self.call(
            "GET", "/metrics", headers={"Authorization": f"Bearer {token}"} if token else None
        ).body.decode()
        lines = "\n".join(line for line in page.splitlines() if line.startswith(f"tracegrade_{metric}"))
        samples = [sample for family in text_string_to_metric_families(lines) for sample in family.samples]
        return sum(
            sample.value
            for sample in samples
            if sample.name == f"tracegrade_{metric}" and labels.items() <= sample.labels.items()
        )

    def wait_until_settled(self, timeout=60):
        """Everything that was acknowledged has left, with its results, and the journal has forgotten it."""
        wait_until(lambda: self.metric("journal_bytes") == 0, timeout, lambda: f"the journal empties:\n{self.log}")
