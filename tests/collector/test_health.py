"""What a collector says when it cannot do its work."""

import pytest

from tests.support.backend import Answer
from tests.support.servers import wait_until
from tests.support.spans import rag


def test_stuck_forwarding_shows_on_readyz_in_the_log_and_in_a_metric_and_senders_are_still_served(serve, backend):
    backend.answer = lambda attempt: Answer(503)
    collector = serve(backend, stuck_seconds=0.5)
    assert collector.call("GET", "/readyz").status == 200
    collector.send(first := rag())
    collector.wait_for_log("Forwarding is stuck")
    reply = collector.call("GET", "/readyz")
    assert reply.status == 503 and b"the backend has taken no span" in reply.body
    assert collector.metric("forwarding_stuck_seconds") >= 0.5
    collector.send(second := rag())

    backend.answer = lambda attempt: None
    backend.wait_for_all(first + second)
    wait_until(lambda: collector.call("GET", "/readyz").body == b"ok\n")


@pytest.mark.parametrize("command", ["serve", "demo"])
def test_without_uvloop_the_error_says_what_to_do(serve, tmp_path, command):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['uvloop'] = None")
    failed = serve(start=False, environment={"PYTHONPATH": str(tmp_path)}).run(command)
    assert failed.returncode == 2 and "WSL" in failed.stderr and "Traceback" not in failed.stderr
