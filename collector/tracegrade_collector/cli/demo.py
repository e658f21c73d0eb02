"""`tracegrade demo`"""

from pathlib import Path

import click


@click.command("demo")
@click.option("--html", type=click.Path(dir_okay=False, path_type=Path), help="Also write the report to this file.")
def command(html: Path | None) -> None:
    """Grade two releases of a small RAG app through a real collector, and report what got worse.

    It needs no key, Docker or backend. If OTEL_EXPORTER_OTLP_ENDPOINT is set, its 1,000 traces go there too.
    """
    from tracegrade_collector.demo.show import show

    show(html)
