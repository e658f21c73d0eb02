"""Runs the demo app against a collector on free ports, with a temporary data directory."""

import asyncio
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import click

from tracegrade.errors import TracegradeError
from tracegrade.settings import PREFIX
from tracegrade_collector import service
from tracegrade_collector.exporter.console import ConsoleTransport
from tracegrade_collector.exporter.transport import Transport
from tracegrade_collector.settings import Address, load_settings
from tracegrade_collector.telemetry import logs

_FAILURES_TO_GIVE_UP = 4


class _AlsoShown:
    def __init__(self, backend: Transport) -> None:
        self._backend, self._console = backend, ConsoleTransport()
        self._shown: set[bytes] = set()

    async def send(self, payload: bytes) -> tuple[int, str]:
        if payload not in self._shown:
            self._shown.add(payload)
            await self._console.send(payload)
        return await self._backend.send(payload)

    async def close(self) -> None:
        await self._backend.close()


def show() -> None:
    # The settings of a real collector, such as its token or its brokers, are not the demo's.
    for name in [name for name in os.environ if name.startswith(PREFIX)]:
        del os.environ[name]
    logs.configure("text", "warning")
    with tempfile.TemporaryDirectory(prefix="tracegrade-demo-") as folder:
        checks = shutil.copy(Path(__file__).with_name("checks.py"), folder)
        grpc_address, http_address = _free_addresses()
        settings = load_settings(
            data_dir=folder, scorers=checks, grpc_address=grpc_address, http_address=http_address, settle_seconds=0.2
        )
        service.run(settings, lambda running: _watch(running, f"http://{http_address}"), _AlsoShown)


async def _watch(running: service.Running, url: str) -> None:
    click.echo(f"A support bot sends its traces to a collector at {url}.\nScorers: {running.scorers}\n")
    environment = {name: value for name, value in os.environ.items() if not name.startswith("OTEL_")}
    command = [sys.executable, "-P", "-m", "tracegrade_collector.demo.app", "--endpoint", url]
    app = await asyncio.to_thread(subprocess.run, command, env=environment | {"no_proxy": "127.0.0.1"})
    metrics = running.metrics
    if app.returncode or not metrics.accepted:
        raise TracegradeError("The demo app sent nothing. Its own message is above.")
    while sum(metrics.exported.values()) + sum(metrics.discarded.values()) < sum(metrics.accepted.values()):
        if metrics.parked or sum(metrics.export_failures.values()) >= _FAILURES_TO_GIVE_UP:
            raise TracegradeError(
                f"{running.backend} did not take the traces. Start that backend, or unset OTEL_EXPORTER_OTLP_ENDPOINT."
            )
        await asyncio.sleep(0.05)
    failures = sum(count for (_, _, verdict), count in metrics.results.items() if verdict == "fail")
    click.echo(f"{metrics.traces_seen[()]:g} traces scored, {failures:g} checks failed.")
    if running.backend:
        click.echo(f"They are at {running.backend}. Search the service demo-shop for tracegrade.verdict=fail.")
    else:
        click.echo(
            "Set OTEL_EXPORTER_OTLP_ENDPOINT to send them to Jaeger too. `tracegrade serve` grades your own app."
        )


def _free_addresses() -> list[Address]:
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        return [Address(*opened.getsockname()) for opened in (first, second)]
