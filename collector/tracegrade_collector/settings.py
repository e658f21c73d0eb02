"""The collector's `TRACEGRADE_` variables, on top of the library's. docs/settings.md is generated from this class."""

import os
import re
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BeforeValidator, Field, FilePath, SecretStr, model_validator
from pydantic_settings import NoDecode

from tracegrade.errors import ConfigError
from tracegrade.paths import data_dir
from tracegrade.settings import PREFIX, LibrarySettings, setting
from tracegrade.text import did_you_mean
from tracegrade_collector.memory import MemoryBudget

MIB = 2**20
# Kubernetes gives every pod variables like these for a Service whose name starts with "tracegrade".
_SERVICE_LINK = re.compile(r".*_(SERVICE_HOST=|SERVICE_PORT\w*=|PORT=(tcp|udp)://|PORT_\d+_(TCP|UDP)\w*=)")

_URL = re.compile(r"https?://[^\s/?#]+\S*", re.IGNORECASE)


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def _address(text: Any) -> Any:
    if not isinstance(text, str):
        return text
    found = re.fullmatch(r"(?:\[([^\]]+)\]|([^:/]*)):(\d{1,5})", text.strip())
    if not found or not 0 < int(found[3]) < 65536:
        raise ValueError("write it as host:port, such as localhost:4317 or 0.0.0.0:4317")
    return Address(found[1] or found[2] or "0.0.0.0", int(found[3]))


def _commas(text: Any) -> Any:
    return [part.strip() for part in text.split(",") if part.strip()] if isinstance(text, str) else text


def _lines(text: Any) -> Any:
    return [line.strip() for line in text.splitlines() if line.strip()] if isinstance(text, str) else text


def _kafka_name(text: Any) -> Any:
    if not re.fullmatch(r"[A-Za-z0-9._-]{1,110}", name := str(text).strip()):
        raise ValueError("use up to 110 letters, digits, dots, dashes and underscores")
    return name


Listener = Annotated[Address, NoDecode, BeforeValidator(_address)]
CommaList = Annotated[list[str], NoDecode, BeforeValidator(_commas)]
LineList = Annotated[list[str], NoDecode, BeforeValidator(_lines)]
_AnyCase = BeforeValidator(lambda text: text if text is None else str(text).strip().lower())
KafkaName = Annotated[str, BeforeValidator(_kafka_name)]


