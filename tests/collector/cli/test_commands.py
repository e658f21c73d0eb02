"""`serve` at start-up, and its set-up mistakes."""

import socket
import sqlite3
import stat
import subprocess
import sys

import pytest

from tests.support.servers import free_port

MISTAKES = {
    "unknown scorer": ({"scorers": "safty"}, {}, "Did you mean 'safety'?"),
    "syntax error": ({"code": "\ndef broken(:"}, {}, "line 3"),
    "file that exits": ({"code": "import os; os._exit(1)"}, {}, "exited with status 1"),
    "missing file": ({"scorers": "nowhere.py"}, {}, "nowhere.py"),
    "rate": ({"scorers": "pii_detection@1.5"}, {}, "1.5"),
    "judge without a model": ({"scorers": "safety"}, {}, "TRACEGRADE_JUDGE_MODEL"),
    "misspelt variable": ({"setle_seconds": 1}, {}, "Did you mean TRACEGRADE_SETTLE_SECONDS?"),
    "bad number": ({"hold_seconds": "soon"}, {}, "TRACEGRADE_HOLD_SECONDS is 'soon'"),
    "bad address": ({"grpc_address": "4317"}, {}, "host:port"),
    "keep rate": ({"keep_rate": 2}, {}, "TRACEGRADE_KEEP_RATE"),
    "unknown kind to redact": ({"redact": "emial"}, {}, "emial"),
    "bad budget": ({"budget": "lots"}, {}, "TRACEGRADE_BUDGET"),
    "no backend": ({"http_address": f"0.0.0.0:{free_port()}"}, {}, "OTEL_EXPORTER_OTLP_ENDPOINT"),
    "own HTTP listener": ({}, {"OTEL_EXPORTER_OTLP_ENDPOINT": "http://localhost:{http}"}, "own listener"),
    "own gRPC listener": ({}, {"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": "127.0.0.1:{grpc}"}, "own listener"),
    "two credentials": ({}, {"OTEL_EXPORTER_OTLP_ENDPOINT": "http://user:pw@127.0.0.1:14317"}, "user and password"),
    "not a URL": ({}, {"OTEL_EXPORTER_OTLP_ENDPOINT": "http://:x"}, "not a URL"),
}


def one_message(finished):
    assert finished.returncode == 2, finished.stderr
    [line] = finished.stderr.splitlines()
    return line


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_set_up_mistake_gets_one_clear_message(serve, mistake):
    settings, environment, expected = MISTAKES[mistake]
    collector = serve(start=False, **settings)
    ports = {"http": collector.http_port, "grpc": collector.grpc_port}
    collector.environment = {name: value.format(**ports) for name, value in environment.items()}
    assert expected in one_message(collector.run("serve"))


@pytest.mark.parametrize("listener", ["grpc", "http"])
def test_a_taken_port_is_named(serve, listener):
    collector = serve(start=False)
    with socket.create_server(("127.0.0.1", getattr(collector, f"{listener}_port"))):
        message = one_message(collector.run("serve"))
    assert "already in use" in message and f"TRACEGRADE_{listener.upper()}_ADDRESS" in message


def test_serve_says_where_it_listens_and_sends_and_what_it_runs(serve, backend):
    kubernetes = {
        "TRACEGRADE_SERVICE_HOST": "x",
        "TRACEGRADE_PORT": "tcp://x:4317",
        "TRACEGRADE_PORT_4317_TCP_ADDR": "x",
    }
    collector = serve(backend, scorers="pii_detection@0.25", environment=kubernetes)
    for fact in collector.grpc_address, collector.url, f"{backend.url}/v1/traces", "pii_detection (25%)":
        assert fact in collector.log
    assert stat.S_IMODE(collector.settings["data_dir"].stat().st_mode) == 0o700


def test_a_data_directory_takes_one_collector_and_only_formats_that_it_knows(serve):
    first, second = serve(), serve(start=False)
    assert "Another collector is using" in one_message(second.run("serve"))
    first.stop()
    with sqlite3.connect(first.settings["data_dir"] / "journal.db") as db:
        db.execute("PRAGMA user_version = 99")
    assert "format version 99" in one_message(second.run("serve"))


def test_importing_the_library_loads_no_server_and_no_heavy_package():
    script = "import sys; from tracegrade import *; print(*{name.partition('.')[0] for name in sys.modules})"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert not {"tracegrade_collector", "grpc", "aiohttp", "openai", "pandas", "numpy"} & set(loaded)
