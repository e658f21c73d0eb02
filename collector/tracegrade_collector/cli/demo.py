"""`tracegrade demo`"""

import click


@click.command("demo")
def command() -> None:
    """Grade a small RAG app through a real collector, and exit.

    It needs no key, Docker or backend. If OTEL_EXPORTER_OTLP_ENDPOINT is set, the traces go there too.
    """
    from tracegrade_collector.demo.show import show

    show()
