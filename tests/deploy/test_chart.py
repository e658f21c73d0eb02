import base64
import ssl
import stat

import pytest
import trustme
import yaml

from tests.deploy.support import DEPLOY, helm, moved, rendered
from tests.support.spans import attributes, rag, request
from tracegrade_collector.settings import load_settings

BASE = {"backend": "http://jaeger:4317"}
KAFKA = BASE | {"kafka": {"brokers": ["a:9092", "b:9092"]}, "replicas": 3}
SCALING = {"enabled": True, "prometheus": "http://prometheus:9090"}
EVERYTHING = KAFKA | {
    "kafka": {"brokers": "a:9092,b:9092", "tls": {"secret": "kafka", "mutual": True}},
    "tls": {"secret": "listener", "mutual": True},
    "autoscaling": SCALING,
    "env": {
        "TRACEGRADE_KAFKA_SASL_USERNAME": "grader",
        "TRACEGRADE_JUDGE_MAX_CHARS": 2_000_000,
        "TRACEGRADE_KEEP_RATE": 0,
        "TRACEGRADE_STRIP_CONTENT": True,
        "TRACEGRADE_REDACT": ["email", "card"],
        "TRACEGRADE_REDACT_PATTERNS": 'ORD-\\d+\n"[A-Z]{2}"',
        "TRACEGRADE_WORKERS": None,
    },
    "secrets": {"TRACEGRADE_KAFKA_SASL_PASSWORD": "p: #'\"ß", "TRACEGRADE_AUTH_TOKEN": 12345678},
    "existingSecret": "providers",
    "monitoring": {"podMonitor": True, "rules": (DEPLOY / "prometheus/alerts.yaml").read_text()},
}
AUTHORITY = trustme.CA()


def pod_of(objects):
    return objects["StatefulSet"][0]["spec"]["template"]


def as_a_kubelet_would(objects, folder):
    """Fills the pod's volumes below `folder`. Gives its variables, and its working directory."""
    pod = pod_of(objects)["spec"]
    [container] = pod["containers"]
    paths = {
        mount["mountPath"]: folder / mount["name"] for mount in container["volumeMounts"] if mount["name"] != "tmp"
    }
    for path in paths.values():
        path.mkdir()
    for volume in pod["volumes"]:
        if "secret" in volume:
            issued = AUTHORITY.issue_cert("127.0.0.1")
            files = {
                "ca.crt": AUTHORITY.cert_pem,
                "tls.crt": issued.cert_chain_pems[0],
                "tls.key": issued.private_key_pem,
            }
            for name, pem in files.items():
                pem.write_to_path(folder / volume["name"] / name)
        elif "configMap" in volume:
            [source] = [one for one in objects["ConfigMap"] if one["metadata"]["name"] == volume["configMap"]["name"]]
            for name, text in source["data"].items():
                (folder / volume["name"] / name).write_text(text)
    secrets = {secret["metadata"]["name"]: secret["data"] for secret in objects.get("Secret", ())}
    variables = {
        name: base64.b64decode(value).decode()
        for source in container.get("envFrom", ())
        for name, value in secrets.get(source["secretRef"]["name"], {}).items()
    }
    variables |= {entry["name"]: moved(entry["value"], paths) for entry in container["env"]}
    return variables, paths[container["workingDir"]]


@pytest.fixture
def settings_of(tmp_path, monkeypatch):
    def load(values):
        for name, value in as_a_kubelet_would(rendered(tmp_path, values), tmp_path)[0].items():
            monkeypatch.setenv(name, value)
        return load_settings()

    return load


@pytest.mark.parametrize("values", [BASE, EVERYTHING], ids=["least", "everything"])
def test_the_chart_passes_lint(values, tmp_path):
    done = helm(tmp_path, values, "lint")
    assert done.returncode == 0, done.stdout


def test_the_rendered_pod_scores_traces_and_answers_its_probes(tmp_path, serve, backend):
    values = {
        "backend": backend.url,
        "scorers": ["pii_detection", "checks.py"],
        "scorerFiles": {
            "checks.py": "from tracegrade import scorer\n\n@scorer\ndef size(outputs: str):\n    return 7\n"
        },
        "secrets": {"TRACEGRADE_AUTH_TOKEN": "open-sesame"},
        "tls": {"secret": "listener", "mutual": True},
    }
    objects = rendered(tmp_path, values)
    variables, working_directory = as_a_kubelet_would(objects, tmp_path)
    [container] = pod_of(objects)["spec"]["containers"]
    ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    assert variables.pop("TRACEGRADE_GRPC_ADDRESS") == f"0.0.0.0:{ports['otlp-grpc']}"
    assert variables.pop("TRACEGRADE_HTTP_ADDRESS") == f"0.0.0.0:{ports['otlp-http']}"
    collector = serve(environment=variables, start=False)
    collector.folder, collector.tls = working_directory, ssl.create_default_context()
    AUTHORITY.configure_trust(collector.tls)
    collector.start()

    # A kubelet has neither the token nor a certificate.
    for probe in (container[f"{kind}Probe"]["httpGet"] for kind in ("startup", "liveness", "readiness")):
        assert (probe["scheme"], probe["port"], collector.call("GET", probe["path"]).status) == (
            "HTTPS",
            "otlp-http",
            200,
        )
    spans = rag()
    assert collector.post(request(spans), Authorization="Bearer open-sesame").status == 401
    AUTHORITY.issue_cert("app").configure_cert(collector.tls)
    assert collector.post(request(spans)).status == 401
    assert collector.post(request(spans), Authorization="Bearer open-sesame").status == 200
    assert attributes(backend.wait_for(spans[0])).keys() >= {"eval.size", "eval.pii_detection"}
    assert stat.S_IMODE((tmp_path / "data/data").stat().st_mode) == 0o700


