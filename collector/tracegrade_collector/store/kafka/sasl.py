"""How a client proves to the brokers who it is. librdkafka asks for a new token before the old one expires."""

import os
import re
from functools import partial
from typing import Any

from tracegrade.errors import ConfigError
from tracegrade.remote import without_secrets
from tracegrade_collector.settings import Settings

_MSK_REGION = re.compile(r"\.kafka(?:-serverless)?\.([a-z0-9-]+)\.amazonaws\.com")
# These words may be followed by the token endpoint's own reply, which may quote the credentials in any encoding.
# So only a known cause is kept: one of OAuth's error codes, or curl's or librdkafka's words.
_NO_TOKEN = "Failed to acquire SASL OAUTHBEARER token"
_TOKEN_CAUSE = re.compile(
    r"invalid_(request|client|grant|scope)|unauthorized_client|unsupported_grant_type"
    r"|Failed to connect|Could not resolve host|SSL certificate|timed out|Response is not JSON"
)


class Sasl:
    """The part of each client's configuration that `TRACEGRADE_KAFKA_SASL_MECHANISM` decides. Raises `ConfigError`."""

    def __init__(self, settings: Settings) -> None:
        mechanism, user = settings.kafka_sasl_mechanism, settings.kafka_sasl_username
        self._password = settings.kafka_sasl_password.get_secret_value() if settings.kafka_sasl_password else ""
        self.config: dict[str, Any] = {}
        self.fix = "Check TRACEGRADE_KAFKA_SASL_USERNAME, _SASL_PASSWORD and _SASL_MECHANISM."
        if mechanism == "aws-msk-iam":
            token = partial(_msk_token, _region(settings.kafka_brokers))
            token("")  # the client would only say that it has timed out
            self.config = {"sasl.mechanism": "OAUTHBEARER", "oauth_cb": token}
            self.fix = "Check that the brokers' port is the one for IAM, and that AWS's credentials may connect."
        elif settings.kafka_oauth_token_url:
            self.config = {
                "sasl.mechanism": "OAUTHBEARER",
                "sasl.oauthbearer.method": "oidc",
                "sasl.oauthbearer.token.endpoint.url": settings.kafka_oauth_token_url.get_secret_value(),
                "sasl.oauthbearer.client.id": user,
                "sasl.oauthbearer.client.secret": self._password,
                "sasl.oauthbearer.scope": settings.kafka_oauth_scope,
                "sasl.oauthbearer.extensions": ",".join(settings.kafka_oauth_extensions) or None,
            }
            self.fix = "Check TRACEGRADE_KAFKA_SASL_USERNAME, _SASL_PASSWORD, _OAUTH_TOKEN_URL and _OAUTH_SCOPE."
        elif user:
            self.config = {"sasl.mechanism": mechanism.upper(), "sasl.username": user, "sasl.password": self._password}

    def fit_for_log(self, error: str) -> str:
        if _NO_TOKEN not in error:
            return without_secrets(error, [self._password])
        return f"{_NO_TOKEN} ({cause[0]})" if (cause := _TOKEN_CAUSE.search(error)) else _NO_TOKEN


def _region(brokers: list[str]) -> str:
    """The cluster's own, where its name says so: the collector may run in another."""
    named = _MSK_REGION.search(brokers[0])
    if region := (named and named[1]) or os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION"):
        return region
    raise ConfigError("The brokers' names do not say which region the MSK cluster is in. Set AWS_REGION.")


def _msk_token(region: str, _: str) -> tuple[str, float]:
    """A token, and when it expires."""
    try:
        from aws_msk_iam_sasl_signer import MSKAuthTokenProvider
    except ImportError:
        raise ConfigError("IAM needs AWS's signer library. Run: pip install 'tracegrade[msk]'") from None
    try:
        token, expiry_ms = MSKAuthTokenProvider.generate_auth_token(region)
    except Exception as error:  # with no credentials at all it is an AttributeError. Others may quote a reply
        raise ConfigError(
            f"Cannot sign in to MSK with AWS's credentials ({type(error).__name__}). Give the collector a role, or set "
            "AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
        ) from None
    return token, expiry_ms / 1000
