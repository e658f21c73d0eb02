import json
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.deploy.support import DEPLOY, TRACEGRADE, compose, image_variables, moved, tool
from tests.support.servers import get, installed, wait_until

ONE_NODE, CLUSTER = ["compose.yaml"], ["compose.yaml", "compose.cluster.yaml"]
both = pytest.mark.parametrize("files", [ONE_NODE, CLUSTER], ids=["one node", "cluster"])


@both
def test_mounted_files_exist_and_ports_are_private(files):
    services = compose(*files).values()
    mounts = [volume["source"] for service in services for volume in service.get("volumes", ()) if "bind" in volume]
    ports = [(port["host_ip"], port["published"]) for service in services for port in service.get("ports", ())]
    assert mounts and all(Path(mount).exists() for mount in mounts)
    assert sorted(ports) == [("127.0.0.1", port) for port in ("16686", "3000", "4317", "4318", "9090")]


def test_replicas_share_no_volume_or_port():
    service = compose(*CLUSTER)["tracegrade"]
    [data] = [volume for volume in service["volumes"] if volume["type"] == "volume"]
    assert "source" not in data and "ports" not in service


def test_prometheus_accepts_its_config_as_shipped(tmp_path):
    # It reads the file before it listens. With its port taken it ends there, and looks up no name.
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = tool(
            "prometheus",
            f"--config.file={DEPLOY}/prometheus/prometheus.yaml",
            f"--storage.tsdb.path={tmp_path}",
            f"--web.listen-address=127.0.0.1:{taken.getsockname()[1]}",
        )
    assert "address already in use" in done.stderr


def config_of(service):
    [source] = [mount["source"] for mount in service["volumes"] if mount["target"] == service["command"][-1]]
    return Path(source)


def start_replica(network, host, service):
    mounts = {
        mount["target"]: mount["source"] if "bind" in mount else network.folder / host for mount in service["volumes"]
    }
    variables = image_variables() | {name: value for name, value in service["environment"].items() if value}
    variables = {name: moved(network.local(host, value), mounts) for name, value in variables.items()}
    variables |= {"TRACEGRADE_SETTLE_SECONDS": "1"}
    network.start(host, [*TRACEGRADE, "serve"], variables, mounts["/etc/tracegrade"])


@both
def test_a_failed_demo_trace_leads_from_its_exemplar_to_jaeger(files, network):
    services = compose(*files)
    replicas = ["tracegrade", "second", "third"][: services["tracegrade"].get("deploy", {}).get("replicas", 1)]
    [discovery] = yaml.safe_load((DEPLOY / "prometheus/prometheus.yaml").read_text())["scrape_configs"][0][
        "dns_sd_configs"
    ]
    assert discovery["names"] == ["tracegrade"]
    prometheus = network.prometheus({f"127.0.0.1:{network.ports[host, discovery['port']]}": {} for host in replicas})
    config = network.folder / "jaeger.yaml"
    config.write_text(network.local("jaeger", config_of(services["jaeger"]).read_text()))
    network.start("jaeger", [installed("jaeger"), "--config", config])
    if "kafka" in services:
        network.kafka(services["kafka"])
        network.otelcol("gateway", config_of(services["gateway"]))
    for host in replicas:
        start_replica(network, host, services["tracegrade"])
    for host in replicas:
        network.wait_for(host, 4318, "/readyz")
    _, _, *probe = services["tracegrade"]["healthcheck"]["test"]
    subprocess.run([sys.executable, *(network.local("tracegrade", part) for part in probe)], check=True)

    _, *demo = services["demo"]["entrypoint"] + services["demo"]["command"]
    demo = [network.local("demo", part) for part in demo]
    network.start("demo", [sys.executable, *demo], {"OTEL_BSP_SCHEDULE_DELAY": "100"})

    query = 'tracegrade_results_total{service="demo-shop", scorer="grounded", verdict="fail"}'
    found = wait_until(lambda: prometheus.api("query_exemplars", query=query), 60, lambda: network.log("tracegrade"))
    trace_id = found[0]["exemplars"][0]["labels"]["trace_id"]
    [trace] = json.loads(wait_until(lambda: get(f"{network.url('jaeger', 16686)}/api/traces/{trace_id}")))["data"]
    tags = {tag["key"]: tag["value"] for span in trace["spans"] for tag in span["tags"]}
    assert (len(trace["spans"]), tags["eval.grounded"], tags["tracegrade.verdict"]) == (3, "no", "fail")
    assert {rule["health"] for rule in prometheus.rules()} == {"ok"}
