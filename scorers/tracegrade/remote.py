"""What judges, the tracer and the collector's exporter all need when they talk to a server."""

import os
import re
import time
from collections.abc import Iterable
from email.utils import parsedate_to_datetime

OTLP_PREFIX = "OTEL_EXPORTER_OTLP_"


def otlp_variable(signal: str, option: str) -> tuple[str, str]:
    """The name and value of the variable that sets an option: the signal's own, or else the general one."""
    own = f"{OTLP_PREFIX}{signal.upper()}_{option}"
    name = own if os.environ.get(own, "").strip() else OTLP_PREFIX + option
    return name, os.environ.get(name, "").strip()


def otlp_protocol(named: str, address: str) -> str:
    """Where none is named, an address whose port ends like gRPC's usual one means gRPC."""
    return named.lower() or ("grpc" if address.endswith("4317") else "http/protobuf")


def retry_after_seconds(header: str) -> float | None:
    """The wait that a `Retry-After` asks for, as seconds or as a date. None if it is neither."""
    if re.fullmatch(r"\s*\d{1,9}(\.\d+)?\s*", header):
        return float(header)
    try:
        return max(parsedate_to_datetime(header).timestamp() - time.time(), 0)
    except (ValueError, OverflowError):
        return None


def without_secrets(reply: str, secrets: Iterable[str], *, mark: str = "[key]", shortest: int = 4) -> str:
    """Some servers quote the credentials that they were sent, and JSON may escape the slashes in them."""
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= shortest:
            reply = reply.replace(secret, mark).replace(secret.replace("/", "\\/"), mark)
    return reply
