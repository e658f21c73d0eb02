"""The configs for an existing OpenTelemetry Collector, run by the real one."""

import pytest

from tests.deploy.support import DEPLOY
from tests.support.servers import wait_until
from tests.support.spans import attributes, rag

CHECKS = """
@scorer
def polite(outputs: str):
    return "no" if "idiot" in outputs else "yes"
"""


def spans_of(traces):
    return [span for spans in traces for span in spans]


def test_in_the_path_a_redeploy_leaves_no_gap(network, serve, backend):
    collector = serve(backend, code=CHECKS)
    network.ports["tracegrade", 4317] = collector.grpc_port
    network.otelcol("otelcol", DEPLOY / "otelcol/in-path.yaml")
    traces = network.send("otelcol", [rag() for _ in range(10)])
    backend.wait_for_all(spans_of(traces))

    assert collector.stop() == 0
    traces += network.send("otelcol", [rag() for _ in range(30)])
    network.kill("otelcol")  # what it acknowledged meanwhile must be on disk
    collector.start(data_dir=network.folder / "new-disk")
    network.otelcol("otelcol", DEPLOY / "otelcol/in-path.yaml")
    traces += network.send("otelcol", [rag() for _ in range(10)])

    backend.wait_for_all(spans_of(traces))
    assert [attributes(backend.wait_for(root)).get("eval.polite") for root, *_ in traces] == ["yes"] * 50
    assert backend.repeats() == 0


def test_in_the_path_spans_wait_for_tracegrade_to_come_back(network, serve, backend):
    collector = serve(backend, code=CHECKS, start=False)
    network.ports["tracegrade", 4317] = collector.grpc_port
    network.otelcol("otelcol", DEPLOY / "otelcol/in-path.yaml")
    traces = network.send("otelcol", [rag() for _ in range(30)])
    collector.start()
    backend.wait_for_all(spans_of(traces))
    assert backend.repeats() == 0


@pytest.mark.parametrize("backend", ["grpc"], indirect=True)
def test_beside_the_path_the_backend_gets_each_span_once_and_the_scores(network, serve, backend):
    collector = serve(backend, code=CHECKS, forward="scores")
    network.ports |= {("tracegrade", 4317): collector.grpc_port, ("jaeger", 4317): backend.port}
    network.otelcol("otelcol", DEPLOY / "otelcol/beside.yaml")
    [[root, *_]] = traces = network.send("otelcol", [rag("Read the manual, idiot.")])

    assert attributes(backend.wait_for(root)) == attributes(root)
    [evaluation] = wait_until(lambda: backend.evaluations(root))
    assert attributes(evaluation)["eval.polite"] == "no"
    collector.wait_until_settled()
    assert len(backend.spans) == len(spans_of(traces)) + 1


@pytest.mark.parametrize("backend", ["grpc"], indirect=True)
def test_beside_the_path_apps_never_notice_that_tracegrade_is_down(network, backend):
    network.ports["jaeger", 4317] = backend.port
    small_queue = "--set=exporters.otlp_grpc/tracegrade.sending_queue.queue_size=100000"
    network.otelcol("otelcol", DEPLOY / "otelcol/beside.yaml", small_queue)
    traces = []

    def copies_are_dropped():
        traces.extend(network.send("otelcol", [rag(padding=2000)]))
        return "queue is full" in network.log("otelcol")

    wait_until(copies_are_dropped, what=lambda: network.log("otelcol"))
    traces += network.send("otelcol", [rag(padding=2000) for _ in range(10)])
    backend.wait_for_all(spans_of(traces))
    assert backend.repeats() == 0
