"""The captures in tests/corpus: real OTLP exports, with what a scorer should see of each trace."""

import json
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parent.parent / "corpus"


@dataclass(frozen=True)
class Request:
    """One OTLP/HTTP request: POST `body` to `/v1/{signal}` with `content_type`."""

    file: Path

    @property
    def signal(self):
        return self.file.name.split(".")[1]

    @property
    def content_type(self):
        return "application/json" if self.file.suffix == ".json" else "application/x-protobuf"

    @property
    def body(self):
        return self.file.read_bytes()


@dataclass(frozen=True)
class Case:
    folder: Path

    @property
    def name(self):
        return self.folder.name

    @property
    def requests(self):
        """In arrival order."""
        return [Request(file) for file in sorted(self.folder.glob("[0-9]*"))]

    @property
    def expected(self):
        """One dict for each trace, in start order, to compare with `observed(trace)`."""
        return json.loads((self.folder / "expected.json").read_text(encoding="utf-8"))["traces"]

    def __str__(self):
        return self.name


def cases():
    return [Case(file.parent) for file in sorted(ROOT.glob("*/expected.json"))]


def case(name):
    return Case(ROOT / name)


def observed(trace):
    """What a scorer sees of a trace, in the shape of an entry of `Case.expected`."""
    return {
        "trace_id": trace.trace_id,
        "question": trace.question and trace.question.strip(),
        "answer": trace.answer and trace.answer.strip(),
        "documents": [document.page_content.strip() for document in trace.documents],
        "tool_calls": [{"name": call.name, "arguments": call.arguments} for call in trace.tool_calls],
        "session_id": trace.session_id,
        "error": trace.info.state == "ERROR",
    }
