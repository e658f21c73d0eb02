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


def old_garbage():
    failure = Failure(1)
    gc.collect()
    return weakref.ref(failure)


def test_a_few_objects_that_hold_much_memory_are_freed(reclaimer):
    failure = weakref.ref(Failure(psutil.Process().memory_info().rss // 2))
    reclaimer.sweep(is_busy=True)
    assert failure() is None


def test_garbage_of_any_age_is_freed_once_a_burst_has_ended(reclaimer):
    failure = old_garbage()
    reclaimer.sweep(is_busy=True)
    assert failure()
    reclaimer.sweep(is_busy=False)
    assert failure() is None


@pytest.mark.parametrize("is_busy", [True, False])
def test_garbage_is_freed_under_a_load_that_never_changes(reclaimer, is_busy):
    old, young = old_garbage(), weakref.ref(Failure(1))
    for seconds, failure in (30, young), (900, old):
        for _ in range(seconds):
            reclaimer.sweep(is_busy=is_busy)
        assert failure() is None
