"""OAUTHBEARER: OIDC against a real broker, and what is sent to MSK. Every credential is made up."""

import base64
import hashlib
import hmac
import json
import os
import time
from urllib.parse import parse_qs, parse_qsl, quote, urlencode, urlsplit

import pytest

from tests.collector.store.kafka.support import PASSWORD, scores
from tests.support.score_api import ScriptedApi
from tests.support.servers import free_port, wait_until
from tests.support.spans import rag, request
from tracegrade.errors import ConfigError
from tracegrade_collector.settings import load_settings
from tracegrade_collector.store import kafka
from tracegrade_collector.store.kafka.sasl import Sasl

pytestmark = pytest.mark.slow

BASIC = "Basic " + base64.b64encode(f"grader:{PASSWORD}".encode()).decode()
JSON = "Content-Type", "application/json"
LIFETIME = 15


@pytest.fixture
def provider():
    """Gives unsigned tokens, which the broker's default validator takes until they expire."""

    def answer(call):
        if call.headers["authorization"] != BASIC:
            return 401, json.dumps({"error": "invalid_client", "got": call.headers["authorization"]})
        claims = {"sub": "grader", "iat": int(time.time()) - 1, "exp": int(time.time()) + LIFETIME}
        parts = [base64.urlsafe_b64encode(json.dumps(part).encode()).decode() for part in ({"alg": "none"}, claims)]
        return 200, json.dumps({"access_token": ".".join([*parts, ""]).replace("=", "")}), JSON

    server = ScriptedApi(answer)
    yield server
    server.stop()


def oidc(broker, provider, **changes):
    return {
        "kafka_brokers": f"127.0.0.1:{broker.ports['OAUTH']}",
        "kafka_tls_ca": broker.folder / "ca.pem",
        "kafka_sasl_mechanism": "oauthbearer",
        "kafka_sasl_username": "grader",
        "kafka_sasl_password": PASSWORD,
        "kafka_oauth_token_url": f"{provider.url}/token",
        "kafka_oauth_scope": "kafka",
    } | changes


def test_spans_flow_after_the_first_tokens_have_expired(replicas, backend, broker, provider):
    [collector] = replicas.start(1, backend, **oidc(broker, provider, kafka_oauth_extensions="pool=a"))
    expired = time.time() + LIFETIME + 1
    wait_until(lambda: time.time() > expired)
    trace = rag()
    wait_until(lambda: collector.post(request(trace)).status == 200, 60, replicas.logs)
    backend.wait_for_all(trace)
    wait_until(lambda: scores(backend, trace) == [3])
    assert parse_qs(provider.calls[0].body.decode()) == {"grant_type": ["client_credentials"], "scope": ["kafka"]}
    assert PASSWORD not in collector.log


def test_a_refused_client_is_named_and_its_secret_not_shown(broker, provider):
    with pytest.raises(ConfigError, match=r"OAUTHBEARER token \(invalid_client\).*_OAUTH_TOKEN_URL") as caught:
        kafka.connect(load_settings(**oidc(broker, provider, kafka_sasl_password="wrong-secret")))
    sent = provider.calls[0].headers["authorization"].removeprefix("Basic ")
    assert "wrong-secret" not in str(caught.value) and sent not in str(caught.value)


@pytest.fixture
def aws(monkeypatch, tmp_path):
    pytest.importorskip("aws_msk_iam_sasl_signer")
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name in "AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG":
        monkeypatch.setenv(name, str(tmp_path / "none"))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "AKIDMADEUP")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", PASSWORD)
    return monkeypatch


def iam(brokers):
    return Sasl(load_settings(kafka_brokers=brokers, kafka_sasl_mechanism="aws-msk-iam")).config


def test_the_token_for_msk_is_signed_for_the_clusters_region(aws):
    aws.setenv("AWS_REGION", "us-east-1")
    token, expiry = iam("b-1.shop.ab12cd.c2.kafka.eu-west-1.amazonaws.com:9098")["oauth_cb"]("")  # connects nowhere
    url = urlsplit(base64.urlsafe_b64decode(token + "==").decode())
    query = dict(parse_qsl(url.query))
    signature, _ = query.pop("X-Amz-Signature"), query.pop("User-Agent")
    key_id, scope = query["X-Amz-Credential"].split("/", 1)
    assert (key_id, query["Action"]) == ("AKIDMADEUP", "kafka-cluster:Connect")
    assert scope.endswith("/eu-west-1/kafka-cluster/aws4_request") and 600 < expiry - time.time() <= 900

    signed = urlencode(sorted(query.items()), quote_via=quote)
    request = "\n".join(["GET", "/", signed, f"host:{url.netloc}\n", "host", hashlib.sha256().hexdigest()])
    text = "\n".join(["AWS4-HMAC-SHA256", query["X-Amz-Date"], scope, hashlib.sha256(request.encode()).hexdigest()])
    key = f"AWS4{PASSWORD}".encode()
    for part in *scope.split("/"), text:
        key = hmac.digest(key, part.encode(), "sha256")
    assert key.hex() == signature


def test_an_idle_client_renews_its_token_for_msk(aws):
    from aws_msk_iam_sasl_signer import MSKAuthTokenProvider
    from confluent_kafka import Producer

    aws.setenv("AWS_REGION", "eu-west-1")
    aws.setattr(MSKAuthTokenProvider, "DEFAULT_TOKEN_EXPIRY_SECONDS", 3)
    config, expiries = iam(address := f"127.0.0.1:{free_port()}"), set()

    def watched(text):
        token, expiry = config["oauth_cb"](text)
        expiries.add(expiry)
        return token, expiry

    ours = {"bootstrap.servers": address, "security.protocol": "sasl_ssl", "log_level": 0, "oauth_cb": watched}
    producer = Producer(config | ours)
    wait_until(lambda: len(expiries) > 1, 60)
    producer.close()


def test_msk_without_a_region_or_credentials_says_what_to_set(aws):
    with pytest.raises(ConfigError, match="AWS_REGION"):
        iam("127.0.0.1:9098")
    aws.setenv("AWS_REGION", "eu-west-1")
    aws.delenv("AWS_ACCESS_KEY_ID")
    with pytest.raises(ConfigError, match="AWS_PROFILE"):
        iam("127.0.0.1:9098")


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"kafka_sasl_mechanism": "oauthbearer"}, "OAUTH_TOKEN_URL"),
        ({"kafka_sasl_mechanism": "oauthbearer", "kafka_oauth_token_url": "http://127.0.0.1/t"}, "SASL_USERNAME"),
        ({"kafka_oauth_scope": "kafka"}, "MECHANISM=oauthbearer"),
        ({"kafka_sasl_mechanism": "aws-msk-iam", "kafka_sasl_username": "grader"}, "AWS's own"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, named):
    with pytest.raises(ConfigError, match=named):
        load_settings(**settings)
