"""A slow lane's worker: many calls in flight, async ones on the event loop and sync ones on threads."""

import asyncio
import contextlib
import time

from tracegrade.scoring.outcome import Outcome
from tracegrade.scoring.threads import in_thread
from tracegrade_collector.workers.bench import Bench
from tracegrade_collector.workers.protocol import TICKS, Batch, Job, Reply

_QUICK_CALL = 0.005
_ALWAYS_ADMITTED = 8


def serve(bench: Bench) -> None:
    # Not `asyncio.run`, whose clean-up would wait for a scorer that ignores its cancellation.
    asyncio.new_event_loop().run_until_complete(SlowWorker(bench).serve())


class SlowWorker:
    def __init__(self, bench: Bench) -> None:
        self._bench = bench
        self._calls: set[asyncio.Task[None]] = set()
        self._spent = False
        self._share = 1.0

    async def serve(self) -> None:
        loop = asyncio.get_running_loop()
        batches: asyncio.Queue[Batch | None] = asyncio.Queue()

        def read() -> None:
            with contextlib.suppress(EOFError, OSError):
                while True:
                    loop.call_soon_threadsafe(batches.put_nowait, self._bench.receive(Batch))
            loop.call_soon_threadsafe(batches.put_nowait, None)

        in_thread(read)
        self._beat()
        while batch := await batches.get():
            self._take_share(batch.share)
            for job in batch.jobs:
                await self._admit(job)

    def _beat(self) -> None:
        """The collector kills a worker whose loop has stopped turning."""
        self._bench.board[TICKS] += 1
        asyncio.get_running_loop().call_later(0.2, self._beat)

    def _take_share(self, share: float) -> None:
        if share != self._share:
            from tracegrade.judges import set_rate_share

            self._share = share
            set_rate_share(share)

    async def _admit(self, job: Job) -> None:
        runner = self._bench.runners.get(next(iter(job.rates)))
        # More threads help a scorer that waits. One that computes would only share the CPU, and time out.
        while runner and not runner.is_async and len(self._calls) >= _ALWAYS_ADMITTED and not self._spent:
            wall, cpu = time.perf_counter(), time.process_time()
            await asyncio.sleep(0.002)
            if time.process_time() - cpu < 0.4 * (time.perf_counter() - wall):
                break
        if self._spent:
            self._bench.send([Reply(job.id, handed_back=list(job.rates), spent=True)])
        else:
            call = asyncio.create_task(self._call(job))
            self._calls.add(call)
            call.add_done_callback(self._calls.discard)
            await asyncio.sleep(0)  # so that replies go out between calls that block the loop

    async def _call(self, job: Job) -> None:
        bench = self._bench
        [(name, rate)] = job.rates.items()
        case, trace = bench.case_of(job)
        if (runner := bench.runners.get(name)) is None:
            bench.send([Reply(job.id, [bench.not_loaded(name, trace)])])
            return
        start = time.perf_counter()
        call = asyncio.ensure_future(runner.ascore(case))
        # The runner cancels a call at its time limit, but a scorer can ignore that.
        await asyncio.wait([call], timeout=runner.timeout and runner.timeout + 1)
        if not call.done():
            outcome = Outcome.timed_out(name, runner.timeout or 0)
        elif call.cancelled() or call.exception():
            outcome = Outcome.failed(name, "it cancelled its own task, or raised KeyboardInterrupt")
        else:
            outcome = call.result()
        overran = runner.timeout is not None and time.perf_counter() - start >= runner.timeout
        # Only the end of the process stops such a call, or a thread.
        self._spent |= not call.done() or (overran and not runner.is_async) or bench.leaking
        waited = runner.is_async or overran or runner.seconds > _QUICK_CALL
        bench.send([Reply(job.id, [bench.result(name, outcome, trace, rate)], waited=waited, spent=self._spent)])
