"""While the collector refuses senders, the rest of a trace or a session may be what it refuses."""

import contextlib
import resource
import sys
import time

import psutil
import pytest

from tests.collector.scorer_files import SHAPE, STORY
from tests.support.backend import Answer
from tests.support.servers import wait_until
from tests.support.spans import attributes, rag, request, span

_QUIET_SECONDS = 5


@contextlib.contextmanager
def shutting_down(collector, backend):
    backend.answer = lambda attempt: Answer(503)
    collector.send([span("keeps the shutdown waiting")])
    collector.process.terminate()
    yield
    backend.answer = lambda attempt: None
    assert collector.process.wait(25) == 0
    collector.start()


@contextlib.contextmanager
def disk_is_full(collector, backend):
    if sys.platform != "linux":
        pytest.skip("only Linux sets the limits of another process")
    process = psutil.Process(collector.process.pid)
    process.rlimit(resource.RLIMIT_FSIZE, (2**14, resource.RLIM_INFINITY))
    yield
    process.rlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))


@contextlib.contextmanager
def parking_is_full(collector, backend):
    backend.answer = lambda attempt: Answer(400) if any(each.name == "poison" for each in attempt.spans) else None
    collector.send([span("poison")])
    yield
    assert collector.run("resend", "--discard").returncode == 0


@pytest.mark.slow
@pytest.mark.parametrize("refusing", [shutting_down, disk_is_full, parking_is_full])
def test_time_in_which_senders_are_refused_does_not_count_as_quiet(serve, backend, refusing):
    times = {"trace_timeout_seconds": _QUIET_SECONDS, "session_idle_seconds": _QUIET_SECONDS}
    collector = serve(backend, code=SHAPE + STORY, parked_mb=0.00001, **times)
    collector.send(first := rag("one", session="chat-1"))
    backend.wait_for(first[0])
    root, *children = rag("two", session="chat-1")
    collector.send(children)
    with refusing(collector, backend):
        wait_until(lambda: collector.post(request(children[:1])).status == 503)
        since = time.monotonic()
        wait_until(lambda: time.monotonic() - since > _QUIET_SECONDS + 0.5)
    wait_until(lambda: collector.post(request([root])).status == 200)

    assert attributes(backend.wait_for(root)).get("eval.shape") == "answer:3:two"
    wait_until(lambda: backend.evaluations(root))
    assert [attributes(each)["eval.story"] for each in backend.evaluations(root)] == ["one two"]
    assert not backend.evaluations(first[0])
