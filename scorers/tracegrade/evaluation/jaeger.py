"""Reads traces from version 3 of Jaeger's query API, which answers in OTLP/JSON."""

import base64
import http.client
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple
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
_EPOCH = datetime.fromtimestamp(0, UTC)
_FAILED = "error"  # the tag by which Jaeger's UI finds a span whose status is an error
_Json = dict[str, Any]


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
        return next(iter(parse_traces(found)), None) if (found := self._get(f"traces/{trace_id}")) else None

    def search(self, service: str, start: float, end: float | None, tags: Mapping[str, Any]) -> Iterator[Trace]:
        """Every match between two times in epoch seconds, about newest first."""
        wanted = {key: _as_tag(value) for key, value in tags.items()}
        # Jaeger wants all tags on one span, and a late result has a span of its own. So it gets one tag at most, which
        # it ignores before 2.19, and we check them all.
        hints = sorted(wanted.keys() - {_FAILED}, key=lambda key: not key.startswith(keys.EVAL_PREFIX))[:1]
        attributes = msgspec.json.encode({key: wanted[key] for key in hints}).decode()
        windows = [(max(int(start * 1e6), 1), int((time.time() if end is None else end) * 1e6))]
        seen: set[str] = set()
        while windows:
            low, high = windows.pop()
            page = self._get(f"traces?{_query(service, attributes, low, high)}")
            found = _by_trace(page)
            if len(found) >= PAGE:
                windows += _halves(found, low, high)
                continue
            fresh = [spans for trace_id, spans in found.items() if trace_id not in seen and _has(spans, wanted)]
            seen.update(found)
            if fresh:
                traces = parse_traces({"resourceSpans": [_alone(*each) for spans in fresh for each in spans]})
                yield from sorted(traces, key=lambda trace: -trace.info.request_time)
        if not seen and service not in (services := self._get("services").get("services", ())):
            known = ", ".join(sorted(services)) or "none yet"
            raise ConfigError(f"Jaeger at {self.url} has no service named {service!r}. Its services: {known}.")

    def _get(self, path: str) -> _Json:
        request = Request(f"{self.url}/api/v3/{path}", headers={"Accept": "application/json"})
        if self._authorization:
            request.add_unredirected_header("Authorization", self._authorization)
        advice = f"Check that {URL_VARIABLE} is the address of its UI, usually port 16686."
        try:
            with urlopen(request, timeout=_TIMEOUT) as reply:
                return dict(loads(reply.read()))
        except HTTPError as error:
            with error:
                body = error.read(300).decode(errors="replace").strip()
            if error.code == 404 and body.startswith('{"error"'):  # Jaeger's way to say that it found nothing
                return {}
            raise TracegradeError(f"Jaeger at {self.url} answered {error.code}: {body}. {advice}") from None
        except (BadJson, TypeError, ValueError):
            raise TracegradeError(f"{self.url} does not answer like Jaeger. {advice}") from None
        except (OSError, http.client.HTTPException) as error:
            cause = getattr(error, "reason", error)
            raise TracegradeError(f"Cannot reach Jaeger at {self.url} ({cause}). {advice}") from None


def _query(service: str, attributes: str, low: int, high: int) -> str:
    """Times are in epoch microseconds. Jaeger renamed its parameters, and ignores the names that it does not know."""
    first, last = ((_EPOCH + timedelta(microseconds=moment)).isoformat() for moment in (low, high))
    named = {"serviceName": service, "startTimeMin": first, "startTimeMax": last, "searchDepth": PAGE}
    named |= {"service_name": service, "start_time_min": first, "start_time_max": last, "num_traces": PAGE}
    return urlencode({f"query.{name}": value for name, value in (named | {"attributes": attributes}).items()})


class _Placed(NamedTuple):
    """A span of a reply, and the objects that hold it."""

    resource: _Json
    scope: _Json
    span: _Json


def _by_trace(page: _Json) -> dict[str, list[_Placed]]:
    found = defaultdict(list)
    for resource in page.get("result", {}).get("resourceSpans", ()):
        for scope in resource.get("scopeSpans", ()):
            for span in scope.get("spans", ()):
                found[span["traceId"]].append(_Placed(resource, scope, span))
    return found


def _alone(resource: _Json, scope: _Json, span: _Json) -> _Json:
    return resource | {"scopeSpans": [scope | {"spans": [span]}]}


def _halves(found: Mapping[str, list[_Placed]], low: int, high: int) -> list[tuple[int, int]]:
    """The API has no paging, so a full page splits its window: where its traces are, since traffic is uneven."""
    if high - low < 2:
        raise TracegradeError(f"Over {PAGE} traces start in one microsecond, which Jaeger cannot page. Add a tag.")
    every = (int(each.span.get("startTimeUnixNano", 0)) // 1000 for spans in found.values() for each in spans)
    starts = sorted(start for start in every if low < start < high)
    middle = starts[len(starts) // 2] if starts else (low + high) // 2
    return [(low, middle), (middle, high)]


def _has(spans: list[_Placed], wanted: Mapping[str, str]) -> bool:
    """Whether each tag is somewhere in the trace: on a span, an event, a scope or a resource."""
    missing = set(wanted.items())
    for resource, scope, span in spans:
        if not missing:
            break
        missing.discard((_FAILED, _as_tag(span.get("status", {}).get("code") in (2, "STATUS_CODE_ERROR"))))
        for holder in span, *span.get("events", ()), scope.get("scope", {}), resource.get("resource", {}):
            for pair in holder.get("attributes", ()):
                if pair["key"] in wanted:
                    missing -= {(pair["key"], _as_tag(value)) for value in pair.get("value", {}).values()}
    return not missing


def _as_tag(value: Any) -> str:
    """The text by which Jaeger matches a value."""
    if isinstance(value, bool):
        return str(value).lower()
    return repr(value).removesuffix(".0") if isinstance(value, float) else str(value)
