"""One run of one subject in one cell. It counts only if everything arrived, with the results that it was owed."""

import asyncio
import dataclasses
import math
import re
import sqlite3
import statistics
import tempfile
import time
from collections.abc import Sequence
from contextlib import AsyncExitStack, closing
from pathlib import Path

from benchmarks.cells import LATENCY, SESSIONS, Cell
from benchmarks.load import Failed, Sent, Sink, connect, send
from benchmarks.processes import Processes
from benchmarks.shapes import MAIL_DOMAIN, MARK, ORDINARY_ROOT
from benchmarks.subjects import Mlflow, Site, Subject, Tracegrade, clean_environment
from tests.support.servers import get
from tracegrade.otlp.signals import Signal
from tracegrade.scoring.sampling import sample_point

_SCORE_KEYS = "gen_ai.evaluation.score.value", "gen_ai.evaluation.score.label"


async def measure(cell: Cell, subject: Subject, size: float, wrap: Sequence[str], rate: float = math.inf) -> dict:
    """`rate` paces the senders, in spans a second. Raises `Failed`."""
    scored = isinstance(subject, Tracegrade) and subject.results > 0
    traffic = cell.traffic if subject.forwards else dataclasses.replace(cell.traffic, protocol="http")
    seconds = cell.seconds if cell is SESSIONS else cell.seconds * size
    spans = int(rate * seconds if cell is LATENCY else cell.spans * size)
    # SQLite takes one writer at a time, and more senders make MLflow fail on its lock.
    senders = 1 if isinstance(subject, Mlflow) else 32 if traffic.batch == 1 else 8
    warm_up, requests = traffic.requests(1 if cell is SESSIONS else spans // 8 + 1), traffic.requests(spans)

    async with AsyncExitStack() as stack:
        sink = await stack.enter_async_context(Sink(keep_bodies=scored))
        site = Site(Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="benchmark-"))), traffic, sink.port)
        command = subject.command(site)
        if not Path(command[0]).exists():
            raise Failed("not installed: run benchmarks/install")
        server = Processes(command, clean_environment() | subject.variables(site), site.folder, wrap)
        stack.push_async_callback(asyncio.to_thread, server.stop)
        ready = await server.until(lambda: subject.ready(site))
        await server.until_quiet(subject.quiet_seconds)
        idle = server.memory()
        port = site.grpc_port if traffic.protocol == "grpc" else site.http_port
        post = await stack.enter_async_context(connect(traffic, port, subject.headers))

        async def drain(sent: Sent) -> None:
            if subject.forwards:
                await sink.wait_for(sent.spans)
            if cell is SESSIONS:
                await _until_journal_is_empty(site)
            await server.until_quiet(subject.quiet_seconds)

        # The first requests pay for connections, lazy imports and a first heap, which belong to start-up.
        warm = Sent() if cell is LATENCY else await send(post, warm_up, senders, seconds=seconds / 5)
        await drain(warm)
        sink.clear()
        await asyncio.to_thread(_touch_free_memory)
        cpu, memory, own_cpu, start = server.cpu(), server.memory(), time.process_time(), time.monotonic()
        sent = await send(post, requests, senders, seconds=math.inf if cell is LATENCY else seconds, rate=rate)
        all_sent = time.monotonic()
        await drain(sent)
        cpu, wall = server.cpu() - cpu, max(sink.last_arrival, all_sent) - start
        figures = {
            "spans": sent.spans,
            "spans_per_cpu_second": sent.spans / cpu,
            "spans_per_second": sent.spans / wall,
            "peak_mb": server.memory("VmHWM"),
            "added_mb": server.memory() - memory,
            "idle_mb": idle,
            "ready_seconds": ready,
            "retries": sent.retries,
            "load_generator_cores": (time.process_time() - own_cpu) / wall,
        }
        if isinstance(subject, Mlflow):
            _expect(subject.stored(site) - warm.spans, sent.spans, "spans stored")
        else:
            _expect(len({each for each in sink.span_ids if each[: len(MARK)] in sent.at}), sent.spans, "spans arrived")
            _expect(len(sink.span_ids), sent.spans, "spans arrived, with repeats and additions")
        if cell is SESSIONS:
            _expect(_open_sessions(site) - warm.spans, sent.spans, "sessions are open")
    if isinstance(subject, Tracegrade) and scored:
        delays = _check_results(subject, sink, sent)
        if cell is LATENCY:
            cuts = statistics.quantiles(delays, n=100)
            figures |= {"p50_seconds": cuts[49], "p99_seconds": cuts[98], "offered_spans_per_second": rate}
    return figures


def _touch_free_memory() -> None:
    """A virtual machine's host takes back free pages, and the run that next needs them can pay a fifth more for it."""
    bytearray(b"x") * 2**30


def _expect(found: int, wanted: int, what: str) -> None:
    if found != wanted:
        raise Failed(f"{found:,} {what}, not {wanted:,}")


def _check_results(subject: Tracegrade, sink: Sink, sent: Sent) -> list[float]:
    """Every sampled GenAI root carries all its scores, and no other any. Gives the seconds that each root took."""
    delays, wrong, example = [], 0, ""
    for arrival, body in sink.bodies:
        if "redact" in subject.settings and MAIL_DOMAIN.encode() in body:
            raise Failed("an email address was not redacted")
        resources = Signal.TRACES.request.FromString(body).resource_spans
        for span in (span for each in resources for scope in each.scope_spans for span in scope.spans):
            if not span.parent_span_id:
                scores = sum(any(pair.key in _SCORE_KEYS for pair in event.attributes) for event in span.events)
                is_due = span.name != ORDINARY_ROOT and sample_point(span.trace_id) < subject.rate
                if scores != (subject.results if is_due else 0):
                    notes = [f"{p.key}={p.value.string_value}" for p in span.attributes if "tracegrade." in p.key]
                    wrong, example = wrong + 1, f"{scores} scores {notes[:2]}"
                delays.append(arrival - sent.at[span.trace_id[: len(MARK)]])
    if wrong:
        raise Failed(f"{wrong:,} of {len(delays):,} traces lack their scores; one has {example}")
    return delays


async def _until_journal_is_empty(site: Site) -> None:
    for _ in range(600):
        page = await asyncio.to_thread(get, f"http://127.0.0.1:{site.http_port}/metrics")
        if re.search(r"^tracegrade_journal_bytes 0(\.0)?$", page or "", re.MULTILINE):
            return
        await asyncio.sleep(0.2)
    raise Failed("the journal did not empty")


def _open_sessions(site: Site) -> int:
    with closing(sqlite3.connect(site.folder / "data/sessions.db")) as database:
        return int(database.execute("SELECT count(*) FROM sessions").fetchone()[0])
