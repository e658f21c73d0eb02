"""Writes a sample of every store, as SQL: python -m tests.formats.write FOLDER

Run it once for each new format, into a new folder. A folder that has been released never changes.
"""

import os
import sqlite3
import sys
import tempfile
from pathlib import Path

import tracegrade
from tests.collector.scorer_files import GATED, STORY
from tests.support.backend import Answer, Backend
from tests.support.collector import Collector
from tests.support.servers import wait_until
from tests.support.spans import rag, span

CODE = GATED + STORY
FINISHED, UNSENT, PARKED = (bytes([number]) * 16 for number in (1, 2, 3))


def write(target):
    folder, backend = Path(tempfile.mkdtemp()), Backend()
    (folder / "go").touch()
    collector = Collector(folder, backend, code=CODE).start()
    backend.answer = lambda attempt: Answer(400) if attempt.spans[0].trace_id == PARKED else None
    for spans in rag("one", session="chat", trace_id=FINISHED, span_id=FINISHED[:8]), [span("odd", trace_id=PARKED)]:
        collector.send(spans)
        collector.wait_until_settled()
    backend.answer = lambda attempt: Answer(503)
    collector.send(rag("two", session="chat", trace_id=UNSENT))
    wait_until(lambda: collector.metric("export_failures_total") > 2)
    collector.kill()
    backend.stop()

    os.environ["TRACEGRADE_DATA_DIR"] = str(folder / "data")
    sys.path.insert(0, "/app")  # the registry records the folder of the script
    length = tracegrade.ResponseLength(max_length=5).register()
    length.start(sampling_config=tracegrade.ScorerSamplingConfig(0.5, "name = 'other'"))
    tracegrade.evaluate([{"inputs": {"question": "Hi?"}, "outputs": answer} for answer in ("Hi.", "Hello.")], [length])
    for file in (folder / "data").glob("*.db"):
        db = sqlite3.connect(file)
        [(version,)] = db.execute("PRAGMA user_version")
        (target / f"{file.stem}.sql").write_text("\n".join([*db.iterdump(), f"PRAGMA user_version = {version};\n"]))


if __name__ == "__main__":
    write(Path(sys.argv[1]))
