"""Kafka mode against the embedded journal, per CPU-second of the replicas and their workers.

python -m benchmarks.kafka [ROUNDS [CASE ...]]
"""

import asyncio
import itertools
import os
import statistics
import sys
import tempfile
import time
from contextlib import AsyncExitStack
from pathlib import Path

import psutil

from benchmarks.load import Sink, connect, send
from benchmarks.traffic import Traffic
from tests.support.collector import Collector
from tests.support.kafka import Broker
from tests.support.servers import wait_until

THREE = """
@scorer
def word_count(outputs: str):
    return len(outputs.split())

@scorer
def has_documents(trace):
    return bool(trace.documents)

@scorer
def asks(inputs: str):
    return "?" in inputs
"""
JUDGE = """
import asyncio

@scorer
async def judge(outputs: str):
    await asyncio.sleep(1)
    return "yes"
"""
# Scorers, spans, and replicas (0 is the embedded journal)
CASES = {
    **{f"relay-{n}": (None, 150_000, n) for n in (0, 1)},
    **{f"scored-{n}": (THREE, 60_000 * max(n, 1), n) for n in (0, 1, 3)},
    **{f"judge-{n}": (JUDGE, 3000, n) for n in (1, 3)},
}


def cpu(collectors):
    processes = [each for one in collectors for each in [psutil.Process(one.process.pid), *one.workers()]]
    return sum(sum(each.cpu_times()[:4]) for each in processes)


def scored(collectors):
    return sum(each.metric("scorer_traces_total", stage="scored") for each in collectors)


async def run(folder, broker, code, spans, replicas):
    """Spans per CPU-second, and traces a second."""
    settings = {"kafka_brokers": broker.address, "kafka_topic": os.urandom(4).hex()} if replicas else {}
    settings |= {"settle_seconds": 1, "workers": 1, "scorer_concurrency": 32, "hold_seconds": 120}
    async with AsyncExitStack() as stack:
        sink, traffic = await stack.enter_async_context(Sink(keep_bodies=False)), Traffic()
        environment = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{sink.port}",
            "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc",
            "OTEL_EXPORTER_OTLP_COMPRESSION": "none",
        }
        collectors = [
            Collector(Path(tempfile.mkdtemp(dir=folder)), code=code, environment=environment, **settings)
            for _ in range(replicas or 1)
        ]
        for collector in collectors:
            stack.callback(collector.kill)
            collector.start()
        wait_until(lambda: not replicas or all(each.metric("kafka_partitions") == 12 / replicas for each in collectors))
        posts = itertools.cycle(
            [await stack.enter_async_context(connect(traffic, c.grpc_port, {})) for c in collectors]
        )

        async def load(spans):
            sink.clear()
            sent = await send(lambda body: next(posts)(body), traffic.requests(spans), senders=4)
            await sink.wait_for(sent.spans)
            return sent.spans

        await load(spans // 20)
        results, before, start = scored(collectors), cpu(collectors), time.monotonic()
        sent = await load(spans)
        used, wall = cpu(collectors) - before, time.monotonic() - start
        assert scored(collectors) - results == sent // 6 * (code or "").count("@scorer"), "some traces were not scored"
        return sent / used, sent / 6 / wall


def main(rounds=3, *names):
    figures = {name: [] for name in names or CASES}
    with tempfile.TemporaryDirectory() as folder:
        broker = Broker(Path(folder))
        try:
            for name in [*figures] * int(rounds):
                figures[name].append(asyncio.run(run(folder, broker, *CASES[name])))
                print(name, [round(each) for each in figures[name][-1]], file=sys.stderr, flush=True)
        finally:
            broker.kill()
    for name, runs in figures.items():
        per_cpu, per_second = map(statistics.median, zip(*runs, strict=True))
        print(f"{name:10} {per_cpu:9,.0f} spans per CPU-second {per_second:9,.0f} traces a second")


if __name__ == "__main__":
    main(*sys.argv[1:])