def test_values_of_every_type_reach_the_settings_unchanged(settings_of):
    settings = settings_of(EVERYTHING)
    assert (settings.kafka_brokers, settings.kafka_security_protocol) == (["a:9092", "b:9092"], "sasl_ssl")
    assert settings.kafka_sasl_password.get_secret_value() == "p: #'\"ß"
    assert settings.auth_token.get_secret_value() == "12345678"
    assert settings.kafka_tls_ca and settings.kafka_tls_key and settings.tls_client_ca
    assert (settings.judge_max_chars, settings.keep_rate, settings.strip_content) == (2_000_000, 0, True)
    assert (settings.redact, settings.redact_patterns) == (["email", "card"], [r"ORD-\d+", '"[A-Z]{2}"'])
    assert settings.workers is None


@pytest.mark.parametrize("role", ["all", "receive", "score"])
def test_only_replicas_that_receive_get_a_service(role, tmp_path, settings_of):
    values = KAFKA | {"role": role} | ({"backend": ""} if role == "receive" else {})
    assert settings_of(values).role == role
    services = [one["metadata"]["name"] for one in rendered(tmp_path, values)["Service"]]
    assert ("evals-tracegrade" in services) == (role != "score")


def test_the_volume_holds_the_default_caps(tmp_path, settings_of):
    settings = settings_of(BASE)
    [claim] = rendered(tmp_path, BASE)["StatefulSet"][0]["spec"]["volumeClaimTemplates"]
    size = int(claim["spec"]["resources"]["requests"]["storage"].removesuffix("Gi")) * 1024
    assert size > 1.25 * (settings.journal_mb + settings.parked_mb + settings.sessions_mb)


def test_without_kafka_the_service_leads_to_one_pod_even_if_more_are_started(tmp_path):
    def pinned(values):
        services = rendered(tmp_path, values)["Service"]
        return {one["spec"]["selector"].get("statefulset.kubernetes.io/pod-name") for one in services}

    assert (pinned(BASE), pinned(KAFKA)) == ({"evals-tracegrade-0"}, {None})


def test_the_objects_refer_to_each_other(tmp_path):
    objects = rendered(tmp_path, EVERYTHING)
    [replicas], [monitor], [secret] = objects["StatefulSet"], objects["PodMonitor"], objects["Secret"]
    labels = pod_of(objects)["metadata"]["labels"]
    for selector in (
        one["spec"]["selector"] for one in [replicas, monitor, *objects["PodDisruptionBudget"], *objects["Service"]]
    ):
        assert selector.get("matchLabels", selector).items() <= labels.items()
    assert replicas["spec"]["serviceName"] in [one["metadata"]["name"] for one in objects["Service"]]
    assert objects["ScaledObject"][0]["spec"]["scaleTargetRef"]["name"] == replicas["metadata"]["name"]
    assert "replicas" not in replicas["spec"]  # an upgrade would undo the scaling
    assert labels[monitor["spec"]["jobLabel"]] == "tracegrade"
    token = monitor["spec"]["podMetricsEndpoints"][0]["authorization"]["credentials"]
    assert token["name"] == secret["metadata"]["name"] and token["key"] in secret["data"]
    assert objects["PrometheusRule"][0]["spec"] == yaml.safe_load(EVERYTHING["monitoring"]["rules"])


def test_a_changed_secret_restarts_the_pods_and_a_changed_scorer_file_does_not(tmp_path):
    def pod(key, code):
        return pod_of(rendered(tmp_path, BASE | {"secrets": {"OPENAI_API_KEY": key}, "scorerFiles": {"a.py": code}}))

    assert pod("first-key", "x = 1") == pod("first-key", "x = 2") != pod("second-key", "x = 1")


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        (BASE | {"replicas": 2}, "each would see half a trace"),
        (BASE | {"autoscaling": SCALING}, "each would see half a trace"),
        (BASE | {"role": "score"}, "needs Kafka"),
        ({}, "Set backend"),
        (BASE | {"replicaCount": 2}, "replicaCount"),
        (BASE | {"env": {"TRACEGRADE_DATA_DIR": "/tmp"}}, "The chart sets TRACEGRADE_DATA_DIR"),
        (BASE | {"tls": {"mutual": True}}, "needs tls.secret"),
        (BASE | {"monitoring": {"tokenInExistingSecret": True}}, "needs existingSecret"),
        (KAFKA | {"autoscaling": {"enabled": True}}, "Set autoscaling.prometheus"),
        (KAFKA | {"autoscaling": SCALING, "role": "receive"}, "no consumer lag"),
    ],
)
def test_values_that_cannot_work_are_refused_with_the_cause(values, cause, tmp_path):
    done = helm(tmp_path, values)
    assert done.returncode and cause in done.stderr
