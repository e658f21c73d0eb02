"""The three OTLP signals, and the names that go with each."""

from enum import StrEnum
from importlib import import_module
from typing import Any


class Signal(StrEnum):
    """A kind of telemetry. Its value is its name in URLs and variables."""

    TRACES = "traces"
    LOGS = "logs"
    METRICS = "metrics"

    @property
    def _stem(self) -> str:
        return "trace" if self is Signal.TRACES else self.value

    @property
    def grpc_service(self) -> str:
        return f"opentelemetry.proto.collector.{self._stem}.v1.{self._stem.title()}Service"

    @property
    def request(self) -> Any:
        return self._message("Request")

    @property
    def response(self) -> Any:
        return self._message("Response")

    def _message(self, kind: str) -> Any:
        module = import_module(f"opentelemetry.proto.collector.{self._stem}.v1.{self._stem}_service_pb2")
        return getattr(module, f"Export{self._stem.title()}Service{kind}")
