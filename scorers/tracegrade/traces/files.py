"""Reads traces from files: OTLP as protobuf, JSON or JSON Lines, Jaeger's and Tempo's exports, and `Trace.to_json()`.

The content decides the format, not the name. Spans and log records are pooled over all files, so a trace may
be spread across them.
"""

import gzip
import os
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
from google.protobuf.message import DecodeError

from tracegrade.errors import ConfigError
from tracegrade.otlp import json_codec
from tracegrade.otlp.groups import Group, split
from tracegrade.otlp.signals import Signal
from tracegrade.otlp.views_pb2 import LogHead, SpanHead
from tracegrade.traces.formats.exports import LOGS, SPANS, jaeger_groups, standard
from tracegrade.traces.formats.stored import MALFORMED
from tracegrade.traces.trace import Trace, traces_from_groups
from tracegrade.traces.values import readable

_FORMATS = "OTLP protobuf, OTLP JSON, JSON Lines of those, or the JSON that Jaeger or Tempo exports"
JSON_SUFFIXES = {".json", ".jsonl", ".ndjson"}
_PROTOBUF_SUFFIXES = {".pb", ".binpb", ".protobuf", ".otlp"}


class _OtherContent(ConfigError):
    """The file was never meant to hold traces. In a folder it is passed over."""


def read_traces(path: str | os.PathLike[str]) -> list[Trace]:
    """The traces in a file, or in all files below a folder, oldest first."""
    path = Path(path).expanduser()
    pool = _Pool()
    if not path.is_dir():
        pool.add_file(path)
        return pool.traces()
    found = False
    for file in sorted(path.rglob("*")):
        if file.is_file() and not any(part.startswith(".") for part in file.relative_to(path).parts):
            with suppress(_OtherContent):
                pool.add_file(file)
                found = True
    if not found:
        raise ConfigError(f"No file in {path} holds traces. Traces are read from {_FORMATS}.")
    return pool.traces()


def parse_traces(document: Any) -> list[Trace]:
    """The traces in parsed JSON: OTLP, a reply of Jaeger's query APIs, `Trace.to_dict()`, or a list of those."""
    pool = _Pool()
    pool.add_document(document, "The document")
    return pool.traces()


class _Pool:
    def __init__(self) -> None:
        self.spans: list[Group] = []
        self.logs: list[Group] = []
        self.whole: list[Trace] = []

    def traces(self) -> list[Trace]:
        traces = self.whole + traces_from_groups(self.spans, self.logs)
        return sorted(traces, key=lambda trace: trace.info.request_time) if self.whole else traces

    def add_file(self, path: Path) -> None:
        try:
            content = path.read_bytes()
            content = gzip.decompress(content) if content.startswith(b"\x1f\x8b") else content
        except (OSError, EOFError, zlib.error) as error:
            raise ConfigError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None
        if content.startswith((b"\xff\xfe", b"\xfe\xff")):
            try:
                content = content.decode("utf-16").encode()  # as Windows PowerShell's > writes it
            except UnicodeError:
                raise ConfigError(f"{path} is damaged UTF-16 text. It may be cut short.") from None
        content = content.removeprefix(b"\xef\xbb\xbf")
        suffixes = {suffix.lower() for suffix in path.suffixes}
        # A protobuf request starts with a line feed, and its length can look like a brace, so it is tried first.
        if content[:1] in b"\n\0" and self._add_protobuf(content, path):
            return
        if suffixes & JSON_SUFFIXES or content.lstrip()[:1] in b"{[":
            self._add_json(content, path, ConfigError if suffixes & JSON_SUFFIXES else _OtherContent)
        elif suffixes & _PROTOBUF_SUFFIXES:
            raise ConfigError(
                f"{path} is not a whole OTLP request. It may be cut short, or compressed other than by gzip."
            )
        else:
            raise _OtherContent(f"{path} does not hold traces. Traces are read from {_FORMATS}.")

    def _add_protobuf(self, content: bytes, path: Path) -> bool:
        try:
            requests = [split(request) for request in (_frames(content) if content[:1] == b"\0" else [content])]
        except DecodeError:
            return False
        for group in (group for request in requests for group in request):
            if any(_has_ids(SpanHead, item) for item in group[1]):
                self.spans.append(group)
            elif any(_has_ids(LogHead, item) for item in group[1]):
                self.logs.append(group)
            elif any(span.start_time_unix_nano for span in readable(SpanHead, group[1])):
                raise ConfigError(f"{path} has spans whose ids are missing, or are not 16 and 8 bytes long.")
        return any(requests) or not content

    def _add_json(self, content: bytes, path: Path, failure: type[ConfigError]) -> None:
        try:
            documents = [(str(path), json_codec.loads(content))] if content.strip() else []
        except json_codec.BadJson as whole_error:
            documents = []
            for number, line in enumerate(content.splitlines(), 1):
                try:
                    documents += [(f"{path}, line {number},", json_codec.loads(line))] if line.strip() else []
                except json_codec.BadJson as error:
                    if documents:
                        raise ConfigError(f"{path}, line {number}, is not valid JSON: {error}.") from None
                    raise failure(f"{path} is not valid JSON: {whole_error}.") from None
        for where, document in documents:
            self.add_document(document, where)

    def add_document(self, document: Any, where: str) -> None:
        try:
            for item in document if isinstance(document, list) else [document]:
                if not isinstance(item, dict) or not self._add_object(item):
                    raise _OtherContent(f"{where} does not hold traces. Traces are read from {_FORMATS}.")
        except _OtherContent:
            raise
        except (*MALFORMED, OverflowError, msgspec.MsgspecError) as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else error
            raise ConfigError(f"{where} has a malformed trace: {cause}.") from None

    def _add_object(self, document: dict[str, Any]) -> bool:
        for wrapper in ("result", "trace"):  # the replies of Jaeger's v3 API and of Tempo's v2
            if isinstance(document.get(wrapper), dict):
                document = document[wrapper]
        has_spans, has_logs = (any(name in document for name in levels[0]) for levels in (SPANS, LOGS))
        if has_spans or has_logs:
            self.spans += split(json_codec.to_protobuf(standard(document, SPANS), Signal.TRACES.request))
            self.logs += split(json_codec.to_protobuf(standard(document, LOGS), Signal.LOGS.request))
        elif "info" in document and "data" in document:
            self.whole.append(Trace.from_dict(document))
        elif "traceID" in document and "spans" in document:
            self.spans += jaeger_groups(document)
        elif isinstance(data := document.get("data"), list):
            return all(isinstance(trace, dict) and "spans" in trace and self._add_object(trace) for trace in data)
        else:
            return not document or "resourceMetrics" in document or "resource_metrics" in document
        return True


def _frames(content: bytes) -> Iterator[bytes]:
    """The Collector's file exporter writes each protobuf request after its length."""
    position = 0
    while position < len(content):
        end = position + 4 + int.from_bytes(content[position : position + 4])
        if end > len(content):
            raise DecodeError
        yield content[position + 4 : end]
        position = end


def _has_ids(head: type[SpanHead | LogHead], item: bytes) -> bool:
    return any(len(ids.trace_id) == 16 and len(ids.span_id) == 8 for ids in readable(head, [item]))
