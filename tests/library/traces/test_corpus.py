import pytest

from tests.support.corpus import cases, detailed
from tracegrade.traces import read_traces


@pytest.mark.parametrize("case", cases(), ids=str)
def test_every_capture_gives_its_expected_values(case):
    for trace, stated in zip(read_traces(case.folder), case.stated, strict=True):
        assert detailed(trace, stated) == stated