class Settings(LibrarySettings):
    """All that the collector reads from `TRACEGRADE_` variables."""

    grpc_address: Listener = setting(
        "Listening", "localhost:4317", "The OTLP/gRPC listener. `localhost` means both loopbacks."
    )
    http_address: Listener = setting(
        "Listening", "localhost:4318", "The OTLP/HTTP listener. It also serves `/healthz`, `/readyz` and `/metrics`."
    )
    auth_token: SecretStr | None = setting(
        "Listening", None, "Bearer token that senders and `/metrics` scrapers must show. The health probes need none."
    )
    feedback_token: SecretStr | None = setting(
        "Listening", None, "Bearer token for `POST /v1/feedback`. It opens nothing else, so a browser may have it."
    )
    tls_certificate: FilePath | None = setting("Listening", None, "PEM certificate chain. Turns on TLS for both.")
    tls_key: FilePath | None = setting("Listening", None, "PEM private key of that certificate.")
    tls_client_ca: FilePath | None = setting(
        "Listening", None, "PEM CA that must have signed each client's certificate (mutual TLS)."
    )
    allowed_origins: CommaList = setting(
        "Listening", [], "Web origins that may post from a browser, such as `https://app.example.com`, or `*`."
    )
    max_request_mb: float = setting("Listening", 64, "The largest request, after decompression.", gt=0, le=900)

    scorers: str = setting(
        "Scoring",
        "",
        "`safety,relevance_to_query@0.2,checks.py:word_count@0.5,more.py`: built-ins by name, one scorer of a file, "
        "or a whole file. `@` gives the sample rate, 1 by default, and `@0.02+0.08` also a "
        "[suspect rate](spending-less.md#let-it-learn-where-the-failures-are).",
    )
    workers: int | None = setting(
        "Scoring",
        None,
        "The most processes for quick scorers, and for CPU-heavy ones, started as needed. Unset: one for each free "
        "core, up to 8.",
        ge=1,
    )
    scorer_concurrency: int = setting(
        "Scoring", 256, "Calls in flight for each scorer that waits, such as one that calls its own LLM.", ge=1
    )
    worker_memory_mb: float = setting(
        "Scoring", 2048, "A worker that has grown by this much since it loaded the scorers is replaced.", gt=0
    )

    budget: str | None = setting("Judges", None, "What judges may spend, as `2000000 tokens/day` or `$50/month`.")
    prices: str = setting(
        "Judges",
        "",
        "Per million tokens, as `openai:/MODEL=INPUT/OUTPUT[/CACHE_READ[/CACHE_WRITE]]`, for a budget in money.",
    )

    settle_seconds: float = setting("Timing", 6, "Quiet time after the root, before a trace is scored.", ge=0)
    hold_seconds: float = setting("Timing", 60, "The longest that any span is delayed.", ge=0)
    trace_timeout_seconds: float = setting("Timing", 300, "Quiet time after which a rootless trace is scored.", gt=0)
    max_trace_age_seconds: float = setting(
        "Timing", 3600, "A trace that is still growing after this long is forwarded with a skip.", gt=0
    )
    session_idle_seconds: float = setting("Timing", 300, "Quiet time after which a session is scored.", ge=0)
    session_ttl_seconds: float = setting("Timing", 86400, "How long an idle session is kept, to resume.", gt=0)
    feedback_seconds: float = setting(
        "Timing", 3600, "How long GenAI traces are kept on disk, while a scorer's `also_when` has a `human.` key.", ge=0
    )

    forward: Annotated[Literal["all", "scores"], _AnyCase] = setting(
        "Export", "all", "`scores` exports only `evaluation` spans, for a collector that is fed a copy of the traffic."
    )
    keep_rate: float = setting(
        "Export",
        1,
        "Share of passing and unscored traces that is forwarded. Below 1 every trace is held, and one that failed or "
        "broke a scorer, has an error span or is undecided at the hold time is always kept.",
        ge=0,
        le=1,
    )
    stuck_seconds: float = setting(
        "Export",
        120,
        "How long the backend may take no span before `/readyz` fails. 0 keeps the collector ready for as long as the "
        "journal has room.",
        ge=0,
    )
    export_log_events: bool = setting("Export", False, "Also emit each assessment as an OTLP log event.")
    score_api: Annotated[Literal["phoenix", "mlflow", "langfuse"] | None, _AnyCase] = setting(
        "Export",
        None,
        "`phoenix`, `mlflow` or `langfuse`: also write each assessment as a score of that backend's own.",
    )
    score_api_url: SecretStr | None = setting(
        "Export", None, "That backend's address. Unset: the one in the OTLP/HTTP endpoint."
    )
    score_api_headers: SecretStr | None = setting(
        "Export",
        None,
        "For that API, as `key1=value1,key2=value2`. It gets the OTLP headers too, if it has the OTLP endpoint's "
        "scheme, host and port.",
    )

    redact: CommaList = setting(
        "Privacy", [], "Kinds to mask before anything is stored, such as `email,phone,card,secret`."
    )
    redact_patterns: LineList = setting("Privacy", [], "Your own regular expressions to mask, one a line.")
    strip_content: bool = setting(
        "Privacy", False, "Remove prompts, answers, documents and rationales at export, after scoring."
    )

    data_dir: Path = Field(
        default_factory=data_dir,
        description="Holds the journal, the registry and runs, with mode 0700. Unset: the platform's user data folder.",
        json_schema_extra={"section": "Storage"},
    )
    journal_mb: float = setting("Storage", 2048, "The journal's cap. At it, senders get a retryable refusal.", gt=0)
    parked_mb: float = setting(
        "Storage", 256, "The cap on what the backend refused for good. At it, senders get a retryable refusal.", gt=0
    )
    sessions_mb: float = setting(
        "Storage",
        4096,
        "The cap on the stored turns of sessions. A giant session goes first, then the longest idle.",
        gt=0,
    )
    feedback_mb: float = setting(
        "Storage", 2048, "The cap on the traces that are kept for `FEEDBACK_SECONDS`. The oldest go first.", gt=0
    )
    memory_mb: float = setting(
        "Storage", 1024, "Memory for traces that wait. Near it, traces are forwarded with a skip.", gt=0
    )

    results_days: float = setting(
        "Results", 30, "How long results are kept for `tracegrade report`, and roots for feedback. 0 keeps none.", ge=0
    )
    results_mb: float = setting("Results", 1024, "The cap on what is kept of them. The oldest go first.", ge=1)
    alert_webhook: SecretStr | None = setting(
        "Results", None, "Where to post a rise in a scorer's failures, and its end. It takes Slack's incoming webhooks."
    )

    kafka_brokers: CommaList = setting(
        "Kafka", [], "`host:port,host:port`. Makes Kafka the journal, so that replicas can share the traffic."
    )
    role: Annotated[Literal["all", "receive", "score"], _AnyCase] = setting(
        "Kafka", "all", "`receive` only writes to Kafka, and needs no backend or scorers. `score` takes no OTLP."
    )
    kafka_topic: KafkaName = setting(
        "Kafka", "tracegrade.spans", "Created if it is missing, as are the topics whose names start with it."
    )
    kafka_group: KafkaName = setting(
        "Kafka",
        "tracegrade",
        "The consumer group of the replicas that score. With another topic, the default is `tracegrade.TOPIC`.",
    )
    kafka_partitions: int = setting(
        "Kafka", 12, "Of a topic that is created, and so the most replicas that can score.", ge=1, le=10_000
    )
    kafka_security_protocol: Annotated[Literal["plaintext", "ssl", "sasl_plaintext", "sasl_ssl"] | None, _AnyCase] = (
        setting(
            "Kafka",
            None,
            "`plaintext`, `ssl`, `sasl_plaintext` or `sasl_ssl`. Unset: `sasl_ssl` with a user name or IAM, `ssl` with "
            "a TLS file, else `plaintext`.",
        )
    )
    kafka_sasl_mechanism: Annotated[
        Literal["plain", "scram-sha-256", "scram-sha-512", "oauthbearer", "aws-msk-iam"], _AnyCase
    ] = setting("Kafka", "plain", "`plain`, `scram-sha-256`, `scram-sha-512`, `oauthbearer` or `aws-msk-iam`.")
    kafka_sasl_username: str | None = setting("Kafka", None, "The SASL user name, or the OAuth client's id.")
    kafka_sasl_password: SecretStr | None = setting("Kafka", None, "The SASL password, or the OAuth client's secret.")
    kafka_oauth_token_url: SecretStr | None = setting("Kafka", None, "For `oauthbearer`: the OIDC token endpoint.")
    kafka_oauth_scope: str | None = setting("Kafka", None, "For `oauthbearer`: the scope to ask for.")
    kafka_oauth_extensions: CommaList = setting(
        "Kafka", [], "For `oauthbearer`: SASL extensions, such as `logicalCluster=lkc-1,identityPoolId=pool-2`."
    )
    kafka_tls_ca: FilePath | None = setting("Kafka", None, "PEM CA of the brokers. Unset: the system's.")
    kafka_tls_certificate: FilePath | None = setting("Kafka", None, "PEM client certificate, for mutual TLS.")
    kafka_tls_key: FilePath | None = setting("Kafka", None, "PEM private key of that certificate.")

    metric_labels: CommaList = setting(
        "Observing",
        [],
        "Extra labels on result metrics: `model`, or resource and root span attributes such as `service.version`.",
    )
    log_format: Annotated[Literal["text", "json"], _AnyCase] = setting("Observing", "text", "`json` or `text`.")
    log_level: Annotated[Literal["debug", "info", "warning", "error"], _AnyCase] = setting(
        "Observing", "info", "`debug`, `info`, `warning` or `error`."
    )

    @property
    def reads_results(self) -> bool:
        """Alerts need results to pass through the store, even where it keeps none."""
        return self.results_days > 0 or self.alert_webhook is not None

    @property
    def rationale_days(self) -> float:
        return 0 if self.strip_content else min(self.judge_cache_days, self.results_days)

    @cached_property
    def memory(self) -> MemoryBudget:
        return MemoryBudget.of(self.memory_mb * MIB)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        self.data_dir = self.data_dir.expanduser()
        if bool(self.tls_certificate) != bool(self.tls_key) or (self.tls_client_ca and not self.tls_key):
            raise ValueError(f"TLS needs both {PREFIX}TLS_CERTIFICATE and {PREFIX}TLS_KEY")
        # Not checked as a field, whose error would show the address.
        if self.alert_webhook and not _URL.fullmatch(self.alert_webhook.get_secret_value().strip()):
            raise ValueError(f"Write {PREFIX}ALERT_WEBHOOK as a URL that starts with https:// or http://")
        if (self.score_api_url or self.score_api_headers) and not self.score_api:
            raise ValueError(f"{PREFIX}SCORE_API_URL and _HEADERS need {PREFIX}SCORE_API: phoenix, mlflow or langfuse")
        if self.forward == "scores" and self.keep_rate < 1:
            raise ValueError(f"{PREFIX}KEEP_RATE drops spans, and {PREFIX}FORWARD=scores forwards none. Unset one")
        return self

    @model_validator(mode="after")
    def _kafka_consistent(self) -> Self:
        if self.role != "all" and not self.kafka_brokers:
            raise ValueError(f"{PREFIX}ROLE={self.role} needs {PREFIX}KAFKA_BROKERS, where the replicas meet")
        if bool(self.kafka_tls_certificate) != bool(self.kafka_tls_key):
            raise ValueError(f"Mutual TLS needs both {PREFIX}KAFKA_TLS_CERTIFICATE and {PREFIX}KAFKA_TLS_KEY")
        iam, oauth = self.kafka_sasl_mechanism == "aws-msk-iam", self.kafka_sasl_mechanism == "oauthbearer"
        user, tls = self.kafka_sasl_username or self.kafka_sasl_password, self.kafka_tls_ca or self.kafka_tls_key
        if iam and user:
            raise ValueError(f"IAM uses AWS's own credentials. Unset {PREFIX}KAFKA_SASL_USERNAME and _SASL_PASSWORD")
        if oauth and not (self.kafka_oauth_token_url and _URL.fullmatch(self.kafka_oauth_token_url.get_secret_value())):
            raise ValueError(f"OAUTHBEARER needs {PREFIX}KAFKA_OAUTH_TOKEN_URL, a URL that starts with https://")
        if not oauth and (self.kafka_oauth_token_url or self.kafka_oauth_scope or self.kafka_oauth_extensions):
            raise ValueError(f"The {PREFIX}KAFKA_OAUTH_ variables need {PREFIX}KAFKA_SASL_MECHANISM=oauthbearer")
        sasl = user or iam or oauth
        protocol = self.kafka_security_protocol or ("sasl_ssl" if sasl else "ssl" if tls else "plaintext")
        self.kafka_security_protocol = protocol
        if protocol.startswith("sasl") and not (iam or (self.kafka_sasl_username and self.kafka_sasl_password)):
            raise ValueError(f"SASL needs both {PREFIX}KAFKA_SASL_USERNAME and {PREFIX}KAFKA_SASL_PASSWORD")
        if (sasl and not protocol.startswith("sasl")) or (tls and not protocol.endswith("ssl")):
            unused = "SASL" if sasl and not protocol.startswith("sasl") else "TLS"
            raise ValueError(
                f"{PREFIX}KAFKA_SECURITY_PROTOCOL={protocol} would ignore the {PREFIX}KAFKA_{unused}_ variables. "
                "Change it, or unset them"
            )
        return self


def load_settings(**overrides: Any) -> Settings:
    """The settings of the environment, or one message that says what is wrong with them."""
    known = [PREFIX + name.upper() for name in Settings.model_fields]
    for name, value in os.environ.items():
        if name.upper().startswith(PREFIX) and name not in known and not _SERVICE_LINK.match(f"{name}={value}"):
            close = did_you_mean(name.upper(), known, cutoff=0.75, show=str)
            fix = close or " Unset it; docs/settings.md lists those that exist."
            raise ConfigError(f"{name} is not a setting.{fix}")
    return Settings.load(**overrides)
