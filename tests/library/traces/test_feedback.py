"""`log_feedback` for a live trace, in an app of its own: a process has one global tracer provider."""

import os
import subprocess
import sys
import textwrap
import urllib.request

from tests.support.feedback import results_on
from tests.support.servers import free_port, wait_until
from tests.support.spans import attributes, rag, request

IMPORTS = "import pytest\nfrom tracegrade import *\n"


def run_app(code, **environment):
    command = [sys.executable, "-c", IMPORTS + textwrap.dedent(code)]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=90)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def test_feedback_takes_the_apps_own_exporter_whatever_its_sampler(backend):
    code = f"""
        from opentelemetry import trace as otel
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.trace import TracerProvider, export, sampling

        provider = TracerProvider(sampler=sampling.ALWAYS_OFF)
        exporter = OTLPSpanExporter("{backend.environment["OTEL_EXPORTER_OTLP_ENDPOINT"]}/v1/traces")
        provider.add_span_processor(export.BatchSpanProcessor(exporter))
        otel.set_tracer_provider(provider)
        with provider.get_tracer("other").start_as_current_span("request"):
            print(log_feedback(trace_id=get_active_trace_id(), name="stars", value=4, rationale="ok\\ud800").trace_id)
            with pytest.raises(ConfigError, match="`value`"):
                log_feedback(trace_id=get_active_trace_id(), value=[1])
        with pytest.raises(ConfigError, match="`trace_id`"):
            log_feedback(trace_id=None, value=True)
    """
    [trace_id] = run_app(code)
    [(holder, event)] = results_on(backend.trace(bytes.fromhex(trace_id)))
    assert (holder.parent_span_id, attributes(holder)["eval.stars"]) == (b"", 4)
    assert event["gen_ai.evaluation.explanation"].startswith("ok")


def test_each_thread_gets_the_id_of_its_own_last_trace_and_nothing_raises_while_the_collector_is_down():
    code = """
        import os
        from concurrent.futures import ThreadPoolExecutor

        def in_a_thread(function):
            with ThreadPoolExecutor(1) as threads:
                return threads.submit(function).result()

        assert get_active_trace_id() is get_last_active_trace_id() is None
        theirs = in_a_thread(trace(get_active_trace_id))
        assert (get_last_active_trace_id(), get_last_active_trace_id(thread_local=True)) == (theirs, None)
        ours = trace(get_active_trace_id)()
        in_a_thread(trace(get_active_trace_id))
        assert get_last_active_trace_id() == ours != theirs
        log_feedback(trace_id=ours, value=True)
        with pytest.warns(match="sent, but not stored"):
            log_feedback(trace_id="ab" * 16, value=True)
        os._exit(0)  # or the exporter would try until its timeout
    """
    nowhere = f"http://127.0.0.1:{free_port()}"
    run_app(code, OTEL_EXPORTER_OTLP_ENDPOINT=nowhere, TRACEGRADE_JAEGER_URL=nowhere)


def test_labels_on_a_run_stay_local_and_those_on_a_trace_in_jaeger_are_sent_too(backend, jaeger):
    trace = rag()
    posted = urllib.request.Request(
        f"{jaeger.http_url}/v1/traces", request(trace).SerializeToString(), {"Content-Type": "application/x-protobuf"}
    )
    urllib.request.urlopen(posted).close()
    wait_until(lambda: len(jaeger.spans(trace[0].trace_id.hex())) == 3)
    code = f"""
        def app(question):
            log_feedback(trace_id=get_active_trace_id(), name="inside", value=True)
            return "An answer"

        rows = [{{"inputs": {{"question": "Why?"}}}}]
        [stored] = evaluate(rows, [PIIDetection()], predict_fn=app).result_df["trace_id"]
        assert get_trace(stored).answer == "An answer"
        for trace_id in stored, "{trace[0].trace_id.hex()}":
            log_feedback(trace_id=trace_id, name="label", value=False)
            assert [each.value for each in get_trace(trace_id).search_assessments("label")] == [False]
        print(stored)
    """
    stored = run_app(code, **backend.environment, TRACEGRADE_JAEGER_URL=jaeger.query_url)[-1]
    for trace_id, names in (bytes.fromhex(stored), ["inside"]), (trace[0].trace_id, ["label"]):
        assert [event["gen_ai.evaluation.name"] for _, event in results_on(backend.trace(trace_id))] == names
