"""Kafka mode against the embedded journal, per CPU-second of the replicas and their workers.

python -m benchmarks.kafka [ROUNDS [CASE ...]]
"""

import os
import statistics
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import grpc
import psutil

from benchmarks.traffic import Traffic
from tests.support.collector import Collector
from tests.support.kafka import Broker
from tests.support.servers import wait_until
from tracegrade.otlp.signals import Signal
from tracegrade_collector.exporter.batches import count_items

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


class Sink(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm, counts = "HTTP/1.1", True, []

    def do_POST(self):
        self.counts.append(count_items(self.rfile.read(int(self.headers["Content-Length"]))))
        self.send_response(200)
        self.send_header("Content-Type", "application/x-protobuf")
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


def cpu(collectors):
    processes = [each for one in collectors for each in [psutil.Process(one.process.pid), *one.workers()]]
    return sum(sum(each.cpu_times()[:4]) for each in processes)


def load(collectors, spans):
    """Sends to each in turn, and waits until the backend has it all. Gives the number of spans."""
    channels = [grpc.insecure_channel(each.grpc_address) for each in collectors]
    calls = [channel.unary_unary(f"/{Signal.TRACES.grpc_service}/Export") for channel in channels]
    requests = list(Traffic().requests(spans))
    Sink.counts.clear()
    with ThreadPoolExecutor(4) as senders:
        list(senders.map(lambda n: calls[n % len(calls)](requests[n].body, 60), range(len(requests))))
    sent = sum(each.spans for each in requests)
    wait_until(lambda: sum(Sink.counts) >= sent, 120)
    return sent


def run(folder, broker, backend, code, spans, replicas):
    name = os.urandom(4).hex()
    settings = {"kafka_brokers": broker.address, "kafka_topic": name, "kafka_group": name} if replicas else {}
    settings |= {"settle_seconds": 1, "workers": 1, "scorer_concurrency": 32, "hold_seconds": 120}
    environment = {"OTEL_EXPORTER_OTLP_ENDPOINT": backend, "OTEL_EXPORTER_OTLP_COMPRESSION": "none"}
    collectors = [
        Collector(Path(tempfile.mkdtemp(dir=folder)), code=code, environment=environment, **settings)
        for _ in range(replicas or 1)
    ]
    try:
        for collector in collectors:
            collector.start()
        wait_until(lambda: not replicas or all(each.metric("kafka_partitions") == 12 / replicas for each in collectors))

        def scored():
            return sum(each.metric("scorer_traces_total", stage="scored") for each in collectors)

        load(collectors, spans // 20)
        results, before, start = scored(), cpu(collectors), time.monotonic()
        sent = load(collectors, spans)
        used, wall = cpu(collectors) - before, time.monotonic() - start
        assert scored() - results == sent // 6 * (code or "").count("@scorer"), "some traces were not scored"
        return sent / used, sent / 6 / wall
    finally:
        for collector in collectors:
            collector.kill()


def main(rounds=3, *names):
    sink = ThreadingHTTPServer(("127.0.0.1", 0), Sink)
    threading.Thread(target=sink.serve_forever, daemon=True).start()
    figures = {name: [] for name in names or CASES}
    with tempfile.TemporaryDirectory() as folder:
        broker = Broker(Path(folder))
        try:
            for name in [*figures] * int(rounds):
                figures[name].append(run(folder, broker, f"http://127.0.0.1:{sink.server_port}", *CASES[name]))
                print(name, [round(each) for each in figures[name][-1]], file=sys.stderr, flush=True)
        finally:
            broker.kill()
    for name, runs in figures.items():
        per_cpu, per_second = map(statistics.median, zip(*runs, strict=True))
        print(f"{name:10} {per_cpu:9,.0f} spans per CPU-second {per_second:9,.0f} traces a second")


if __name__ == "__main__":
    main(*sys.argv[1:])
