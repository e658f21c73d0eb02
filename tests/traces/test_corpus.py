import pytest

from tests.support.corpus import cases, observed
from tracegrade.traces import read_traces


@pytest.mark.parametrize("case", cases(), ids=str)
def test_every_capture_gives_its_expected_values(case):
    assert [observed(trace) for trace in read_traces(case.folder)] == case.expected
