"""The clouds' own libraries, with made-up credentials, against token services and models on loopback.

Each server checks the signature or the token itself, with none of the library's code.
"""

import base64
import contextlib
import hashlib
import hmac
import json
import logging
import os
import re
import socket
import ssl
import sys
import threading
import time
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import parse_qsl, quote

import pytest
import trustme
from botocore.session import Session
from botocore.validate import validate_parameters
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import padding, rsa

import tracegrade as tg
from tests.library.judges.helpers import error_code, score, score_many, value
from tests.support.servers import free_port, wait_until
from tracegrade.judges.client import sign_in
from tracegrade.judges.providers import find_endpoint, parse_model

SECRET = "made-up-secret-0123456789"
TEXT = '{"rationale": "Scripted.", "result": "no"}'
USAGE = {"inputTokens": 5, "outputTokens": 7, "cacheReadInputTokens": 100, "cacheWriteInputTokens": 20}
VERDICT = {  # in the form of each API
    "choices": [{"message": {"content": TEXT}}],
    "content": [{"type": "text", "text": TEXT}],
    "output": {"message": {"content": [{"reasoningContent": {}}, {"text": TEXT}]}},
    "stopReason": "end_turn",
    "usage": USAGE,
}
CLAUDE = "bedrock:/us.anthropic.claude-sonnet-4-5-20250929-v1:0"


