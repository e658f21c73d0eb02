"""Reads traces from Jaeger's query API, the one that its UI uses: no other can search by tag."""

import base64
import http.client
import time
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.error import HTTPError
from urllib.parse import unquote, urlencode, urlsplit
from urllib.request import Request, urlopen

import msgspec

from tracegrade import keys
from tracegrade.environment import current_settings
from tracegrade.errors import ConfigError, TracegradeError
from tracegrade.otlp.json_codec import BadJson, loads
from tracegrade.traces import Trace, parse_traces

URL_VARIABLE = "TRACEGRADE_JAEGER_URL"
PAGE = 500
_TIMEOUT = 60


def configured(url: str | None) -> "Jaeger | None":
    url = url or current_settings().jaeger_url
    return Jaeger(url) if url else None


class Jaeger:
    """One Jaeger server, by the address of its UI."""

    def __init__(self, url: str) -> None:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ConfigError("Jaeger's URL is that of its UI, such as http://localhost:16686.")
        # Without the password, since messages show it.
        path = parts.path.rstrip("/").removesuffix("/search")
        self.url = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{path}"
        secret = unquote(parts.password or "")
        basic = base64.b64encode(f"{unquote(parts.username or '')}:{secret}".encode()).decode()
        self._authorization = f"Basic {basic}" if parts.username else secret and f"Bearer {secret}"

    def trace(self, trace_id: str) -> Trace | None:
        found = self._get(f"traces/{trace_id}", absent_is_empty=True)
        return parse_traces({"data": found})[0] if found else None

    def search(self, service: str, start: float, end: float | None, tags: Mapping[str, Any]) -> Iterator[Trace]:
        """Every match between two times in epoch seconds, about newest first."""
        wanted = {key: _as_tag(value) for key, value in tags.items()}
        # Jaeger wants all tags on one span, and a late result has a span of its own. So it gets one, and we the rest.
        first = min(wanted, key=lambda key: not key.startswith(keys.EVAL_PREFIX), default=None)
        query = {"service": service, "limit": PAGE}
        if first is not None:
            query["tags"] = msgspec.json.encode({first: wanted.pop(first)}).decode()
        windows = [(max(int(start * 1e6), 1), int((time.time() if end is None else end) * 1e6))]
        seen: set[str] = set()
        while windows:
            low, high = windows.pop()
            page = self._get(f"traces?{urlencode(query | {'start': low, 'end': high})}")
            if len(page) >= PAGE:
                windows += _halves(page, low, high)
                continue
            fresh = [each for each in page if each["traceID"] not in seen and wanted.items() <= _tags(each, wanted)]
            seen.update(each["traceID"] for each in page)
            if fresh:
                yield from sorted(parse_traces({"data": fresh}), key=lambda trace: -trace.info.request_time)
        if not seen and service not in (services := self._get("services")):
            known = ", ".join(sorted(services)) or "none yet"
            raise ConfigError(f"Jaeger at {self.url} has no service named {service!r}. Its services: {known}.")

    def _get(self, path: str, *, absent_is_empty: bool = False) -> list[Any]:
        request = Request(f"{self.url}/api/{path}", headers={"Accept": "application/json"})
        if self._authorization:
            request.add_unredirected_header("Authorization", self._authorization)
        advice = f"Check that {URL_VARIABLE} is the address of its UI, usually port 16686."
        try:
            with urlopen(request, timeout=_TIMEOUT) as reply:
                return list(loads(reply.read())["data"] or ())
        except HTTPError as error:
            with error:
                body = error.read(300).decode(errors="replace").strip()
            if error.code == 404 and absent_is_empty:
                return []
            raise TracegradeError(f"Jaeger at {self.url} answered {error.code}: {body}. {advice}") from None
        except (BadJson, KeyError, TypeError):
            raise TracegradeError(f"{self.url} does not answer like Jaeger. {advice}") from None
        except (OSError, http.client.HTTPException) as error:
            cause = getattr(error, "reason", error)
            raise TracegradeError(f"Cannot reach Jaeger at {self.url} ({cause}). {advice}") from None


def _halves(page: list[Any], low: int, high: int) -> list[tuple[int, int]]:
    """The API has no paging, so a full page splits its window: where its traces are, since traffic is uneven."""
    if high - low < 2:
        raise TracegradeError(f"Over {PAGE} traces start in one microsecond, which Jaeger cannot page. Add a tag.")
    starts = sorted(span["startTime"] for each in page for span in each["spans"] if low < span["startTime"] < high)
    middle = starts[len(starts) // 2] if starts else (low + high) // 2
    return [(low, middle), (middle, high)]


def _tags(trace: dict[str, Any], wanted: Mapping[str, str]) -> set[tuple[str, str]]:
    if not wanted:
        return set()
    lists = [holder.get("tags") for holder in (*trace["spans"], *trace["processes"].values())]
    lists += [log["fields"] for span in trace["spans"] for log in span.get("logs") or ()]
    return {(tag["key"], _as_tag(tag["value"])) for tags in lists for tag in tags or () if tag["key"] in wanted}


def _as_tag(value: Any) -> str:
    """The text by which Jaeger matches a value."""
    if isinstance(value, bool):
        return str(value).lower()
    return repr(value).removesuffix(".0") if isinstance(value, float) else str(value)
