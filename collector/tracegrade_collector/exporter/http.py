"""Export over OTLP/HTTP, as protobuf or JSON."""

import contextlib
import time
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.request import getproxies_environment

import aiohttp
import msgspec
from google.protobuf.message import DecodeError, Message
from google.rpc import status_pb2
from isal import igzip

from tracegrade.otlp import json_codec
from tracegrade_collector.exporter import transport
from tracegrade_collector.exporter.destination import Destination


class HttpTransport:
    def __init__(self, destination: Destination) -> None:
        self._destination = destination
        self._is_json = destination.protocol == "http/json"
        headers = {
            "user-agent": transport.USER_AGENT,
            **destination.headers,
            "content-type": "application/json" if self._is_json else "application/x-protobuf",
        }
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(ssl=destination.tls_context() if destination.secure else True),
            headers=headers | ({"content-encoding": "gzip"} if destination.gzip else {}),
            timeout=aiohttp.ClientTimeout(total=destination.timeout),
            # Only where a proxy is set, since it costs a thread hop for every request.
            trust_env=destination.url.scheme in getproxies_environment(),
        )

    async def send(self, payload: bytes) -> tuple[int, str]:
        destination = self._destination
        if self._is_json:
            payload = msgspec.json.encode(json_codec.to_document(destination.signal.request.FromString(payload)))
        if destination.gzip:
            payload = igzip.compress(payload, 1)
        try:
            async with self._session.post(destination.url.geturl(), data=payload, allow_redirects=False) as reply:
                body = b""
                while len(body) < transport.MAX_REPLY and (chunk := await reply.content.readany()):
                    body += chunk
        except (aiohttp.ClientError, OSError) as error:
            raise transport.TryAgain(destination.scrub(str(error) or "no reply in time")) from None
        if not 200 <= reply.status < 300:
            raise self._classified(reply, body)
        if reply.content_type == "text/html" and b"<html" in body[:1000].lower():
            # A UI's port answers 200 to anything, and would swallow every span.
            raise transport.Misconfigured("it answers with a web page, so it is not an OTLP endpoint")
        response = _decoded(destination.signal.response, reply, body) if body else None
        return transport.partial_success(response, destination) if response else (0, "")

    def _classified(self, reply: aiohttp.ClientResponse, body: bytes) -> transport.ExportError:
        status = _decoded(status_pb2.Status, reply, body)
        words = (status and status.message) or body[:1000].decode(errors="replace").strip() or reply.reason or ""
        cause = f"HTTP {reply.status}: {self._destination.scrub(words)}"
        if reply.status in (429, 502, 503, 504):
            return transport.TryAgain(cause, _seconds(reply.headers.get("Retry-After", "")))
        if reply.status in (400, 413, 422):
            return transport.Refused(cause)
        return (transport.NotServed if reply.status in (404, 405, 501) else transport.Misconfigured)(cause)

    async def close(self) -> None:
        await self._session.close()


def _decoded(kind: type[Message], reply: aiohttp.ClientResponse, body: bytes) -> Any:
    with contextlib.suppress(DecodeError, json_codec.BadJson):
        is_json = reply.content_type == "application/json"
        return kind.FromString(json_codec.to_protobuf(json_codec.loads(body), kind) if is_json else body)
    return None


def _seconds(retry_after: str) -> float | None:
    with contextlib.suppress(ValueError):
        return float(retry_after)
    with contextlib.suppress(ValueError):
        return parsedate_to_datetime(retry_after).timestamp() - time.time()
    return None
