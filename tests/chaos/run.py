"""One chaos run: a ledgered stream through a real collector, under every fault at once."""

import contextlib
import math
import re
import signal
import statistics
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import psutil

from tests.chaos import sessions
from tests.chaos.faults import Faults
from tests.chaos.ledger import Ledger
from tests.chaos.peers import ChaosBackend, ChaosJudge
from tests.chaos.stream import RATES, SCORERS, SPANS, Stream
from tests.support.collector import Collector
from tests.support.servers import wait_until

MEMORY_MB = 256
_GROWTH_MB = 40
_CALM_RATE = 800
_FULL_COVERAGE = 30  # verdicts with no skip or error between them
_SPARED = 0.2  # the last part of a run has no restarts, which would hide a leak


@dataclass
class Report:
    problems: list[str]
    figures: dict


def chaos_collector(folder, backend, judge, environment=None, **settings):
    scorers = ",".join(f"{'' if name == 'safety' else 'checks.py:'}{name}@{rate}" for name, rate in RATES.items())
    scorers += f",checks.py:{sessions.SCORER}"
    # A judge that hangs outlasts the hold, so that some results are late.
    times = {"settle_seconds": 0.3, "hold_seconds": 3, "scorer_timeout_seconds": 5, "trace_timeout_seconds": 60}
    times["session_idle_seconds"] = 2
    environment = judge.env() | (environment or {})
    return Collector(folder, backend, code=SCORERS, scorers=scorers, environment=environment, **times | settings)


def run(folder, *, seconds, seed, rate, protocol="http", say=lambda text: None):
    ledger, clock_file = Ledger(), folder / "clock"
    clock_file.write_bytes(bytes(8))
    shim = {"PYTHONPATH": str(Path(__file__).with_name("shim")), "CHAOS_CLOCK_FILE": str(clock_file)}
    memory = []  # the share of the run that has passed, and MB

    def note(text):
        say(f"{ledger.clock():7.1f} s, trace {ledger.traces}: {text}")

    with contextlib.ExitStack() as stack:
        judge, backend = stack.enter_context(ChaosJudge(ledger, seed)), ChaosBackend(ledger, protocol)
        stack.callback(backend.close)
        backend.poisoned_until = math.inf
        # A trace whose root was lost to damage stays open for this long, and a short run waits for it at its end.
        timeout = min(max(seconds / 3, 15), 60)
        collector = chaos_collector(folder, backend, judge, shim, memory_mb=MEMORY_MB, trace_timeout_seconds=timeout)
        stack.callback(collector.kill)
        collector.start()
        idle, in_use, start = collector.memory() / 1e6, _mb_in_use(collector), time.monotonic()
        with contextlib.ExitStack() as storm:
            stream = Stream(collector, ledger, rate)
            storm.callback(stream.close)
            faults = Faults(
                collector, backend, judge, ledger, clock_file, seed=seed, pace=min(seconds / 8, 11), say=note
            )
            storm.callback(faults.end)
            while (passed := (time.monotonic() - start) / seconds) < 1:
                faults.sparing = passed > 1 - _SPARED
                with contextlib.suppress(psutil.Error):
                    if not faults.is_restarting:  # half an interpreter would make any later size look like growth
                        memory.append((passed, collector.memory() / 1e6))
                time.sleep(0.25)
        parked = _settle(collector, backend, ledger)
        at_rest, kept = collector.memory() / 1e6, _mb_in_use(collector) - in_use

    medians = _check_memory(memory, idle, kept, ledger)
    if "Traceback" in collector.log:
        ledger.broken("the log has a traceback", collector.log[collector.log.index("Traceback") :][:2000])
    if ledger.lost_to_damage()[0] and "damaged" not in collector.log:
        ledger.broken("spans were lost to damage without a word in the log")
    outcomes = ledger.outcomes + Counter({(sessions.SCORER, kind): n for kind, n in ledger.sessions.outcomes.items()})
    for scorer in *RATES, sessions.SCORER:
        scored, skipped = outcomes[scorer, "score"], outcomes[scorer, "skip"]
        if scored <= 4 * skipped:
            ledger.broken(f"{scorer} scored too little", f"{scored} scores, {skipped} skips")
    figures = {
        "spans": ledger.traces * SPANS,
        "kills": faults.stops,
        "poison spans parked": parked,
        "spans lost to damage, and in the damaged requests": ledger.lost_to_damage(),
        "faults": dict(faults.done),
        "faults not reached": sorted(faults.kinds - faults.done.keys()),
        "requests pushed back": stream.pushed_back,
        "repeated spans and verdicts": ledger.repeats(),
        "outcomes": {" ".join(key): count for key, count in sorted(outcomes.items())},
        "sessions skipped": dict(ledger.sessions.skips),
        "backend calls": dict(backend.met),
        "judge calls": dict(judge.met),
        "MB idle, at peak and at rest": (round(idle), round(max(size for _, size in memory)), round(at_rest)),
        "more MB in use at rest than when idle": round(kept),
        "median MB by part of the run": medians,
    }
    return Report(ledger.audit(), figures)