@pytest.fixture(autouse=True)
def _loopback_only(monkeypatch):
    look_up, others = socket.getaddrinfo, []

    def guarded(host, *args, **kwargs):
        if host != "127.0.0.1":
            others.append(host)
            raise socket.gaierror(host)
        return look_up(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", guarded)
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    yield
    assert not others


@contextlib.contextmanager
def serving(answer, tls=None):
    """`answer` takes a request and gives a status and a body. Unlike `Provider`, this keeps the bytes as they came."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            raw = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, body = answer(SimpleNamespace(path=self.path, headers=self.headers, raw=raw))
            sent = (body if isinstance(body, str) else json.dumps(body)).encode()
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(sent)))
            self.end_headers()
            self.wfile.write(sent)

        do_GET = do_POST

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", free_port()), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
        server.shutdown()


class Cloud:
    """A model that answers only to the newest token of its token service."""

    def __init__(self, monkeypatch, folder, servers):
        self.monkeypatch, self.folder, self.servers = monkeypatch, folder, servers
        self.tokens, self.calls, self.script = [], [], []
        self.lifetime = 3600
        self.open = threading.Event()
        self.open.set()
        self.is_valid = lambda request: request.headers.get_all("Authorization") == [f"Bearer {self.tokens[-1]}"]
        self.url = self.serve(self._model)

    def serve(self, answer, tls=None):
        return self.servers.enter_context(serving(answer, tls))

    def set(self, **variables):
        for name, text in variables.items():
            self.monkeypatch.setenv(name, str(text))

    def issue(self, is_proved):
        self.open.wait(60)
        if not is_proved:
            return 400, {"error": "invalid_client", "error_description": f"invalid_client: {SECRET}"}
        self.tokens.append(f"token-{os.urandom(8).hex()}")
        return 200, {"access_token": self.tokens[-1], "token_type": "Bearer", "expires_in": self.lifetime}

    def _model(self, request):
        request.body, request.is_valid = json.loads(request.raw), self.is_valid(request)
        self.calls.append(request)
        if not request.is_valid:
            return 403, {"message": f"Not valid: {request.headers['Authorization']}"}
        return self.script.pop(0) if self.script else (200, VERDICT)


@pytest.fixture
def cloud(monkeypatch, tmp_path):
    with contextlib.ExitStack() as servers:
        yield Cloud(monkeypatch, tmp_path, servers)


def has_sigv4(request, key, secret):
    found = re.fullmatch(
        rf"AWS4-HMAC-SHA256 Credential={key}/(\d{{8}}/eu-west-1/bedrock/aws4_request), SignedHeaders=(.+), "
        r"Signature=(\w+)",
        request.headers["Authorization"],
    )
    if not found:
        return False
    scope, names, signature = found.groups()
    headers = "".join(f"{name}:{request.headers[name]}\n" for name in names.split(";"))
    canonical = "\n".join(["POST", quote(request.path), "", headers, names, hashlib.sha256(request.raw).hexdigest()])
    text = ["AWS4-HMAC-SHA256", request.headers["X-Amz-Date"], scope, hashlib.sha256(canonical.encode()).hexdigest()]
    digest = f"AWS4{secret}".encode()
    for part in (*scope.split("/"), "\n".join(text)):
        digest = hmac.digest(digest, part.encode(), "sha256")
    return digest.hex() == signature


def aws(cloud):
    """A role for a web identity, as on EKS, with the region in the profile."""

    def sts(request):
        status, _ = cloud.issue(dict(parse_qsl(request.raw.decode()))["WebIdentityToken"] == SECRET)
        if status != 200:
            return status, "<ErrorResponse><Error><Code>AccessDenied</Code></Error></ErrorResponse>"
        token, end = cloud.tokens[-1], datetime.now(UTC) + timedelta(seconds=cloud.lifetime)
        return 200, (
            "<AssumeRoleWithWebIdentityResponse><AssumeRoleWithWebIdentityResult><Credentials>"
            f"<AccessKeyId>ASIA{len(cloud.tokens)}</AccessKeyId><SecretAccessKey>s-{token}</SecretAccessKey>"
            f"<SessionToken>{token}</SessionToken><Expiration>{end.isoformat()}</Expiration>"
            "</Credentials></AssumeRoleWithWebIdentityResult></AssumeRoleWithWebIdentityResponse>"
        )

    (cloud.folder / "identity").write_text(SECRET)
    (cloud.folder / "AWS_CONFIG_FILE").write_text("[default]\nregion = eu-west-1\n")
    cloud.set(
        AWS_ROLE_ARN="arn:aws:iam::123456789012:role/judge",
        AWS_WEB_IDENTITY_TOKEN_FILE=cloud.folder / "identity",
        AWS_ENDPOINT_URL_STS=cloud.serve(sts),
        AWS_ENDPOINT_URL_BEDROCK_RUNTIME=cloud.url,
    )
    cloud.is_valid = lambda request: (
        request.headers["X-Amz-Security-Token"] == cloud.tokens[-1]
        and has_sigv4(request, f"ASIA{len(cloud.tokens)}", f"s-{cloud.tokens[-1]}")
    )
    return CLAUDE


def google(cloud):
    """A service account's key file, which also names the project."""
    key = rsa.generate_private_key(65537, 2048)

    def tokens(request):
        head, claims, signature = dict(parse_qsl(request.raw.decode()))["assertion"].split(".")
        signed = f"{head}.{claims}".encode()
        key.public_key().verify(base64.urlsafe_b64decode(f"{signature}=="), signed, padding.PKCS1v15(), hashes.SHA256())
        return cloud.issue(json.loads(base64.urlsafe_b64decode(f"{claims}=="))["scope"].endswith("/cloud-platform"))

    pem = key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    account = {"type": "service_account", "project_id": "shop", "client_email": "judge@shop.example"}
    account |= {"private_key": pem.decode(), "token_uri": cloud.serve(tokens)}
    (cloud.folder / "account.json").write_text(json.dumps(account))
    # google-auth would ask Google itself in which regions this account may work.
    lookup = "google.oauth2.service_account.Credentials._is_regional_access_boundary_lookup_required"
    cloud.monkeypatch.setattr(lookup, lambda self: False, raising=False)
    cloud.set(GOOGLE_APPLICATION_CREDENTIALS=cloud.folder / "account.json", VERTEX_AI_BASE_URL=cloud.url)
    return "vertex_ai:/gemini-3.5-flash"


def azure(cloud):
    """A service principal. For any tenant but `adfs`, the library would ask Microsoft about the authority."""

    def entra(request):
        if "openid-configuration" in request.path:
            paths = {"authorization_endpoint": "/authorize", "token_endpoint": "/token", "issuer": ""}
            return 200, {name: f"{authority}/adfs{path}" for name, path in paths.items()}
        form = dict(parse_qsl(request.raw.decode()))
        return cloud.issue((form["client_secret"], form["scope"]) == (SECRET, scope))

    scope = "https://cognitiveservices.azure.com/.default"
    ca, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    ca.issue_cert("127.0.0.1").configure_cert(tls)
    ca.cert_pem.write_to_path(cloud.folder / "ca.pem")
    authority = cloud.serve(entra, tls)
    cloud.set(AZURE_TENANT_ID="adfs", AZURE_CLIENT_ID="judge", AZURE_CLIENT_SECRET=SECRET)
    cloud.set(AZURE_AUTHORITY_HOST=authority, REQUESTS_CA_BUNDLE=cloud.folder / "ca.pem")
    cloud.set(AZURE_OPENAI_ENDPOINT=cloud.url)
    return "azure:/judge"


def databricks(cloud):
    """A service principal, with OAuth."""

    def workspace(request):
        if request.path.startswith("/serving-endpoints"):
            return cloud._model(request)
        if request.path == "/.well-known/databricks-config":
            return 200, {"oidc_endpoint": f"{host}/oidc"}
        if ".well-known" in request.path:
            return 200, {"authorization_endpoint": f"{host}/authorize", "token_endpoint": f"{host}/token"}
        return cloud.issue(base64.b64decode(request.headers["Authorization"][6:]) == f"judge:{SECRET}".encode())

    host = cloud.serve(workspace)
    cloud.set(DATABRICKS_HOST=host, DATABRICKS_CLIENT_ID="judge", DATABRICKS_CLIENT_SECRET=SECRET)
    return "databricks:/judge"


@pytest.fixture(autouse=True)
def patient_start_up(monkeypatch):
    monkeypatch.setattr(sign_in, "SET_UP_SECONDS", 60)


@pytest.fixture(params=[aws, google, azure, databricks])
def judge(request, cloud):
    return tg.Safety(model=request.param(cloud))


def test_token_is_fetched_once_and_again_when_it_is_revoked_and_is_never_shown(cloud, judge, caplog):
    caplog.set_level(logging.DEBUG)
    judge.check_ready()
    assert (set(map(value, score_many(judge, 4))), len(cloud.tokens)) == ({"no"}, 1)
    cloud.tokens.append("someone else's")
    assert (set(map(value, score_many(judge, 4, "later"))), len(cloud.tokens)) == ({"no"}, 3)

    cloud.is_valid = lambda request: False
    outcome = score(judge, outputs="a")
    assert error_code(outcome) == "JUDGE_AUTH"
    assert not [secret for secret in (SECRET, *cloud.tokens) if secret in caplog.text + outcome.error.error_message]


def test_token_that_expires_is_refreshed_before_it_is_refused(cloud, judge):
    cloud.lifetime = 1
    cloud.monkeypatch.setenv("DATABRICKS_DISABLE_ASYNC_TOKEN_REFRESH", "true")
    judge(outputs="a")
    first, cloud.lifetime = cloud.calls[0].headers["Authorization"], 3600
    issued = len(cloud.tokens)
    wait_until(lambda: judge(outputs=str(time.monotonic())) and len(cloud.tokens) > issued)
    assert cloud.calls[-1].headers["Authorization"] != first
    assert all(call.is_valid for call in cloud.calls)


def test_token_service_that_hangs_holds_up_neither_start_up_nor_another_provider(cloud, provider, monkeypatch, caplog):
    monkeypatch.setattr(sign_in, "SET_UP_SECONDS", 0.1)
    model = databricks(cloud)
    cloud.open.clear()
    tg.Safety(model=model).check_ready()
    tg.Fluency(model=model).check_ready()
    assert caplog.text.count("does not answer") == 1
    assert error_code(score(tg.Safety(model=model, timeout=2), outputs="a")) == "JUDGE_TIMEOUT"
    assert tg.Safety()(outputs="a").value == "yes"
    cloud.open.set()
    assert tg.Safety(model=model)(outputs="a").value == "no"


def test_token_service_that_is_down_does_not_stop_start_up(cloud, caplog):
    model = google(cloud)
    file = cloud.folder / "account.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"token_uri": f"http://127.0.0.1:{free_port()}"}))
    tg.Safety(model=model).check_ready()
    assert "does not answer" in caplog.text


def test_workspace_that_is_down_does_not_stop_start_up(cloud, caplog):
    model = databricks(cloud)
    cloud.set(DATABRICKS_HOST=f"http://127.0.0.1:{free_port()}")
    tg.Safety(model=model).check_ready()
    assert "does not answer" in caplog.text


@pytest.mark.parametrize("connect", [azure, databricks])
def test_wrong_secret_stops_start_up_and_is_not_shown(cloud, connect, caplog):
    model = connect(cloud)
    cloud.set(AZURE_CLIENT_SECRET="wrong", DATABRICKS_CLIENT_SECRET="wrong")
    with pytest.raises(tg.ConfigError, match="invalid_client") as raised:
        tg.Safety(model=model).check_ready()
    assert SECRET not in str(raised.value) + caplog.text


@pytest.mark.parametrize(
    ("name", "module", "extra", "fix"),
    [
        ("bedrock", "botocore.auth", "bedrock", "AWS_PROFILE.*AWS_BEARER_TOKEN_BEDROCK"),
        ("vertex_ai", "google.auth", "vertex", "gcloud auth"),
        ("azure", "azure.identity", "azure", "az login.*AZURE_OPENAI_API_KEY"),
        ("databricks", "databricks.sdk.config", "databricks", "DATABRICKS_CLIENT_ID.*DATABRICKS_TOKEN"),
    ],
)
def test_missing_extra_or_credentials_give_one_message(provider, monkeypatch, caplog, name, module, extra, fix):
    monkeypatch.setenv(f"{name.upper()}_BASE_URL", provider.root)
    judge = tg.Safety(model=f"{name}:/m")
    with monkeypatch.context() as without, pytest.raises(tg.ConfigError, match=rf"tracegrade\[{extra}\]"):
        without.setitem(sys.modules, module, None)
        judge.check_ready()
    with pytest.raises(tg.ConfigError, match=fix):
        judge.check_ready()
    assert not caplog.text and not provider.calls


def test_gateway_of_one_judge_is_not_shown_the_clouds_credentials(cloud, provider):
    tg.Safety(model=azure(cloud), base_url=provider.url)(outputs="a")
    assert (provider.calls[0].headers["authorization"], cloud.tokens) == ("Bearer no-key", [])


def test_databricks_profile_gives_the_workspace(cloud):
    model = databricks(cloud)
    (cloud.folder / "DATABRICKS_CONFIG_FILE").write_text(f"[judges]\nhost = {os.environ['DATABRICKS_HOST']}\n")
    cloud.monkeypatch.delenv("DATABRICKS_HOST")
    cloud.set(DATABRICKS_CONFIG_PROFILE="judges")
    assert tg.Safety(model=model)(outputs="a").value == "no"


# The requests


@pytest.mark.parametrize(
    ("model", "is_marked"),
    [
        (CLAUDE.removeprefix("bedrock:/"), True),
        ("eu.amazon.nova-pro-v1:0", True),
        ("meta.llama3-3-70b-instruct-v1:0", False),
        ("arn:aws:bedrock:eu-west-1:123456789012:application-inference-profile/abc", False),
    ],
)
def test_converse_request_fits_the_definition_of_the_service(cloud, model, is_marked):
    aws(cloud)
    params = {"max_tokens": 300, "top_k": 5, "inferenceConfig": {"topP": 0.5}}
    outcome = score(tg.Safety(model=f"bedrock:/{model}", inference_params=params), outputs="退货 " * 2000)
    [call], [spent] = cloud.calls, outcome.calls
    shape = Session().get_service_model("bedrock-runtime").operation_model("Converse").input_shape
    validate_parameters(call.body | {"modelId": model}, shape)
    assert (call.path, value(outcome)) == (f"/model/{model.replace('/', '%2F')}/converse", "no")
    assert call.body["inferenceConfig"] == {"maxTokens": 300, "temperature": 0, "topP": 0.5}
    assert call.body["additionalModelRequestFields"] == {"top_k": 5}
    assert "result" in call.body["outputConfig"]["textFormat"]["structure"]["jsonSchema"]["schema"]
    assert ("cachePoint" in call.body["messages"][0]["content"][1]) == is_marked
    assert (spent.input_tokens, spent.output_tokens, spent.cached_tokens, spent.cache_write_tokens) == (125, 7, 100, 20)


@pytest.mark.parametrize(
    ("status", "message", "dropped"),
    [
        (400, "This model doesn't support the outputConfig field. Remove outputConfig and try again.", b"outputConfig"),
        (400, "The model returned the following errors: `temperature` is deprecated for this model.", b"temperature"),
        (403, "You invoked an unsupported model or your request did not allow prompt caching.", b"cachePoint"),
    ],
)
def test_converse_does_without_what_a_model_refuses(cloud, status, message, dropped):
    cloud.script.append((status, {"message": message}))
    assert tg.Safety(model=aws(cloud))(outputs="word " * 1000).value == "no"
    assert [dropped in call.raw for call in cloud.calls] == [True, False]


@pytest.mark.parametrize(("stop", "code"), [("guardrail_intervened", "REFUSED"), ("max_tokens", "BAD_REPLY")])
def test_converse_reply_that_was_stopped_is_no_verdict(cloud, stop, code):
    cloud.script.append((200, VERDICT | {"stopReason": stop}))
    assert error_code(score(tg.Safety(model=aws(cloud)), outputs="a")) == f"JUDGE_{code}"


def test_bedrock_takes_a_key_for_claude_and_a_signature_for_chat_completions(cloud):
    aws(cloud)
    tg.Safety(model="bedrock:/openai.gpt-oss-120b-1:0")(outputs="a")
    cloud.set(AWS_BEARER_TOKEN_BEDROCK=SECRET)
    cloud.is_valid = lambda request: request.headers.get_all("Authorization") == [f"Bearer {SECRET}"]
    tg.Safety(model=CLAUDE)(outputs="a")
    assert [call.path.rpartition("/")[2] for call in cloud.calls] == ["completions", "converse"]


def test_vertex_serves_gemini_and_claude_in_the_accounts_project(cloud):
    tg.Safety(model=google(cloud))(outputs="a")
    assert tg.Safety(model="vertex_ai:/claude-haiku-4-5@20251001")(outputs="a").value == "no"
    (gemini, claude), root = cloud.calls, "/v1/projects/shop/locations/global"
    assert gemini.path == f"{root}/endpoints/openapi/chat/completions"
    assert gemini.body["model"] == "google/gemini-3.5-flash"
    assert claude.path == f"{root}/publishers/anthropic/models/claude-haiku-4-5@20251001:rawPredict"
    assert claude.body["anthropic_version"] == "vertex-2023-10-16" and "model" not in claude.body


@pytest.mark.parametrize(
    ("location", "host"),
    [("global", "aiplatform"), ("europe-west4", "europe-west4-aiplatform"), ("eu", "aiplatform.eu.rep")],
)
def test_vertex_address_follows_the_location(monkeypatch, location, host):
    monkeypatch.setenv("GOOGLE_CLOUD_PROJECT", "shop")
    monkeypatch.setenv("GOOGLE_CLOUD_LOCATION", location)
    endpoint = find_endpoint(parse_model("vertex_ai:/m"), None, None)
    assert endpoint.url == f"https://{host}.googleapis.com/v1/projects/shop/locations/{location}"
