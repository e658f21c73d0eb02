"""Runs what is in deploy/ without containers: the real programs, with every address moved to a free loopback port."""

import json
import os
import re
import shlex
import subprocess
import sys
import urllib.parse
import urllib.request
from collections import defaultdict
from pathlib import Path

import yaml

from tests.support.collector import PROTOBUF
from tests.support.servers import free_port, get, installed, listening, wait_until
from tests.support.spans import request

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
TRACEGRADE = [sys.executable, "-m", "tracegrade_collector"]
_ADDRESS = re.compile(r"(?<![\w.-])([a-z][a-z-]*|\d+(?:\.\d+){3}):(\d{4,5})\b")


def tool(name, *arguments):
    return subprocess.run([installed("tools") / name, *arguments], capture_output=True, text=True, timeout=60)


def compose(*files):
    """The services, as Compose itself resolves them."""
    options = [f"--file={DEPLOY / file}" for file in files]
    done = tool("docker-compose", *options, "config", "--format=json")
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)["services"]


def dockerfile():
    """Each stage's instructions, as (keyword, rest)."""
    stages = []
    for line in (DEPLOY / "Dockerfile").read_text().replace("\\\n", " ").splitlines():
        if line.startswith("FROM"):
            stages.append([])
        elif line and not line.startswith("#"):
            stages[-1].append(tuple(line.split(" ", 1)))
    return stages


def image_variables():
    pairs = shlex.split(dict(dockerfile()[-1])["ENV"])
    return dict(pair.split("=") for pair in pairs if pair.startswith("TRACEGRADE_"))


def moved(text, paths):
    """`text` with a container's paths replaced by ours."""
    pattern = "|".join(map(re.escape, sorted(paths, key=len, reverse=True)))
    return re.sub(rf"(?<!\w)(?:{pattern})", lambda found: str(paths[found[0]]), text)


class Network:
    """Programs that reach each other by name, as on a container network."""

    def __init__(self, folder):
        self.folder = folder
        self.ports = defaultdict(free_port)  # by (host, port)
        self.processes = {}

    def local(self, host, text):
        """`text` as a program on `host` must have it."""

        def address(found):
            name = host if found[1] == "localhost" or found[1][0].isdigit() else found[1]
            return f"127.0.0.1:{self.ports[name, int(found[2])]}"

        return _ADDRESS.sub(address, text)

    def url(self, host, port):
        return f"http://127.0.0.1:{self.ports[host, port]}"

    def start(self, host, command, variables=None, folder=None):
        with (self.folder / f"{host}.log").open("ab") as log:
            self.processes[host] = subprocess.Popen(
                command, env=os.environ | (variables or {}), cwd=folder or self.folder, stdout=log, stderr=log
            )

    def send(self, host, traces):
        """One request for each trace. A refusal raises."""
        for spans in traces:
            url, body = self.url(host, 4318) + "/v1/traces", request(spans).SerializeToString()
            urllib.request.urlopen(urllib.request.Request(url, body, {"Content-Type": PROTOBUF}), timeout=10).close()
        return traces

    def log(self, host):
        return (self.folder / f"{host}.log").read_text()

    def wait_for(self, host, port, path=None):
        def up():
            assert self.processes[host].poll() is None, self.log(host)
            return get(self.url(host, port) + path) if path else listening(self.ports[host, port])

        wait_until(up, 90, lambda: self.log(host))

    def kill(self, host):
        self.processes[host].kill()
        self.processes[host].wait()

    def close(self):
        for host in self.processes:
            self.kill(host)

    def otelcol(self, host, config, *arguments):
        file = self.folder / f"{host}.yaml"
        file.write_text(moved(self.local(host, config.read_text()), {"/var/lib/otelcol": self.folder / host}))
        # Its own metrics would be on a fixed port.
        self.start(
            host, [installed("otelcol"), "--config", file, "--set=service.telemetry.metrics.level=none", *arguments]
        )
        self.wait_for(host, 4318)

    def kafka(self, service):
        """Starts the broker as its image does: each KAFKA_ variable is a property."""
        properties = "\n".join(
            f"{name.removeprefix('KAFKA_').lower().replace('_', '.')}={value}"
            for name, value in service["environment"].items()
        )
        file, data = self.folder / "kafka.properties", {service["volumes"][0]["target"]: self.folder / "kafka"}
        file.write_text(moved(self.local("kafka", properties), data))
        java = ["java", "-Xmx512m", "-XX:TieredStopAtLevel=1", "-cp", f"{installed('kafka')}/*"]
        formatting = ["kafka.tools.StorageTool", "format", "-t", "A" * 21 + "g", "-c", file]
        subprocess.run([*java, *formatting], check=True, capture_output=True)
        self.start("kafka", [*java, "kafka.Kafka", file])
        self.wait_for("kafka", 9092)
        return f"127.0.0.1:{self.ports['kafka', 9092]}"

    def prometheus(self, targets, rules=None):
        """Starts it as compose.yaml does, but scraping `targets` (address: labels) twice a second."""
        folder = self.folder / "prometheus"
        folder.mkdir()
        config = yaml.safe_load((DEPLOY / "prometheus/prometheus.yaml").read_text())
        config["global"] = {"scrape_interval": "500ms", "evaluation_interval": "500ms"}
        [job] = config["scrape_configs"]
        del job["dns_sd_configs"]
        job["static_configs"] = [{"targets": [address], "labels": labels} for address, labels in targets.items()]
        (folder / "prometheus.yaml").write_text(yaml.safe_dump(config))
        (folder / "alerts.yaml").write_text(rules or (DEPLOY / "prometheus/alerts.yaml").read_text())
        paths = {"/etc/prometheus": folder, "/prometheus": folder / "data"}
        flags = [
            moved(self.local("prometheus", flag), paths) for flag in compose("compose.yaml")["prometheus"]["command"]
        ]
        self.start("prometheus", [installed("tools") / "prometheus", *flags])
        self.wait_for("prometheus", 9090, "/-/ready")
        return Prometheus(self.url("prometheus", 9090))


class Prometheus:
    def __init__(self, url):
        self.url = url

    def api(self, path, **parameters):
        body = get(f"{self.url}/api/v1/{path}?{urllib.parse.urlencode(parameters)}")
        assert body, f"Prometheus refuses {path} {parameters}"
        return json.loads(body)["data"]

    def query(self, expression):
        return self.api("query", query=expression)["result"]

    def rules(self):
        return [rule for group in self.api("rules")["groups"] for rule in group["rules"]]


def helm(folder, values, command="template"):
    (folder / "values.yaml").write_text(yaml.safe_dump(values))
    release = ["evals", "--namespace=prod"] if command == "template" else ["--strict"]
    return tool("helm", command, *release, DEPLOY / "helm/tracegrade", "--values", folder / "values.yaml")


def rendered(folder, values):
    """The chart's objects, as lists by kind."""
    done = helm(folder, values)
    assert done.returncode == 0, done.stderr
    objects = defaultdict(list)
    for found in filter(None, yaml.safe_load_all(done.stdout)):
        objects[found["kind"]].append(found)
    return dict(objects)
