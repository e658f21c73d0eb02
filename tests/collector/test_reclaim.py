import gc
import weakref

import psutil
import pytest

from tracegrade_collector.system.reclaim import Reclaimer


class Failure:
    def __init__(self, size):
        self.payload, self.itself = b"x" * size, self


@pytest.fixture
def reclaimer():
    gc.disable()
    yield Reclaimer()
    gc.enable()


def test_a_few_objects_that_hold_much_memory_are_freed(reclaimer):
    failure = weakref.ref(Failure(psutil.Process().memory_info().rss // 2))
    reclaimer.sweep()
    assert failure() is None


def test_garbage_of_any_age_is_freed_once_a_burst_has_ended(reclaimer):
    failure = Failure(1)
    gc.collect()
    failure, reclaimer.routed = weakref.ref(failure), 2**25
    reclaimer.sweep()
    assert failure()
    reclaimer.sweep()
    assert failure() is None
