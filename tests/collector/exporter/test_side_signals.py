"""One signal's backend is down, and the others' are not."""

import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from opentelemetry.proto.logs.v1.logs_pb2 import LogRecord

from tests.support.backend import Answer
from tests.support.logs import ANSWER, chat_with_its_answer_in_a_log, logs
from tests.support.servers import wait_until
from tests.support.spans import attributes, request, span

FORMAT_1 = Path(__file__).parents[2] / "formats/1/journal.sql"


def down_for(signal):
    return lambda attempt: Answer(503) if attempt.signal == signal else None


def test_a_genai_log_joins_its_trace_while_a_backlog_of_logs_waits_on_disk(serve, backend):
    backend.answer = down_for("logs")
    collector = serve(backend, code=ANSWER, settle_seconds=1)
    for _ in range(40):
        assert collector.post(logs(LogRecord(body={"string_value": "x" * 10**6})), "/v1/logs").status == 200
    chat, details = chat_with_its_answer_in_a_log()
    collector.post(logs(details), "/v1/logs")
    collector.send([chat])
    assert attributes(backend.wait_for(chat))["eval.answer_length"] == len("In 30 days.")

    backend.answer = lambda attempt: None
    collector.wait_until_settled()
    assert len(backend.logs) == 41 and backend.logs.count(details) == 1


def test_logs_flow_while_spans_fill_the_journal(serve, backend):
    backend.answer = down_for("traces")
    collector = serve(backend, journal_mb=40)
    for size in 10**6, 10**4, 100:
        while collector.post(request([span("large", None, {"blob": "x" * size})])).status == 200:
            pass
    record = LogRecord(body={"string_value": "x" * 1000})
    assert collector.post(logs(record), "/v1/logs").status == 200
    wait_until(lambda: backend.logs == [record])


@pytest.mark.parametrize(("marks", "copies"), [(None, 1), (b"\x01", 0)], ids=["unsent", "sent"])
def test_a_genai_log_in_a_journal_of_format_1_joins_its_trace_and_is_sent_once(serve, backend, tmp_path, marks, copies):
    chat, details = chat_with_its_answer_in_a_log()
    (tmp_path / "data").mkdir()
    with closing(sqlite3.connect(tmp_path / "data/journal.db", isolation_level=None)) as db:
        db.executescript(f"PRAGMA journal_mode = WAL; {FORMAT_1.read_text()}; DELETE FROM records; DELETE FROM marks")
        for row in (1, "logs", logs(details).SerializeToString()), (2, "traces", request([chat]).SerializeToString()):
            db.execute("INSERT INTO records VALUES (?, ?, 1.0, 1, ?)", row)
        db.executemany("INSERT INTO marks VALUES (1, ?)", [[marks]] if marks else [])
    collector = serve(backend, code=ANSWER)
    collector.wait_until_settled()
    assert attributes(backend.wait_for(chat))["eval.answer_length"] == len("In 30 days.")
    assert backend.logs == [details] * copies and collector.metric("damaged_total") == 0
