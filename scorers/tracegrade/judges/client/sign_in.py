"""Signs requests with a cloud's usual credentials, which its own library finds and refreshes.

Those libraries block, so each sign-in has one thread. Their errors may quote a secret, so none is shown or chained.
"""

import logging
import math
import os
import re
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from functools import cache, partial
from importlib import import_module
from urllib.parse import urlsplit

from tracegrade.errors import ConfigError
from tracegrade.judges import failures
from tracegrade.judges.client import background
from tracegrade.judges.failures import JudgeError
from tracegrade.judges.providers import NO_PROJECT, NO_REGION, PROVIDERS, Endpoint, aws_region, google_project

log = logging.getLogger("tracegrade.judges")

TIMEOUT = 10  # seconds, for one request for a token
SET_UP_SECONDS = 2  # for which start-up waits to hear that the credentials are wrong
FAILURE_SECONDS = 1.0  # for this long, a failure answers for the calls queued behind it
RENEW_SECONDS = 30.0
_Signed = tuple[str, dict[str, str]]
_Sign = Callable[[str, bytes], _Signed]  # gives the address with its blanks filled in, and the headers
_PASSING = re.compile(
    r"timed out|timeout error|max retries|failed to (establish|resolve)|could not connect|connection (aborted|reset)"
    r"|temporarily.unavailable|service.?unavailable|bad gateway|internal.?(server|failure)|server_error|throttl"
    r"|invalid URL 'None'",  # from Databricks' SDK, when the workspace did not say where its token service is
    re.IGNORECASE,
)
_REASON = re.compile(r"AADSTS\d+|invalid_(client|grant|scope)|unauthorized_client|AccessDenied|ExpiredToken")
# These log tokens at debug level, or repeat a failure at length.
_LOGGERS = (
    *("botocore.auth", "botocore.endpoint", "botocore.parsers", "databricks.sdk", "google.auth._default"),
    *("azure.identity._credentials.chained", "azure.identity._internal.get_token_mixin"),
)


def _aws(address: str) -> _Sign:
    from botocore.auth import SigV4Auth
    from botocore.awsrequest import AWSRequest
    from botocore.exceptions import NoCredentialsError
    from botocore.session import Session

    session, host = Session(), urlsplit(address).hostname or ""
    named = re.search(r"\.([a-z]+(?:-[a-z]+)+-\d+)\.", host)
    region = named[1] if named else aws_region() or session.get_config_variable("region")
    service = "bedrock-mantle" if "bedrock-mantle." in host else "bedrock"
    if (credentials := session.get_credentials()) is None:
        raise NoCredentialsError
    if not region:
        raise ConfigError(NO_REGION)

    def sign(url: str, body: bytes) -> _Signed:
        request = AWSRequest("POST", url.replace("{region}", region), data=body)
        SigV4Auth(credentials.get_frozen_credentials(), service, region).add_auth(request)
        return request.url, dict(request.headers)

    return sign


def _google(address: str) -> _Sign:
    import google.auth
    from google.auth.transport.requests import Request

    credentials, own_project = google.auth.default(scopes=["https://www.googleapis.com/auth/cloud-platform"])
    project = google_project() or own_project or credentials.quota_project_id or ""
    if not project and "{project}" in address:
        raise ConfigError(NO_PROJECT)
    transport = partial(Request(), timeout=TIMEOUT)

    def sign(url: str, body: bytes) -> _Signed:
        headers: dict[str, str] = {}
        credentials.before_request(transport, "POST", url, headers)  # type: ignore[no-untyped-call]
        return url.replace("{project}", project), {name.title(): value for name, value in headers.items()}

    return sign


def _azure(address: str) -> _Sign:
    from azure.identity import DefaultAzureCredential, get_bearer_token_provider

    national = re.search(r"\.azure\.(us|cn)$", urlsplit(address).hostname or "")
    scope = f"https://cognitiveservices.azure.{national[1] if national else 'com'}/.default"
    credential = DefaultAzureCredential(connection_timeout=TIMEOUT, read_timeout=TIMEOUT)
    token = get_bearer_token_provider(credential, scope)
    return lambda url, body: (url, {"Authorization": f"Bearer {token()}"})


