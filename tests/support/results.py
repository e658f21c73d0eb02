"""Traffic for the store of results and for alerts, and ways to look at what they made of it."""

import json
import sqlite3
import threading
import zlib
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.servers import wait_until
from tests.support.spans import pairs, rag
from tracegrade_collector.results.access import read_results
from tracegrade_collector.results.batch import batches_of
from tracegrade_collector.results.table import Results
from tracegrade_collector.results.vocabulary import Vocabulary
from tracegrade_collector.settings import Settings

CHECKS = """
@scorer
def helpful(outputs: str):
    return Feedback(value="no", rationale="It is bad.") if "bad" in outputs else "yes"
"""


def turn(answer="fine", attributes=None, **options):
    root, *children = rag(answer, **options)
    root.attributes.extend(pairs(attributes or {}))
    return [root, *children]


def traffic(collector, count, version="1", bad_tier=None, every=25):
    """One trace in `every` fails, and all of `bad_tier`, which has a third. Gives the ids of the failures."""
    traces, failures = [], set()
    for number in range(count):
        tier = ("gold", "silver", "free")[number % 3]
        is_bad = tier == bad_tier or number % every == every - 1
        traces.append(turn("bad" if is_bad else "fine", {"customer.tier": tier}))
        failures |= {traces[-1][0].trace_id.hex()} if is_bad else set()
    collector.send([span for trace in traces for span in trace], **{"service.version": version})
    return failures


def stored(collector, **options):
    """As a command with this collector's data directory and Kafka settings reads it."""
    given = {name: value for name, value in collector.settings.items() if name.startswith(("data_dir", "kafka_"))}
    return read_results(Settings(**given), **options)


def results_of(rows):
    """As they would be read after they were stored."""
    return Results.of(batches_of(rows, Vocabulary()))


def wait_for_rows(collector, count):
    wait_until(lambda: len(stored(collector)) >= count, 60, lambda: f"{count} rows:\n{collector.log}")


def everything_stored(collector):
    """The bytes of the files of results, and of whatever is compressed in them."""
    found = []
    for path in collector.settings["data_dir"].glob("results*"):
        with suppress(FileNotFoundError):
            found.append(path.read_bytes())
        if path.suffix == ".db":
            with closing(sqlite3.connect(path, timeout=30)) as db:
                for (data,) in db.execute("SELECT data FROM batches"):
                    with suppress(zlib.error):
                        found.append(zlib.decompress(data))
    return b"".join(found)


class Webhook(ThreadingHTTPServer):
    """Records the JSON that it takes. It refuses while `status` is not 200, and hangs while `is_open` is clear."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/services/T0/SECRETPATH"
        self.messages, self.attempts, self.status = [], 0, 200
        self.is_open = threading.Event()
        self.is_open.set()
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def wait_for(self, count):
        wait_until(lambda: len(self.messages) >= count, 60, lambda: f"{count} messages, not {self.messages}")
        return self.messages[count - 1]

    def __exit__(self, *_):
        self.is_open.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        message, status = json.loads(self.rfile.read(int(self.headers["Content-Length"]))), self.server.status
        self.server.attempts += 1
        self.server.is_open.wait()
        if status == 200:
            self.server.messages.append(message)
        self.send_response(status)
        self.end_headers()

    def log_message(self, *_):
        pass
