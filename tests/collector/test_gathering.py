import random
from functools import partial

from hypothesis import given, settings
from hypothesis import strategies as st

from tracegrade.otlp.groups import Origin, scope_named, split
from tracegrade.otlp.wire import field
from tracegrade_collector.exporter.gathering import Gathering

ORIGINS = [Origin(field(3, resource), scope_named(scope)) for resource in (b"a", b"b") for scope in "xy"]


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.lists(st.sampled_from(ORIGINS), min_size=1, max_size=5), min_size=1, max_size=5), st.integers())
def test_each_caller_hears_of_its_own_spans_as_they_get_through(callers, seed):
    gathering, heard, done = Gathering(), set(), []

    def progress(caller, positions):
        heard.update(bytes([caller, index]) for index in positions)

    def finished(caller):
        done.append(caller)
        progress(caller, range(len(callers[caller])))

    for caller, origins in enumerate(callers):
        spans = [(origin, bytes([caller, index])) for index, origin in enumerate(origins)]
        gathering.add(spans, partial(finished, caller), partial(progress, caller))
    sent = [span for _, spans in split(gathering.take_payload()) for span in spans]
    order, through = random.Random(seed).sample(range(len(sent)), len(sent)), set()
    for position in order[:-1]:
        gathering.progress(range(position, position + 1))
        through.add(sent[position])
        assert heard == through
    gathering.done()
    assert sorted(done) == list(range(len(callers)))
