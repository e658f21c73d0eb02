"""Damaged captures: nothing raises, and a text is either right or absent."""

import json

from hypothesis import given, settings
from hypothesis import strategies as st
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from tests.support.corpus import cases
from tracegrade.otlp.wire import any_value
from tracegrade.traces import Trace, read_traces
from tracegrade.traces.content import strip_span
from tracegrade.traces.tree import render

CAPTURED = [trace for case in cases() for trace in read_traces(case.folder) if trace.is_genai]
traces = st.integers(0, len(CAPTURED) - 1).map(CAPTURED.__getitem__)
randoms = st.randoms(use_true_random=True)
quick = settings(derandomize=True, max_examples=400, deadline=None)
WRONG = [None, True, 7, 2.5, [], {}, [None], [[7]], {"role": 7}, [{"type": [], "content": {}}]]


def changed(trace, change):
    """The trace after `change` has been given the attribute list of each span and event."""
    groups = []
    for origin, items in trace.groups():
        for span in map(Span.FromString, items):
            for owner in (span, *span.events):
                change(owner.attributes)
            groups.append((origin, [span.SerializeToString()]))
    return Trace.from_groups(groups, trace.log_groups())


def read_all(trace):
    trace.to_json(), trace.history, trace.available_tools, trace.info.token_usage, trace.info.cost, render(trace)
    assert all(trace.why_missing(what).reason for what in ("inputs", "outputs", "documents"))
    assert all(isinstance(call.name, str) for call in trace.tool_calls)


def same(text, other):
    """Equal but for spacing, which differs between a model's JSON and an app's."""
    return "".join(text.split()) == "".join(other.split())


def is_whole_output(damaged, trace):
    """With the model's text lost, nothing says which field of the app's own dict is the answer."""
    return trace.answer in damaged.answer and json.loads(damaged.answer) == damaged.outputs


def check_texts(damaged, trace):
    read_all(damaged)
    # Where the bare question is lost, the prompt that was built around it is all that the trace has.
    assert damaged.question is None or trace.question.removesuffix("\n[image]") in damaged.question
    assert damaged.answer is None or same(damaged.answer, trace.answer) or is_whole_output(damaged, trace)
    assert {item.page_content for item in damaged.documents} <= {item.page_content for item in trace.documents}


def is_json(text):
    try:
        return isinstance(json.loads(text), dict | list | str)
    except ValueError:
        return False


def is_content(pair):
    """Not a span's kind or a short label, without which a span cannot be told from any other."""
    return len(pair.value.string_value) > 24


@quick
@given(traces, randoms, st.sampled_from([0.1, 0.5, 1]))
def test_cut_json_never_yields_wrong_text(trace, random, share):
    def cut(attributes):
        for pair in attributes:
            text = pair.value.string_value
            # Where a model's answer is itself JSON, plain text that is cut looks like an answer that was cut short.
            if is_content(pair) and is_json(text) and not same(text, trace.answer or "") and random.random() < share:
                pair.value.string_value = text[: random.randrange(1, len(text))]

    check_texts(changed(trace, cut), trace)


@quick
@given(traces, st.integers(32, 1500))
def test_a_length_limit_leaves_at_most_the_start_of_the_right_text(trace, limit):
    def cut(attributes):
        for pair in attributes:
            if len(pair.value.string_value) > limit:
                pair.value.string_value = pair.value.string_value[:limit]

    damaged = changed(trace, cut)
    read_all(damaged)
    assert damaged.question is None or trace.question.startswith(damaged.question) or trace.question in damaged.question
    if damaged.answer is not None and not "".join(trace.answer.split()).startswith("".join(damaged.answer.split())):
        assert is_whole_output(damaged, trace)


@quick
@given(traces, randoms, st.sampled_from([0.1, 0.5]))
def test_missing_attributes_never_yield_wrong_text(trace, random, share):
    def drop(attributes):
        for index in reversed(range(len(attributes))):
            if is_content(attributes[index]) and random.random() < share:
                del attributes[index]

    check_texts(changed(trace, drop), trace)


def spoiled(value, random):
    if random.random() < 0.08:
        return random.choice(WRONG)
    if isinstance(value, dict):
        return {key: spoiled(item, random) for key, item in value.items() if random.random() > 0.05}
    return [spoiled(item, random) for item in value] if isinstance(value, list) else value


@quick
@given(traces, randoms)
def test_wrong_types_and_missing_keys_never_raise(trace, random):
    def spoil(attributes):
        for pair in attributes:
            if random.random() < 0.1:
                pair.value.ParseFromString(any_value(random.choice(WRONG)))
            elif is_json(text := pair.value.string_value):
                pair.value.string_value = json.dumps(spoiled(json.loads(text), random))

    damaged = changed(trace, spoil)
    read_all(damaged)
    others = {message.content for message in trace.history}
    assert damaged.question is None or damaged.question not in others
    assert damaged.answer is None or damaged.answer not in others | {trace.question}


@quick
@given(traces, randoms)
def test_broken_bytes_never_raise(trace, random):
    def broken(groups):
        for origin, items in groups:
            for item in map(bytearray, items):
                for _ in range(random.randrange(3)):
                    item[random.randrange(len(item))] = random.randrange(256)
                strip_span(bytes(item))
                yield origin, [bytes(item)]

    read_all(Trace.from_groups(broken(trace.groups()), broken(trace.log_groups())))
