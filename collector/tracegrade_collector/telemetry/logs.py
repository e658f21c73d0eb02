"""The collector's own log. It names causes, and never holds trace content or keys."""

import json
import logging
import math
import time
from collections.abc import Hashable
from datetime import UTC, datetime

from tracegrade.text import escaped

log = logging.getLogger("tracegrade")
_last_said: dict[Hashable, float] = {}
_MAX_TOPICS = 10_000


def configure(style: str, level: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Json() if style == "json" else _Text())
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    log.setLevel(level.upper())
    # It quotes the bytes of malformed requests.
    logging.getLogger("aiohttp.server").setLevel(logging.CRITICAL)


def warn_rarely(topic: Hashable, message: str, *arguments: object, every: float = 30) -> None:
    """Log a lasting problem now and then, however often it shows. `every=math.inf` logs it once."""
    now = time.monotonic()
    if topic not in _last_said and len(_last_said) >= _MAX_TOPICS:
        return
    if now - _last_said.get(topic, -math.inf) >= every:
        _last_said[topic] = now
        log.warning(message, *arguments)


def _time(record: logging.LogRecord) -> str:
    return datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")


class _Text(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        # Senders choose service names, and backends their replies: neither may forge a line or move the cursor.
        message = escaped(record.getMessage())
        stack = f"\n{self.formatException(record.exc_info)}" if record.exc_info else ""
        return f"{_time(record)} {record.levelname:<7} {message}{stack}"


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {"time": _time(record), "level": record.levelname.lower(), "message": record.getMessage()}
        return json.dumps(entry | ({"stack": self.formatException(record.exc_info)} if record.exc_info else {}))
