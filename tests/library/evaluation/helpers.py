import subprocess
import sys
import textwrap

from tests.support import spans
from tracegrade import Feedback, evaluate, scorer
from tracegrade.otlp.groups import split
from tracegrade.traces import Trace


@scorer
def given(outputs):
    """The row's outputs are its score."""
    if outputs == "raise":
        raise RuntimeError("scorer broke")
    return Feedback(value=outputs, rationale=f"it was {outputs}")


def sheet(*outputs):
    return [{"inputs": {"question": f"q{number}"}, "outputs": value} for number, value in enumerate(outputs)]


def run_of(*outputs, **options):
    return evaluate(sheet(*outputs), [given], quiet=True, **options)


def trace_of(built):
    return Trace.from_groups(split(spans.request(built).SerializeToString()))


def python(code, executable=sys.executable, **options):
    """What a program prints. For anything that depends on a process's global state."""
    done = subprocess.run([executable, "-c", textwrap.dedent(code)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout
