"""Where each signal goes, from the standard `OTEL_EXPORTER_OTLP_*` variables."""

import contextlib
import os
import re
import ssl
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import SplitResult, unquote, urlsplit

from tracegrade.errors import ConfigError
from tracegrade.otlp.signals import Signal
from tracegrade.remote import OTLP_PREFIX, otlp_protocol, otlp_variable, without_secrets
from tracegrade_collector.settings import Address
from tracegrade_collector.telemetry.logs import log

PROTOCOLS = ("grpc", "http/protobuf", "http/json")
DEFAULT_TIMEOUT = 10.0


@dataclass(frozen=True)
class Destination:
    """The backend of one signal, and how to speak to it."""

    signal: Signal
    variable: str  # the one that gave the endpoint
    protocol: str
    url: SplitResult = field(repr=False)
    headers: dict[str, str] = field(repr=False)
    timeout: float | None
    gzip: bool
    certificate: Path | None
    client_certificate: Path | None
    client_key: Path | None

    @property
    def secure(self) -> bool:
        return self.url.scheme == "https"

    @property
    def address(self) -> Address:
        return Address(self.url.hostname or "", self.url.port or (443 if self.secure else 80))

    def __str__(self) -> str:
        """Without credentials or query, either of which may be a key."""
        return f"{self.url.scheme}://{self.address}{'' if self.protocol == 'grpc' else self.url.path}"

    def without_secrets(self, reply: str) -> str:
        secrets = [*self.headers.values(), self.url.password or "", *re.split("[&=]", self.url.query)]
        return without_secrets(reply, {word for secret in secrets for word in secret.split()}, mark="…")

    def tls_context(self) -> ssl.SSLContext:
        try:
            context = ssl.create_default_context(cafile=self.certificate)
            if self.client_certificate:
                context.load_cert_chain(self.client_certificate, self.client_key, password="")
        except OSError as error:
            raise ConfigError(f"Cannot load the {OTLP_PREFIX}*CERTIFICATE and KEY files as PEM: {error}") from None
        return context


def destination_of(signal: Signal) -> Destination | None:
    variable, endpoint = otlp_variable(signal, "ENDPOINT")
    if not endpoint:
        return None
    name, protocol = otlp_variable(signal, "PROTOCOL")
    if protocol and protocol.lower() not in PROTOCOLS:
        raise ConfigError(f"{name} is {protocol!r}. Use one of {', '.join(PROTOCOLS)}.")
    if "://" not in endpoint:
        endpoint = f"{'http' if otlp_variable(signal, 'INSECURE')[1].lower() == 'true' else 'https'}://{endpoint}"
    url = parse_url(variable, endpoint, "http://localhost:14317")
    protocol = otlp_protocol(protocol, str(url.port))
    if variable == f"{OTLP_PREFIX}ENDPOINT":
        url = url._replace(path=f"{url.path.rstrip('/')}/v1/{signal}")
    name, compression = otlp_variable(signal, "COMPRESSION")
    if compression.lower() not in ("", "none", "gzip"):
        raise ConfigError(f"{name} is {compression!r}. Use gzip or none.")
    files = [_file(signal, kind) for kind in ("CERTIFICATE", "CLIENT_CERTIFICATE", "CLIENT_KEY")]
    if bool(files[1]) != bool(files[2]):
        raise ConfigError(f"Mutual TLS needs both {OTLP_PREFIX}CLIENT_CERTIFICATE and {OTLP_PREFIX}CLIENT_KEY.")
    headers = parse_headers(*otlp_variable(signal, "HEADERS"))
    if url.username is not None and (protocol == "grpc" or "authorization" in headers):
        raise ConfigError(f"Remove the user and password from {variable}, and authorize with {OTLP_PREFIX}HEADERS.")
    return Destination(
        signal, variable, protocol, url, headers, _timeout(signal), compression.lower() == "gzip", *files
    )


def required_destination(signal: Signal) -> Destination:
    if (destination := destination_of(signal)) is None:
        raise ConfigError("There is no backend to send to. Set OTEL_EXPORTER_OTLP_ENDPOINT.")
    return destination


def parse_url(name: str, text: str, example: str) -> SplitResult:
    with contextlib.suppress(ValueError):
        url = urlsplit(text)
        if url.scheme in ("http", "https") and url.hostname and url.port != 0:
            return url
    raise ConfigError(f"{name} is not a URL. Write it like {example}.")


def parse_headers(name: str, text: str) -> dict[str, str]:
    headers = {}
    for position, pair in enumerate(filter(str.strip, text.split(",")), 1):
        key, equals, value = (unquote(part.strip()) for part in pair.partition("="))
        if not (equals and re.fullmatch(r"[\w.-]+", key, re.ASCII) and value.isascii() and value.isprintable()):
            raise ConfigError(f"Entry {position} of {name} is not a header. Write them as key1=value1,key2=value2.")
        headers[key.lower()] = value
    return headers


def _timeout(signal: Signal) -> float | None:
    name, text = otlp_variable(signal, "TIMEOUT")
    if not text:
        return DEFAULT_TIMEOUT
    if not re.fullmatch(r"\d+(\.\d*)?", text):
        log.warning("%s is %r, not a number of milliseconds. Using 10000.", name, text)
        return DEFAULT_TIMEOUT
    if 0 < float(text) < 100:
        # Every export would time out after it was delivered, and be sent again.
        log.warning(
            "%s is in milliseconds, and %s is too few. Reading it as seconds, as the Python SDK does.", name, text
        )
        return float(text)
    return float(text) / 1000 or None


def _file(signal: Signal, option: str) -> Path | None:
    name, path = otlp_variable(signal, option)
    if path and not os.access(path, os.R_OK):
        raise ConfigError(f"{name} names {path}, which cannot be read.")
    return Path(path) if path else None
