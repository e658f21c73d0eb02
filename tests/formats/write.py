"""Writes a sample of every store, as text: python -m tests.formats.write FOLDER [PART ...]

Run it once for each new format, into a new folder. A sample that has been released never changes.
"""

import linecache
import os
import sqlite3
import sys
import tempfile
from pathlib import Path
from types import ModuleType

from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest

import tracegrade
from tests.collector.scorer_files import GATED, STORY
from tests.formats import topics
from tests.support.backend import Answer, Backend
from tests.support.collector import Collector
from tests.support.provider import Provider, verdict
from tests.support.servers import wait_until
from tests.support.spans import rag, request, span
from tracegrade.otlp.groups import split

APP = Path(__file__).parent / "app"
CODE = GATED + STORY
FINISHED, UNSENT, PARKED = (bytes([number]) * 16 for number in (1, 2, 3))


def as_trace(spans):
    return tracegrade.Trace.from_groups(split(request(spans).SerializeToString()))


def interrupt(collector, backend, wait_until_settled):
    """Leave one trace finished, one span parked, and a scored trace and a log record that the backend has not taken."""
    (collector.folder / "go").touch()
    collector.start()
    backend.answer = lambda attempt: Answer(400) if attempt.spans[0].trace_id == PARKED else None
    for spans in rag("one", session="chat", trace_id=FINISHED, span_id=FINISHED[:8]), [span("odd", trace_id=PARKED)]:
        collector.send(spans)
        wait_until_settled()
    backend.answer = lambda attempt: Answer(503)
    collector.send(rag("two", session="chat", trace_id=UNSENT))
    logs = ExportLogsServiceRequest()
    logs.resource_logs.add().scope_logs.add().log_records.add(body={"string_value": "unsent"})
    collector.post(logs, "/v1/logs")
    wait_until(
        lambda: sum(bool(attempt.spans) and attempt.spans[0].trace_id == UNSENT for attempt in backend.attempts) > 2
    )
    collector.kill()
    backend.stop()


def data_directory(folder, target):
    backend = Backend()
    collector = Collector(folder, backend, code=CODE)
    interrupt(collector, backend, collector.wait_until_settled)
    length = tracegrade.ResponseLength(max_length=5).register()
    length.start(sampling_config=tracegrade.ScorerSamplingConfig(0.5, "name = 'other'"))
    tracegrade.evaluate([{"inputs": {"question": "Hi?"}, "outputs": answer} for answer in ("Hi.", "Hello.")], [length])
    for file in (folder / "data").glob("*.db"):
        dump(file, target)


def scorers(folder, target):
    def teachable(call):
        if "disagreement 1" in call.prompt:
            return verdict(["Apologise for a delay."])
        return verdict("no" if "Apologise" in call.prompt else "yes")

    with Provider(answer=teachable) as provider:
        os.environ.update(provider.env())
        sys.modules["shop_checks"] = run_in_app("shop_checks.py", "shop_checks")
        run_in_app("register.py", "__main__")
    dump(folder / "data" / "registry.db", target / "scorers")


def run_in_app(file, name):
    """Run one of the app's files as if it were in /app, since stored code names its file."""
    module, text = ModuleType(name), (APP / file).read_text()
    module.__file__ = path = f"/app/{file}"
    linecache.cache[path] = len(text), None, text.splitlines(keepends=True), path
    exec(compile(text, path, "exec"), vars(module))
    return module


def judge_cache(folder, target):
    with Provider(answer=lambda call: verdict("no", "Stored by an earlier release.")) as provider:
        os.environ.update(provider.env())
        tracegrade.Fluency()(outputs="Thirty days.")
    dump(folder / "data" / "judge-cache.db", target / "judges")


def run_file(folder, target):
    @tracegrade.scorer
    def words(outputs: str):
        return tracegrade.Feedback(value=len(outputs.split()), rationale="Counted.", metadata={"unit": "words"})

    @tracegrade.scorer
    def fussy(outputs: str):
        if outputs == "Hi.":
            raise tracegrade.Skip("too short")
        return tracegrade.Feedback(error=tracegrade.AssessmentError("BROKEN", "It broke."))

    rows = [
        {"inputs": {"question": "Hi?"}, "outputs": "Hi.", "expectations": {"expected_response": "Hello."}},
        {"trace": as_trace(rag(trace_id=FINISHED))},
    ]
    run = tracegrade.evaluate(rows, [tracegrade.ResponseLength(max_length=5), words, fussy])
    human = tracegrade.AssessmentSource("HUMAN")
    tracegrade.log_feedback(trace_id=FINISHED.hex(), name="helpful", value=True, source=human)
    run.save(target / "run.jsonl")


def kafka(folder, target):
    from tests.support.kafka import Broker

    (folder / "kafka").mkdir()
    broker, backend = Broker(folder / "kafka"), Backend()
    try:
        settings = {"kafka_brokers": broker.address, "kafka_topic": "spans", "kafka_partitions": topics.PARTITIONS}
        collector = Collector(folder, backend, code=CODE, **settings)
        interrupt(collector, backend, lambda: wait_until(lambda: not broker.uncommitted("spans", "tracegrade.spans")))
        topics.dump(broker, "spans", "tracegrade.spans", target / "kafka.json")
    finally:
        broker.kill()


def dump(file, target):
    db = sqlite3.connect(file)
    [(version,)] = db.execute("PRAGMA user_version")
    target.mkdir(exist_ok=True)
    text = "\n".join([*db.iterdump(), f"PRAGMA user_version = {version};\n"])
    # Stored bytecode names its files. A stand-in of the same length leaves the pickles valid.
    for folder in os.fsencode(sys.prefix), os.fsencode(Path(tracegrade.__file__).parents[2]):
        text = text.replace(folder.hex().upper(), b"/app/".ljust(len(folder), b"_").hex().upper())
    (target / f"{file.stem}.sql").write_text(text)


if __name__ == "__main__":
    sys.path.insert(0, "/app")  # the registry records the folder of the script
    for part in data_directory, scorers, judge_cache, run_file, kafka:
        if part.__name__ in sys.argv[2:] or not sys.argv[2:]:
            with tempfile.TemporaryDirectory() as scratch:
                os.environ["TRACEGRADE_DATA_DIR"] = f"{scratch}/data"
                part(Path(scratch), Path(sys.argv[1]))