def _settle(collector, backend, ledger):
    """Gives the number of spans that were parked."""
    backend.poisoned_until, calm_since, ledger.verdicts_in_a_row = ledger.traces, time.monotonic(), 0

    def has_recovered():
        time.sleep(0.2)
        is_old_work_done = collector.metric("oldest_span_age_seconds") < time.monotonic() - calm_since - 1
        return is_old_work_done and ledger.verdicts_in_a_row >= _FULL_COVERAGE

    try:
        # Traffic goes on, because a span is known for poison only while others get through.
        with contextlib.closing(Stream(collector, ledger, _CALM_RATE)):
            wait_until(has_recovered, 120)
        collector.wait_until_settled(120)
    except (AssertionError, OSError):
        ledger.broken("the collector did not recover", collector.log[-2000:])
    wait_for_sessions(ledger)
    undelivered = ledger.owed_spans()
    if healthy := [span for span in undelivered if not backend.poison_of(*span)]:
        ledger.broken("spans that the backend takes were parked or lost", f"{len(healthy)}, such as {min(healthy)}")
    backend.poisoned_until = 0
    if (resent := collector.run("resend")).returncode:
        ledger.broken("resend failed", resent.stdout + resent.stderr)
    return len(undelivered) - len(ledger.owed_spans())


def wait_for_sessions(ledger):
    with contextlib.suppress(AssertionError):  # the audit names those that never came
        wait_until(lambda: not ledger.missing_sessions(), 30)


def _mb_in_use(collector):
    def answers():
        return re.findall(r"bytes in use: (\d+)\n", collector.log)

    before = len(answers())
    collector.process.send_signal(signal.SIGUSR1)
    return int(wait_until(lambda: answers()[before:])[0]) / 1e6


def _check_memory(samples, idle, kept, ledger):
    """Under its cap, and no higher late than early: across restarts, and within the last life.

    A run may end in an outage, with the queues full. That is no leak if the memory is not `kept` in use.
    """
    spared = 1 - _SPARED
    parts = [(0.2, 0.4), (0.6, spared), (spared + _SPARED / 4, spared + _SPARED / 2), (1 - _SPARED / 4, 1)]
    medians = [
        round(statistics.median([mb for at, mb in samples if low <= at < high and mb] or [idle])) for low, high in parts
    ]
    if (peak := max(size for _, size in samples)) > idle + MEMORY_MB:
        ledger.broken("memory passed its cap", f"{peak:.0f} MB")
    if medians[1] > medians[0] + _GROWTH_MB or min(medians[3] - medians[2], kept) > _GROWTH_MB:
        ledger.broken("memory is not flat", [*medians, round(kept)])
    return medians
