"""Export over OTLP/HTTP, as protobuf or JSON."""

import contextlib
from typing import Any
from urllib.request import getproxies_environment

import aiohttp
import msgspec
from google.protobuf.message import DecodeError, Message
from google.rpc import status_pb2
from isal import igzip

from tracegrade.otlp import json_codec
from tracegrade.remote import retry_after_seconds
from tracegrade_collector.exporter import transport
from tracegrade_collector.exporter.destination import Destination
from tracegrade_collector.exporter.replies import fit_for_log

_KINDS: dict[int, type[transport.ExportError]] = {
    400: transport.Refused,
    401: transport.Denied,
    403: transport.Denied,
    404: transport.NotServed,
    405: transport.NotServed,
    408: transport.TimedOut,
    409: transport.Fault,
    413: transport.TooLarge,
    422: transport.Refused,
    429: transport.Throttled,
    501: transport.NotServed,
    503: transport.Unavailable,
    504: transport.TimedOut,
}


class HttpClient:
    """A pool of connections to a destination, and what its replies mean."""

    _what = "an API"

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
            timeout=aiohttp.ClientTimeout(total=None),
            # Only where a proxy is set, since it costs a thread hop for every request.
            trust_env=destination.url.scheme in getproxies_environment(),
        )

    async def request(self, method: str, url: str, data: bytes, payload: bytes) -> tuple[aiohttp.ClientResponse, bytes]:
        """The reply and its body. `payload` is what `data` encodes, and is kept out of errors."""
        destination = self._destination
        try:
            # A redirect could take the headers to any host.
            async with self._session.request(method, url, data=data, allow_redirects=False) as reply:
                body = b""
                while len(body) < transport.MAX_REPLY and (chunk := await reply.content.readany()):
                    body += chunk
        except aiohttp.ClientConnectorError as error:  # these words are not the backend's
            raise transport.Down(destination.without_secrets(str(error))) from None
        except (aiohttp.ClientError, OSError) as error:
            raise transport.Fault("connection lost", words=fit_for_log(str(error), destination, payload)) from None
        return reply, body

    def error_in(self, reply: aiohttp.ClientResponse, body: bytes, payload: bytes) -> transport.ExportError | None:
        if 200 <= reply.status < 300:
            # A UI's port answers 200 to anything, and would swallow all that it is sent.
            is_page = reply.content_type == "text/html" and b"<html" in body[:1000].lower()
            return (
                transport.Misconfigured(f"it answers with a web page, so it is not {self._what}") if is_page else None
            )
        status = _decoded(status_pb2.Status, reply, body)
        words = (status and status.message) or body[:1000].decode(errors="replace").strip() or reply.reason or ""
        kind = _KINDS.get(reply.status, transport.Fault if reply.status >= 500 else transport.Misconfigured)
        delay = retry_after_seconds(reply.headers.get("Retry-After", ""))
        if delay and issubclass(kind, transport.Fault):
            kind = transport.Down
        return kind(f"HTTP {reply.status}", delay, words=fit_for_log(words, self._destination, payload))

    async def close(self) -> None:
        await self._session.close()


class HttpTransport(HttpClient):
    """A `Transport` over HTTP."""

    _what = "an OTLP endpoint"

    async def send(self, payload: bytes) -> tuple[int, str]:
        destination, data = self._destination, payload
        if self._is_json:
            data = msgspec.json.encode(json_codec.to_document(destination.signal.request.FromString(data)))
        if destination.gzip:
            data = igzip.compress(data, 1)
        reply, body = await self.request("POST", destination.url.geturl(), data, payload)
        if error := self.error_in(reply, body, payload):
            try:
                raise error
            finally:
                del error  # or it and this frame would keep each other, and the payload, until a garbage collection
        response = _decoded(destination.signal.response, reply, body) if body else None
        return transport.partial_success(response, destination, payload) if response else (0, "")


def _decoded(kind: type[Message], reply: aiohttp.ClientResponse, body: bytes) -> Any:
    with contextlib.suppress(DecodeError, json_codec.BadJson):
        is_json = reply.content_type == "application/json"
        return kind.FromString(json_codec.to_protobuf(json_codec.loads(body), kind) if is_json else body)
    return None
