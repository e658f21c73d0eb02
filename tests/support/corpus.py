"""The captures in tests/corpus: real OTLP exports, with what a scorer should see of each trace."""

import json
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parent.parent / "corpus"
_TOKEN_COUNTS = ("input_tokens", "output_tokens")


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
        return [_without_details(trace) for trace in self.stated]

    @property
    def stated(self):
        """`expected`, with the token counts and tools' results that the case also gives. Compare with `detailed`."""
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


def detailed(trace, stated):
    """`observed(trace)`, with those details that an entry of `Case.stated` has."""
    seen = observed(trace)
    usage = trace.info.token_usage or {}
    seen |= {key: usage.get(key) for key in _TOKEN_COUNTS if key in stated}
    for shown, call, wanted in zip(seen["tool_calls"], trace.tool_calls, stated["tool_calls"], strict=False):
        if "result" in wanted:
            shown["result"] = call.result
    return seen


def _without_details(stated):
    calls = [{"name": call["name"], "arguments": call["arguments"]} for call in stated["tool_calls"]]
    return {key: value for key, value in stated.items() if key not in _TOKEN_COUNTS} | {"tool_calls": calls}
