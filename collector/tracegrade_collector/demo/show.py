"""Runs two releases of the demo app against a collector on free ports, and then the report on what it kept."""

import asyncio
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import click

from tracegrade.errors import TracegradeError
from tracegrade.evaluation import jaeger
from tracegrade.otlp.groups import join, split
from tracegrade.settings import PREFIX
from tracegrade.text import console
from tracegrade.traces import traces_from_groups
from tracegrade_collector import service
from tracegrade_collector.demo import RELEASES, SERVICE
from tracegrade_collector.exporter.console import ConsoleTransport
from tracegrade_collector.exporter.transport import Transport
from tracegrade_collector.report import terminal
from tracegrade_collector.report.canary import Canary
from tracegrade_collector.report.document import Report
from tracegrade_collector.report.page import write_page
from tracegrade_collector.settings import Address, load_settings
from tracegrade_collector.telemetry import logs

_FAILURES_TO_GIVE_UP = 4


class _Sampler:
    """A transport that keeps the latest trace that failed, and forwards to a backend but not to the console."""

    def __init__(self, example: list[bytes], inner: Transport) -> None:
        self._example, self._inner = example, inner

    async def send(self, payload: bytes) -> tuple[int, str]:
        for trace in traces_from_groups(split(payload)):
            if trace.root and trace.root.get("eval.grounded") == "no":
                self._example[:] = [join(trace.groups())]
        return (0, "") if isinstance(self._inner, ConsoleTransport) else await self._inner.send(payload)

    async def close(self) -> None:
        await self._inner.close()


def show(html: Path | None) -> None:
    server = jaeger.configured(None)
    # The settings of a real collector, such as its token or its brokers, are not the demo's.
    for name in [name for name in os.environ if name.startswith(PREFIX)]:
        del os.environ[name]
    logs.configure("text", "warning")
    with tempfile.TemporaryDirectory(prefix="tracegrade-demo-") as folder:
        os.environ[f"{PREFIX}DATA_DIR"] = folder
        checks = shutil.copy(Path(__file__).with_name("checks.py"), folder)
        grpc_address, http_address = _free_addresses()
        settings = load_settings(
            scorers=checks, grpc_address=grpc_address, http_address=http_address, settle_seconds=0.2
        )
        example: list[bytes] = []
        service.run(settings, partial(_watch, f"http://{http_address}", example), partial(_Sampler, example))
        canary = Canary("service.version", RELEASES[1], RELEASES[0])
        document = Report.read(settings, SERVICE).document(canary=canary)
    click.secho(f"\n$ tracegrade report --compare {canary.key}={canary.candidate},{canary.baseline}", bold=True)
    terminal.show(document, console())
    click.echo()
    if html:
        click.echo(f"Wrote the report to {write_page(document, html, server)}")
    else:
        click.echo("`tracegrade demo --html report.html` also writes this as a page with charts.")
    click.echo("`tracegrade serve` grades your own app.")


async def _watch(url: str, example: list[bytes], running: service.Running) -> None:
    click.echo(f"A support bot sends its traces to a collector at {url}.\nScorers: {running.scorers}\n")
    metrics, seen = running.metrics, 0.0
    for release in RELEASES:
        await _run_app(url, release)
        while sum(metrics.exported.values()) + sum(metrics.discarded.values()) < sum(metrics.accepted.values()):
            if metrics.parked or sum(metrics.export_failures.values()) >= _FAILURES_TO_GIVE_UP:
                raise TracegradeError(
                    f"{running.backend} did not take the traces. Start that backend, or unset "
                    "OTEL_EXPORTER_OTLP_ENDPOINT."
                )
            await asyncio.sleep(0.05)
        if not (new := metrics.traces_seen[()] - seen):
            raise TracegradeError("The demo app sent nothing. Its own message is above.")
        seen += new
        click.echo(f"Release {release} answered {new:g} questions.")
    for payload in example:
        click.echo("\nEach trace leaves with its scores on it. This one failed:\n")
        await ConsoleTransport().send(payload)
    if running.backend:
        click.echo(f"They are at {running.backend}. Search the service {SERVICE} for tracegrade.verdict=fail.")
    else:
        click.echo("Set OTEL_EXPORTER_OTLP_ENDPOINT to send them to Jaeger too.")


async def _run_app(url: str, release: str) -> None:
    environment = {name: value for name, value in os.environ.items() if not name.startswith("OTEL_")}
    command = [sys.executable, "-P", "-m", "tracegrade_collector.demo.app", "--endpoint", url, "--release", release]
    app = await asyncio.to_thread(subprocess.run, command, env=environment | {"no_proxy": "127.0.0.1"})
    if app.returncode:
        raise TracegradeError("The demo app failed. Its own message is above.")


def _free_addresses() -> list[Address]:
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        return [Address(*opened.getsockname()) for opened in (first, second)]
