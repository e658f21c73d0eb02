"""`tracegrade serve`"""

import asyncio
import signal

import click


@click.command("serve")
def command() -> None:
    """Run the collector.

    It is set up by TRACEGRADE_* variables, and its backend by OTEL_EXPORTER_OTLP_ENDPOINT. For example:

    \b
        OTEL_EXPORTER_OTLP_ENDPOINT=http://localhost:14317 \\
        TRACEGRADE_SCORERS=pii_detection,checks.py@0.5 tracegrade serve
    """
    from tracegrade_collector import service
    from tracegrade_collector.settings import load_settings
    from tracegrade_collector.telemetry import logs

    settings = load_settings()
    logs.configure(settings.log_format, settings.log_level)

    async def until_signalled(running: service.Running) -> None:
        stop = asyncio.Event()
        for number in signal.SIGTERM, signal.SIGINT:
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        scheme = "https" if settings.tls_certificate else "http"
        http = f"{scheme}://{settings.http_address}"
        if settings.role == "score":
            logs.log.info("Listening on %s, for the probes and /metrics only", http)
        else:
            logs.log.info("Listening on %s (OTLP/gRPC) and %s (OTLP/HTTP)", settings.grpc_address, http)
        logs.log.info("Sending to %s", running.backend or "this terminal, since OTEL_EXPORTER_OTLP_ENDPOINT is not set")
        if running.score_api:
            logs.log.info("Writing scores to %s", running.score_api)
        logs.log.info("Scorers: %s", running.scorers)
        if running.kept_traces:
            logs.log.info("%s", running.kept_traces)
        logs.log.info("Data directory: %s", settings.data_dir)
        if settings.keep_rate < 1 and settings.hold_seconds <= settings.settle_seconds:
            logs.log.warning("Every trace is kept: none is decided by the hold time, which is within the settle time.")
        await stop.wait()
        logs.log.info("Shutting down: forwarding what is held, within 25 s.")

    service.run(settings, until_signalled)