def _databricks(address: str) -> _Sign:
    from databricks.sdk.config import Config

    # The address may be a gateway's, and then the workspace is the one that the SDK finds.
    is_workspace = "{host}" not in address and not os.environ.get("DATABRICKS_HOST")
    host = "://".join(urlsplit(address)[:2]) if is_workspace else None
    config = Config(host=host, http_timeout_seconds=TIMEOUT, retry_timeout_seconds=2)
    return lambda url, body: (url.replace("https://{host}", config.host), config.authenticate())


# For each provider: its extra, how to connect, and what a user can do for credentials.
_CLOUDS: dict[str, tuple[str, Callable[[str], _Sign], str]] = {
    "azure": ("azure", _azure, "run `az login`, or set AZURE_TENANT_ID, AZURE_CLIENT_ID and AZURE_CLIENT_SECRET"),
    "bedrock": ("bedrock", _aws, "use an IAM role, or set AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"),
    "databricks": (
        "databricks",
        _databricks,
        "run `databricks auth login`, or set DATABRICKS_HOST, DATABRICKS_CLIENT_ID and DATABRICKS_CLIENT_SECRET",
    ),
    "vertex_ai": (
        "vertex",
        _google,
        "run `gcloud auth application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS",
    ),
}
_LIBRARIES = {
    "azure": "azure.identity",
    "bedrock": "botocore.session",
    "databricks": "databricks.sdk.config",
    "vertex_ai": "google.auth.transport.requests",
}


class SignIn:
    """One process's credentials for one address."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._thread = ThreadPoolExecutor(1, thread_name_prefix=background.THREAD)
        self._sign: _Sign | None = None
        self._check: Future[_Signed] | None = None
        self._failure: JudgeError | None = None
        self._failed_at = self._renewed_at = -math.inf
        for name in _LOGGERS:
            background.mute(name)

    def signed(self, url: str, body: bytes) -> Future[_Signed]:
        """Fails with `ConfigError` for a missing extra or setting, and otherwise with `JudgeError`."""
        return self._thread.submit(copy_context().run, self._signed, url, body)

    def check_ready(self) -> None:
        """A token service that is down or slow does not hold up start-up, since spans must flow."""
        if self._check and not self._check.done():  # another judge has waited for it
            return
        with suppress(ImportError):  # `_signed` names the extra
            import_module(_LIBRARIES[self._endpoint.provider])  # it can take longer than the wait
        self._check = self.signed(self._endpoint.url, b"")
        try:
            self._check.result(SET_UP_SECONDS)
        except (JudgeError, TimeoutError) as error:
            if isinstance(error, JudgeError) and error.code == failures.AUTH:
                raise ConfigError(str(error)) from None
            log.warning("The sign-in service of %s does not answer yet. Calls will try again.", self._endpoint.provider)

    def renew(self, signed_at: float) -> bool:
        """After a refusal, look for credentials afresh: a token can be revoked, and a file of keys rewritten.

        True if the refused request had the older ones.
        """
        if (now := time.monotonic()) > self._renewed_at + RENEW_SECONDS:
            self._renewed_at = now
            self._thread.submit(setattr, self, "_sign", None)
        return signed_at <= self._renewed_at

    def _signed(self, url: str, body: bytes) -> _Signed:
        if self._failure and time.monotonic() < self._failed_at + FAILURE_SECONDS:
            raise self._failure.copy()
        provider = self._endpoint.provider
        extra, connect, fix = _CLOUDS[provider]
        or_key = "".join(f" Or set {key}." for key in PROVIDERS[provider].keys[:1])
        try:
            self._sign = self._sign or connect(self._endpoint.url)
            return self._sign(url, body)
        except ImportError:
            message = f"To sign in to {provider}, run: pip install 'tracegrade[{extra}]'.{or_key}"
            raise ConfigError(message) from None
        except ConfigError:
            raise
        except Exception as error:
            cause = reason[0] if (reason := _REASON.search(str(error))) else type(error).__name__
            if not reason and _PASSING.search(str(error)):
                failure = JudgeError(f"The sign-in service of {provider} does not answer ({cause}).")
            else:
                message = f"There are no working credentials for {provider} ({cause}). To get some, {fix}.{or_key}"
                failure = JudgeError(message, failures.AUTH)
        self._sign, self._failure, self._failed_at = None, failure, time.monotonic()
        raise failure.copy()


def sign_in(endpoint: Endpoint) -> SignIn:
    return _in_process(endpoint, os.getpid())  # a forked child has its parent's state, but not its thread


@cache
def _in_process(endpoint: Endpoint, pid: int) -> SignIn:
    return SignIn(endpoint)
