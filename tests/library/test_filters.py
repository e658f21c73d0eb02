import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import spans as build
from tracegrade import Expectation, Feedback, Trace
from tracegrade.filters import FilterError, applies, compile_filter
from tracegrade.otlp.groups import split


def trace_of(*services):
    return Trace.from_groups([group for request in services for group in split(request.SerializeToString())])


def agent_trace():
    attributes = build.typed("AGENT", {"question": "Grüße, where is my parcel?"}, "It's 50% there.")
    attributes |= {"mlflow.traceTag.environment": "prod", "mlflow.traceTag.cost center": "a.b", "session.id": "s1"}
    times = {"start_time_unix_nano": 5 * 10**9, "end_time_unix_nano": 7 * 10**9}
    root = build.span("support agent", None, attributes, trace_id=b"\xab" * 16, **times)
    search = build.span("search", root, build.typed("TOOL"), status={"code": 2})
    chat = build.span("chat", root, {"gen_ai.operation.name": "chat", "tokens": 120, "cached": True, "model": "gpt-5"})
    trace = trace_of(build.request([root], "web"), build.request([search, chat], "rag", **{"service.version": "1.4"}))
    trace.info.assessments += [Feedback("stars", 4), Feedback("safety", "yes"), Expectation("topic", "parcels")]
    return trace


TRACE = agent_trace()
HEALTH_CHECK = trace_of(build.request([build.span("GET /health", None, {"http.route": "/health"})], "web"))


@pytest.mark.parametrize(
    ("matching", "other"),
    [
        ("status = 'OK'", "status = 'ERROR'"),
        ('trace.status != "error"', "attributes.status NOT IN ('OK', 'ERROR')"),
        ("name LIKE 'support_ag%'", "name LIKE 'Support%'"),
        ("name ilike '%AGENT'", "name LIKE 'support'"),
        (r"name RLIKE '\sag'", "name RLIKE '^agent'"),
        ("name NOT LIKE 'x%'", "name LIKE 'support.agent'"),
        (f"request_id IN ('tr-{'ab' * 16}')", "request_id = 'ab'"),
        ("execution_time_ms >= 2000 and duration < 2000.5", "attributes.execution_time > 2000"),
        ("timestamp_ms = 5000 AND end_time = 7000", "timestamp <= 4999"),
        ("tags.environment = 'prod'", "tag.environment != 'prod'"),
        ("tags.`cost center` = 'a.b' AND tags.\"cost center\" IS NOT NULL", "tags.environment IS NULL"),
        ("tags.missing IS NULL", "tags.missing != 'prod'"),
        ("run_id IS NULL", "tags.missing NOT IN ('a') OR tags.missing NOT LIKE 'a'"),
        ("metadata.`mlflow.trace.session` = 's1' AND session_id = 's1'", "request_metadata.mlflow.trace.session = 's'"),
        ("span.type = 'TOOL' AND span.status = 'ERROR'", "span.name = 'chat' AND span.status = 'ERROR'"),
        ("span.type = 'tool' AND (span.name = 'x' OR span.name = 'search')", "span.type IN ('RETRIEVER')"),
        ("span.attributes.tokens > 100 AND span.attributes.cached = true", "span.attributes.tokens = 121"),
        ("span.attributes.model LIKE 'gpt%'", "span.attributes.model > 1"),
        ("span.duration_ms > 1000 AND span.service = 'rag'", "span.name = 'chat' AND span.service = 'web'"),
        ("service = 'rag' AND service = 'web'", "service != 'rag'"),
        ("resource.service.version = '1.4'", "resource.attributes.`service.version` = '1.5'"),
        ("trace.text ILIKE '%grüße%'", "trace.text LIKE '%refund%'"),
        (r"text LIKE '%It''s 50\% th%'", r"text LIKE '%It\'s 5\%%'"),
        ("feedback.stars >= 4 AND feedback.safety = 'yes'", "feedback.stars < 4 OR feedback.topic IS NOT NULL"),
        ("expectation.topic = 'parcels'", "expectation.stars IS NOT NULL"),
        ("status = 'OK' OR name = 'x' AND name = 'y'", "(status = 'OK' OR name = 'x') AND name = 'y'"),
    ],
)
def test_a_filter_tells_traces_apart(matching, other):
    assert compile_filter(matching).matches(TRACE)
    assert not compile_filter(other).matches(TRACE)


@pytest.mark.parametrize(
    ("before", "rest", "cause"),
    [
        ("", "staus = 'OK'", "Did you mean status"),
        ("status = ", "OK", "text in quotes"),
        ("status = ", "'FAILED'", "'OK', 'ERROR'"),
        ("name = ", "'open", "never closed"),
        ("name = ", "‘x’", "straight quotes"),
        ("name ", "> 'a'", "name is text"),
        ("name ", "CONTAINS 'a'", "an operator"),
        ("execution_time_ms > ", "'5'", "without quotes"),
        ("tags.version = ", "2", "in quotes"),
        ("name RLIKE ", "'('", "not a regular expression"),
        ("name IN ", "'a'", "a list"),
        ("name = 'a' ", "&& name = 'b'", "AND or OR"),
        ("name = 'a' AND ", "", "found the end"),
        ("(name = 'a'", "", "closing parenthesis"),
        ("(" * 51, "(" * 5000, "nest"),
    ],
)
def test_a_mistake_is_reported_with_its_position(before, rest, cause):
    with pytest.raises(FilterError, match=cause) as caught:
        compile_filter(before + rest)
    assert caught.value.position == len(before) + 1
    assert f"position {len(before) + 1}" in str(caught.value)


WORDS = ["name", "span.attributes.tokens", "duration", "tags.a", "=", ">", "IN", "LIKE", "RLIKE", "IS", "NOT", "NULL"]
WORDS += ["AND", "OR", "(", ")", ",", "'a%'", "'\\'", "1", "1e999", "`", '"']


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.lists(st.sampled_from(WORDS), max_size=8).map(" ".join))
def test_any_text_is_a_filter_or_a_mistake_within_it(text):
    try:
        assert compile_filter(text).matches(TRACE) in (True, False)
    except FilterError as error:
        assert 1 <= error.position <= len(text) + 1


def test_many_wildcards_do_not_stall_on_long_text():
    assert not compile_filter("text LIKE '%a%a%a%a%a%a%b'").matches(Trace.from_values("q", "a" * 100_000))


@pytest.mark.parametrize(
    ("text", "named"),
    [
        (None, False),
        ("status = 'OK'", False),
        ("service = 'web' AND duration > 0", False),
        ("name != 'checkout'", False),
        ("name = 'checkout' OR status = 'OK'", False),
        ("name = 'GET /health' AND status = 'ERROR'", False),
        ("name = 'GET /health' AND status = 'OK'", True),
        ("status = 'OK' OR span.name LIKE 'GET %'", True),
        ("span.attributes.http.route IS NOT NULL", True),
    ],
)
def test_a_trace_without_genai_spans_is_scored_only_when_asked_for_by_name(text, named):
    assert applies(text, None, HEALTH_CHECK) is named


def test_a_service_limit_holds_for_any_of_the_traces_services():
    assert [applies(None, service, TRACE) for service in (None, "web", "rag", "billing")] == [True, True, True, False]
    assert not applies("status = 'ERROR'", "rag", TRACE)
