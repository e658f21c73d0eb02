import pytest
from click.testing import CliRunner

from tracegrade_collector.cli import main
from tracegrade_collector.results.access import write_results
from tracegrade_collector.settings import load_settings


@pytest.fixture
def report():
    """Stores any rows and labels, and runs the command."""

    def run(*arguments, rows=(), labels=(), status=0):
        if rows or labels:
            write_results(load_settings(), rows=rows, labels=labels)
        result = CliRunner().invoke(main, ["report", *map(str, arguments)], catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return run
