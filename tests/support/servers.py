"""Real servers for tests, on loopback. A missing one skips its tests, except in CI."""

import contextlib
import json
import os
import socket
import subprocess
import time
import urllib.error
import urllib.parse
import urllib.request
from pathlib import Path

import pytest

CONFIGS = Path(__file__).parents[1] / "servers"
INSTALLED = Path(os.environ.get("TEST_SERVERS_DIR") or Path.home() / ".cache/tracegrade/servers")
_handed_out = set()


def missing(what, how):
    """Skip the test for want of `what`. In CI, where everything is installed, fail it."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{what} is not installed: {how}")


def installed(name):
    if not (INSTALLED / name).exists():
        missing(name, f"run `tests/servers/install {name}`")
    return INSTALLED / name


def free_port():
    """A port below the range that outgoing connections use, so that it stays free across a server's restart."""
    # Each test process has ports of its own, since another may be about to bind one that is free now.
    own = (int(os.environ.get("PYTEST_XDIST_WORKER", "gw-1").removeprefix("gw")) + 1) % 8
    while True:
        port = 16000 + 2000 * own + int.from_bytes(os.urandom(2)) % 2000
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            if port not in _handed_out:
                _handed_out.add(port)
                return port


def wait_until(condition, timeout=30, what=None):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + timeout
    while True:
        asked_at = time.monotonic()
        if value := condition():
            return value
        if time.monotonic() > deadline:
            raise AssertionError(f"still not true after {timeout} s: {what() if callable(what) else what or condition}")
        # A costly question is asked less often, so that waiting tests leave the CPU to the others.
        time.sleep(min(max(20 * (time.monotonic() - asked_at), 0.02), 0.15))


def get(url):
    """The body at `url`, or None if it does not answer with success."""
    try:
        with urllib.request.urlopen(url, timeout=10) as reply:
            return reply.read().decode()
    except OSError:
        return None


class Jaeger:
    """Jaeger v2 with memory storage."""

    def __init__(self, *arguments):
        binary = installed("jaeger")
        ports = {name: free_port() for name in ("GRPC_PORT", "HTTP_PORT", "QUERY_PORT", "QUERY_GRPC_PORT")}
        self.grpc_url, self.http_url, self.query_url, _ = (f"http://127.0.0.1:{port}" for port in ports.values())
        self._process = subprocess.Popen(
            [binary, "--config", CONFIGS / "jaeger.yaml", *arguments],
            env=os.environ | {name: str(port) for name, port in ports.items()},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        wait_until(lambda: get(f"{self.query_url}/api/services") and listening(ports["HTTP_PORT"]), what="Jaeger is up")

    def stop(self):
        self._process.kill()
        self._process.wait()

    def spans(self, trace_id):
        """The stored spans of a trace as OTLP JSON, repeats included."""
        body = get(f"{self.query_url}/api/v3/traces/{trace_id}?raw_traces=true")
        resources = json.loads(body)["result"]["resourceSpans"] if body else []
        return [span for resource in resources for scope in resource["scopeSpans"] for span in scope["spans"]]

    def find(self, service, tags):
        """The ids of the traces that a search in the UI finds."""
        end = int((time.time() + 60) * 1e6)  # a test's trace, and so its evaluation span, ends after it is sent
        query = urllib.parse.urlencode({"service": service, "tags": json.dumps(tags), "limit": 10000, "end": end})
        return {
            trace["traceID"].zfill(32)
            for trace in json.loads(get(f"{self.query_url}/api/traces?{query}"))["data"] or ()
        }


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
