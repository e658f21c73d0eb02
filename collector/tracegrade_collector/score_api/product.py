"""What the products have in common: the address of their API, and a request to it."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import msgspec

from tracegrade.errors import ConfigError
from tracegrade.settings import PREFIX
from tracegrade_collector.exporter.destination import Destination, parse_headers, parse_url
from tracegrade_collector.exporter.http import HttpClient
from tracegrade_collector.exporter.transport import ExportError
from tracegrade_collector.score_api.scores import Score
from tracegrade_collector.settings import Settings

URL, HEADERS = f"{PREFIX}SCORE_API_URL", f"{PREFIX}SCORE_API_HEADERS"


class Missing(ExportError):
    """The product does not have the traces of these scores, or not yet. The request's others must be sent again."""

    def __init__(self, ids: Collection[str]) -> None:
        super().__init__("it does not have the trace")
        self.ids = ids


class Reply(NamedTuple):
    """An answer, and the error that it is, if any."""

    status: int
    body: bytes
    error: ExportError | None

    def check(self) -> None:
        if self.error:
            raise self.error


class Product(ABC):
    """A backend's API for scores."""

    name: ClassVar[str]
    otlp_path: ClassVar[str] = "/v1/traces"  # under its address
    batch: ClassVar[int] = 100  # scores in one `write`

    def __init__(self, settings: Settings, otlp: Destination | None) -> None:
        """Raises `ConfigError`."""
        self.destination = self._destination(settings, otlp)
        self._client = HttpClient(self.destination)

    def takes(self, score: Score) -> bool:
        """An error is no score, unless the product has a place for errors."""
        return score.feedback.error is None

    @abstractmethod
    async def write(self, scores: Sequence[Score], *, alone: bool) -> int:
        """Create or replace them, and give the number that it refused for good. Raises `ExportError`.

        `alone` says that this one score was in a request that failed.
        """

    async def close(self) -> None:
        await self._client.close()

    async def _call(self, method: str, path: str, document: Any, query: str = "") -> Reply:
        base, data = self.destination.url, msgspec.json.encode(document)
        url = base._replace(path=base.path + path, query="&".join(filter(None, [base.query, query])))
        reply, body = await self._client.request(method, url.geturl(), data, data)
        return Reply(reply.status, body, self._client.error_in(reply, body, data))

    def _destination(self, settings: Settings, otlp: Destination | None) -> Destination:
        if otlp is None:
            raise ConfigError(
                f"{PREFIX}SCORE_API writes scores on traces that {self.name} must have too. Set "
                "OTEL_EXPORTER_OTLP_ENDPOINT."
            )
        if settings.score_api_url:
            url = parse_url(URL, settings.score_api_url.get_secret_value().strip(), "http://localhost:6006")
        elif otlp.protocol != "grpc" and otlp.url.path.rstrip("/").endswith(self.otlp_path):
            url = otlp.url
        else:
            raise ConfigError(
                f"Set {URL} to the address at which you open {self.name}. It follows only from an OTLP/HTTP endpoint "
                f"that ends in {self.otlp_path}, and spans go to {otlp} ({otlp.protocol})."
            )
        url = url._replace(path=url.path.rstrip("/").removesuffix(self.otlp_path), fragment="")
        own = replace(otlp, variable=URL, protocol="http/json", url=url, gzip=False)
        if (own.secure, own.address) != (otlp.secure, otlp.address):  # another port may be another owner's
            own = replace(own, headers={}, certificate=None, client_certificate=None, client_key=None)
        given = settings.score_api_headers.get_secret_value() if settings.score_api_headers else ""
        headers = own.headers | parse_headers(HEADERS, given)
        if url.username is not None and "authorization" in headers:
            raise ConfigError(f"Give {self.name} a user and password in its URL or an Authorization header, not both.")
        return replace(own, headers=headers)
