import random
from functools import partial

from hypothesis import given, settings
from hypothesis import strategies as st

from tracegrade.otlp.groups import Origin, scope_named, split
from tracegrade.otlp.wire import field
from tracegrade_collector.exporter.pending import PendingExport
from tracegrade_collector.exporter.schedule import Schedule

ORIGINS = [Origin(field(3, resource), scope_named(scope)) for resource in (b"a", b"b") for scope in "xy"]


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.lists(st.sampled_from(ORIGINS), min_size=1, max_size=5), min_size=1, max_size=5), st.integers())
def test_callers_share_a_request_and_each_hears_of_its_own_spans_as_they_get_through(callers, seed):
    schedule, heard, done, spans = Schedule(10), set(), [], []

    def progress(caller, positions):
        heard.update(bytes([caller, index]) for index in positions)

    def finished(caller):
        done.append(caller)
        progress(caller, range(len(callers[caller])))

    for caller, origins in enumerate(callers):
        spans += (own := [(origin, bytes([caller, index])) for index, origin in enumerate(origins)])
        schedule.put(PendingExport(own, len(own), partial(finished, caller), partial(progress, caller)), now=0)
    request = schedule.take(now=1)
    groups = split(request.payload())
    assert sorted((origin, span) for origin, group in groups for span in group) == sorted(spans)
    assert len(groups) == len({origin for origin, _ in spans}) and len(request.payload()) <= request.size

    through = set()
    for piece in random.Random(seed).sample(request.parts(len(spans)), len(spans)):
        [(_, [span])] = split(piece.payload())
        through.add(span)
        for callback in schedule.finish(piece, now=2):
            callback()
        assert heard == through
    assert sorted(done) == list(range(len(callers))) and schedule.idle
