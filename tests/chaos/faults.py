"""What goes wrong. Each track of faults has a thread and a seed of its own, so that faults overlap."""

import contextlib
import random
import resource
import signal
import subprocess
import threading
import time
from collections import Counter
from functools import partial

import psutil

from tests.chaos import damage

# An export or a verdict is in flight until the collector has it on disk, which takes it a commit or two.
_COMMIT_SECONDS = 1.0
_SPLIT_SECONDS = 30
_SLOW_LINK_BYTES = 200_000, 1_000_000  # a second
_YEAR = 365 * 86400


class Faults:
    def __init__(self, collector, backend, judge, ledger, clock_file, *, seed, pace, say):
        """`pace` is the mean seconds between the faults of one track."""
        self.done = Counter()
        self.is_restarting = False
        self.sparing = False  # the collector's own process
        self._collector, self._backend, self._judge, self._ledger = collector, backend, judge, ledger
        self._clock_file, self._pace, self._say = clock_file, pace, say
        self._ending, self._process_lock = threading.Event(), threading.Lock()
        self._disk_full = self._backend_broken = (0.0, 0.0)  # the latest time that each was so, from and until
        backend_modes = "stall", "slow", "reset", "down", "busy", "throttle", "deny", "crash"
        self._stops = {
            "kill": self._kill,
            "terminate": self._terminate,
            "kill and damage the journal": partial(self._kill, then=self._damage_journal),
            "kill and damage the sessions": partial(self._kill, then=self._damage_sessions),
        }
        tracks = [
            self._stops,
            {"kill workers": self._kill_workers},
            {f"backend {mode}": partial(self._break_backend, mode) for mode in backend_modes}
            | {"slow link": self._slow_link},
            {f"judge {mode}": partial(self._break_judge, mode) for mode in ("hang", "throttle", "limit", "nonsense")},
            {"fill disk": self._fill_disk, "step clock": self._step_clock},
        ]
        self.kinds = {name for track in tracks for name in track}
        self._threads = [
            threading.Thread(target=self._run, args=[track, random.Random(f"{seed} {number}")], daemon=True)
            for number, track in enumerate(tracks)
        ]
        for thread in self._threads:
            thread.start()

    @property
    def stops(self):
        return sum(self.done[name] for name in self._stops)

    def end(self):
        self._ending.set()
        for thread in self._threads:
            thread.join()

    def _run(self, track, rng):
        gap, due = self._pace * min(4 / len(track), 1), time.monotonic()
        while True:
            for name in rng.sample(list(track), len(track)):
                # A fault that took long shortens the next gaps, so that a slow machine still gets its share.
                due += gap * rng.uniform(0.5, 1.5)
                if self._ending.wait(max(due - time.monotonic(), gap / 3)):
                    return
                if self.sparing and track is self._stops:
                    continue
                self._say(name)
                try:
                    track[name](rng)
                except Exception as error:
                    self._ledger.broken(f"{name} could not be carried out", repr(error)[-2000:])
                    return
                self.done[name] += 1

    def _length(self, rng):
        return self._pace * rng.uniform(0.2, 0.5)

    def _unrecorded_since(self):
        """With a full disk, the collector cannot write down what it has done."""
        recently, (full_from, full_until) = time.monotonic() - _COMMIT_SECONDS, self._disk_full
        return min(recently, full_from - _COMMIT_SECONDS) if full_until > recently else recently

    def _kill(self, rng, then=lambda rng: None):
        with self._restarting():
            since = self._unrecorded_since()
            self._collector.kill()
            self._lost_in_flight(since)
            then(rng)

    def _damage_journal(self, rng):
        data_dir = self._collector.settings["data_dir"]
        self._ledger.journal_damaged(damage.damage_journal(data_dir, self._ledger.owed_spans(), rng))

    def _damage_sessions(self, rng):
        damage.damage_sessions(self._collector.settings["data_dir"], rng)
        self._ledger.sessions_damaged()

    def _terminate(self, rng):
        with self._restarting():
            start, since = time.monotonic(), self._unrecorded_since()
            try:
                if status := self._collector.stop():
                    self._ledger.broken("SIGTERM did not end in status 0", status)
            except subprocess.TimeoutExpired:
                self._ledger.broken("SIGTERM took over 25 s")
                self._collector.kill()
            end = time.monotonic()
            left = [span for span in self._ledger.owed_spans() if not self._backend.poison_of(*span)]
            # It scores for 15 s and exports for 21 s, so a backend that is sound by then must get everything.
            if left and self._backend_broken[1] < start + 15:
                self._ledger.broken("SIGTERM left acknowledged spans behind", f"{len(left)} spans")
            if self._disk_full[1] > end - _COMMIT_SECONDS or left:
                self._lost_in_flight(min(since, self._unrecorded_since()))
            self._ledger.excuse_since(min(start + 15, end) - _COMMIT_SECONDS, "verdicts")

    def _lost_in_flight(self, since):
        self._backend.life += 1
        self._backend.link.cut()
        time.sleep(0.2)  # what it had sent is still on its way to our peers
        self._ledger.excuse_since(since, "exports", "verdicts")
        # An export that is being split to find the refused span is in flight until its last part is.
        splitting = self._backend.splitting
        self._ledger.excuse({slot for at, slots in splitting if at > since - _SPLIT_SECONDS for slot in slots})

    @contextlib.contextmanager
    def _restarting(self):
        with self._process_lock:
            if self._collector.process.poll() is not None:
                self._ledger.broken("the collector ended by itself", self._collector.log[-2000:])
            workers, self.is_restarting = self._workers(), True
            yield
            self._backend.splitting = []
            self._collector.start()
            self.is_restarting = False
            for worker in filter(_is_alive, workers):
                self._ledger.broken("a worker outlived its collector", worker.pid)
                worker.kill()

    def _workers(self):
        with contextlib.suppress(psutil.Error):
            return self._collector.workers()
        return []

    def _kill_workers(self, rng):
        workers, since = self._workers(), self._unrecorded_since()
        for worker in rng.sample(workers, rng.randint(1, len(workers))) if workers else ():
            with contextlib.suppress(psutil.Error):
                worker.send_signal(signal.SIGKILL)
        time.sleep(0.2)
        self._ledger.excuse_since(since, "verdicts")

    def _break_backend(self, mode, rng):
        length = self._slow_length(rng) if mode in ("stall", "slow") else self._length(rng) / 2
        with self._exports_hindered():
            self._backend.mode = mode
            if mode == "down":
                self._backend.stop()
                self._ledger.excuse_since(time.monotonic() - _COMMIT_SECONDS, "exports")
            time.sleep(length)
            self._backend.mode = None
            if mode == "down":
                self._backend.start()

    def _slow_link(self, rng):
        with self._exports_hindered(), self._backend.link.slowed(rng.choice(_SLOW_LINK_BYTES)):
            time.sleep(self._slow_length(rng))

    def _slow_length(self, rng):
        """In a long run, some outlast the exporter's timeout."""
        return self._length(rng) * rng.choice([1, 1, 3])

    @contextlib.contextmanager
    def _exports_hindered(self):
        self._backend_broken = time.monotonic(), float("inf")
        yield
        self._backend_broken = self._backend_broken[0], time.monotonic()

    def _break_judge(self, mode, rng):
        met, deadline = self._judge.met[mode], time.monotonic() + 2 * self._pace
        self._judge.mode = mode
        # Its time counts from the first call that meets it, since the collector may be down or pausing its calls.
        while self._judge.met[mode] == met and time.monotonic() < deadline and not self._ending.wait(0.05):
            pass
        time.sleep(self._length(rng))
        self._judge.mode = None

    def _fill_disk(self, rng):
        """No file may be written past a small size, which leaves room only for the log."""
        with self._process_lock:  # a collector that is starting would not get the limit
            self._disk_full = time.monotonic(), float("inf")
            self._limit_files(self._collector.log_file.stat().st_size + 2**15)
        time.sleep(self._length(rng))
        self._limit_files(resource.RLIM_INFINITY)
        self._disk_full = self._disk_full[0], time.monotonic()

    def _limit_files(self, size):
        # The collector first, so that a worker which starts meanwhile inherits the new limit.
        for find in (lambda: [psutil.Process(self._collector.process.pid)]), self._workers:
            with contextlib.suppress(psutil.Error):
                for process in find():
                    with contextlib.suppress(psutil.Error):
                        process.rlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    def _step_clock(self, rng):
        with self._clock_file.open("r+b", buffering=0) as file:
            file.write(rng.choice([-_YEAR, -3600, 3600, 86400, _YEAR]).to_bytes(8, "little", signed=True))


def _is_alive(process):
    with contextlib.suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
