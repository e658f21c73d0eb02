"""The `tracegrade` command. Each module here defines one `command`, and is imported only when it is used."""

import pkgutil
import sys
from importlib import import_module
from typing import Any

import click

from tracegrade.errors import TracegradeError
from tracegrade.text import escaped


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return [module.name for module in pkgutil.iter_modules(__path__) if not module.name.startswith("_")]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        command: click.Command = import_module(f"{__name__}.{cmd_name}").command
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except TracegradeError as error:
            click.echo("Error: " + escaped(str(error), keep="\n"), err=True)
            sys.exit(2)


@click.group(cls=_Commands, name="tracegrade", context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="tracegrade")
def main() -> None:
    """Grade LLM applications from their OpenTelemetry traces."""
