"""Carries batches of results to every collector of a group, in one order. Everything here blocks."""

from collections.abc import Callable, Iterable, Iterator
from enum import StrEnum
from typing import NamedTuple

from tracegrade_collector.settings import Settings
from tracegrade_collector.store import kafka

Positions = dict[str, int]  # how far a reader has come


class Stream(StrEnum):
    """The parts of a feed. Each has its own retention and its own cap."""

    RESULTS = "results"
    RATIONALES = "rationales"
    ROOTS = "roots"


class Parcel(NamedTuple):
    """An encoded batch."""

    stream: Stream
    data: bytes
    rows: int


class Feed:
    """That of a collector on its own, which gets back what it has sent. A shared one raises `Unavailable`."""

    file_name = "results.db"  # of the file that is filled from it
    is_shared = False

    def __init__(self) -> None:
        self._sent: list[bytes] = []

    def keep_up(self, on_lost: Callable[[int], None]) -> None:
        """A collector calls this before each `send`. `on_lost` is given the rows of each parcel that is lost."""

    def send(self, parcels: Iterable[Parcel], seconds: float) -> bool:
        """Whether they were safe within that time."""
        self._sent += [parcel.data for parcel in parcels]
        return True

    def receive(self, positions: Positions) -> list[bytes]:
        """Some of what comes after `positions`, which it moves on."""
        sent, self._sent = self._sent, []
        return sent

    def look_ahead(self) -> None:
        """Learn how much the others have sent."""

    @property
    def behind(self) -> bool:
        """Whether something is known to have been sent, and not yet received."""
        return False

    def rest(self, positions: Positions, since: float) -> Iterator[bytes]:
        """For a command: all but the roots, after `positions` or else from that time on."""
        return iter(())

    def close(self) -> None:
        pass


def open_feed(settings: Settings) -> Feed:
    """Raises `ConfigError`."""
    if not settings.kafka_brokers:
        return Feed()
    cluster = kafka.connect(settings)
    from tracegrade_collector.store.kafka.feed import KafkaFeed

    return KafkaFeed(cluster, settings)
