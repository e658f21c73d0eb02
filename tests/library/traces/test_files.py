import gzip
import json
import re
import urllib.request

import pytest
from click.testing import CliRunner
from google.protobuf.json_format import MessageToDict

from tests.library.traces.building import step
from tests.support.corpus import case, observed
from tests.support.servers import get, wait_until
from tracegrade.errors import ConfigError
from tracegrade.otlp import json_codec
from tracegrade.otlp.groups import join
from tracegrade.otlp.signals import Signal
from tracegrade.traces import parse_traces, read_traces
from tracegrade.traces.formats.encoding import encode_origin, encode_span
from tracegrade_collector.cli import main

CASE = case("otel-logs-agent")
BODIES = [request.body for request in CASE.requests]
DOCUMENTS = [json_codec.to_document(Signal(r.signal).request.FromString(r.body)) for r in CASE.requests]
LINES = "".join(json.dumps(document) + "\n" for document in DOCUMENTS).encode()
STOCK = [MessageToDict(Signal(r.signal).request.FromString(r.body)) for r in CASE.requests]
NO_IDS = {"trace_id": b"", "span_id": b"1", "name": "chat", "start": 1, "end": 2, "attributes": {}}
TEMPO = LINES.replace(b"resourceSpans", b"batches").replace(b"scopeSpans", b"instrumentationLibrarySpans")


@pytest.mark.parametrize(
    "content",
    [
        LINES,
        b"\xef\xbb\xbf\r\n" + LINES.replace(b"\n", b"\r\n\r\n") + b'{"resourceMetrics": []}',
        LINES.decode().encode("utf-16"),
        gzip.compress(LINES),
        json.dumps(DOCUMENTS, indent=2).encode(),
        b"".join(len(body).to_bytes(4) + body for body in BODIES),
        b"".join(BODIES),
        read_traces(CASE.folder)[0].to_json().encode(),
        TEMPO.replace(b'"scope"', b'"instrumentationLibrary"'),
        json.dumps([{"trace": document} for document in STOCK]).encode(),
        json.dumps({key: value for document in STOCK for key, value in document.items()}).encode(),
    ],
    ids=[
        *("lines", "windows", "powershell", "gzip", "list", "framed protobuf", "joined protobuf", "to_json"),
        *("tempo", "base64 ids", "both signals in one"),
    ],
)
def test_the_content_decides_the_format(tmp_path, content):
    (tmp_path / "export").write_bytes(content)
    assert [observed(trace) for trace in read_traces(tmp_path / "export")] == CASE.expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", LINES[:-20], "line 2, is not valid JSON"),
        ("a.json", b'{"resourceSpans": [', "is not valid JSON"),
        ("a.json", b'{"resourceSpans": [{"scopeSpans": [{"spans": [{"traceId": "xy"}]}]}]}', "traceId"),
        ("a.json", b'{"data": [{"traceID": "1", "spans": [{}]}]}', "is missing"),
        ("a.pb", BODIES[0][:-20], "cut short"),
        ("a.json", LINES.decode().encode("utf-16")[:-1], "damaged UTF-16"),
        ("a.json", LINES.replace(b"scopeSpans", b"librarySpans"), "'librarySpans' stands where 'scopeSpans' belongs"),
        ("a.json", LINES.replace(b'"spans"', b'"items"'), "'items' stands where 'spans' belongs"),
        ("a.json", LINES.replace(b'"spanId"', b'"id"'), "has no spanId"),
        ("a.pb", join([(encode_origin({}, ""), [encode_span(**NO_IDS)])]), "ids are missing"),
    ],
    ids=range(10),
)
def test_a_broken_file_is_named_with_its_fault_even_in_a_folder(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    (tmp_path / "good.pb").write_bytes(BODIES[0])
    with pytest.raises(ConfigError, match=f"{re.escape(name)}.*{message}"):
        read_traces(tmp_path)


def test_other_files_are_refused_alone_and_passed_over_in_a_folder(tmp_path):
    (tmp_path / "rows.json").write_text('[{"inputs": "Why?"}]')
    (tmp_path / "notes.md").write_text("# Notes")
    for path, message in (
        (tmp_path / "rows.json", "does not hold"),
        (tmp_path, "No file"),
        (tmp_path / "x", "No such"),
    ):
        with pytest.raises(ConfigError, match=message):
            read_traces(path)
    (tmp_path / "good.pb").write_bytes(BODIES[0])
    assert len(read_traces(tmp_path)) == 1


@pytest.mark.parametrize(
    "name", ["openinference-langchain-double-agent", "strands-agent", "vercel-v7-error", "vercel-v5-agent"]
)
def test_both_of_jaegers_formats_give_the_trace_that_was_sent(jaeger, name):
    [sent] = read_traces(case(name).folder)
    headers = {"Content-Type": "application/x-protobuf"}
    urllib.request.urlopen(urllib.request.Request(f"{jaeger.http_url}/v1/traces", join(sent.groups()), headers)).close()
    wait_until(lambda: len(jaeger.spans(sent.trace_id)) >= len(sent.data.spans), what="Jaeger has the trace")
    for path in ("api/v3/traces", "api/traces"):
        [trace] = parse_traces(json.loads(get(f"{jaeger.query_url}/{path}/{sent.trace_id}")))
        assert observed(trace) == observed(sent)
        assert (trace.info.token_usage, trace.available_tools) == (sent.info.token_usage, sent.available_tools)


def inspect(*arguments):
    result = CliRunner().invoke(main, ["inspect", *map(str, arguments)], catch_exceptions=False)
    return result.exit_code, result.output


def test_inspect_shows_the_tree_and_what_scorers_see():
    status, output = inspect(case("mlflow-http-rag").folder)
    [_, expected] = case("mlflow-http-rag").expected
    assert status == 0
    for text in (expected["question"], expected["answer"], expected["documents"][0], "├─ search_notices  RETRIEVER"):
        assert text in output
    assert "No GenAI span" in output
    assert "No GenAI span" not in inspect(case("mlflow-http-rag").folder, "--trace", expected["trace_id"][:6])[1]


def test_inspect_shows_prompts_and_skips_without_a_model(tmp_path):
    (tmp_path / "checks.py").write_text(
        "from tracegrade import scorer\n@scorer\ndef short(outputs: str):\n    raise SystemExit('was called')\n"
    )
    scorers = f"safety,retrieval_groundedness,pii_detection,{tmp_path}/checks.py"
    status, output = inspect(case("otel-langchain-rag").folder, "--scorer", scorers)
    assert status == 0
    assert re.search(r"safety, prompt 1 of 1: [\d,]+ characters", output)
    assert re.search("retrieval_groundedness would be skipped: .*ids only", output)
    assert "outputs = 'In Gimbmouth" in output
    _, output = inspect(case("otel-nocontent-chat").folder, "--scorer", scorers)
    for name in ("safety", "pii_detection", "short"):
        assert re.search(f"{name} would be skipped: .*CAPTURE_MESSAGE_CONTENT", output)


def test_inspect_keeps_users_text_as_text(tmp_path):
    text = "[bold]a[/nothing] \x1b[2J\x1b]0;title\x07\x9b"
    (tmp_path / "a.pb").write_bytes(join(step("CHAIN", text, text, name=text).groups()))
    status, output = inspect(tmp_path / "a.pb", "--scorer", "safety")
    assert (status, output.count("[bold]a[/nothing]") >= 4) == (0, True)
    assert not re.search("[\x1b\x07\x9b]", output)
