"""The store of results for commands, which work beside a running collector or without one."""

import contextlib
import math
import sqlite3
import time
from collections.abc import Iterable, Iterator, Sequence

import msgspec

from tracegrade.errors import TracegradeError
from tracegrade.paths import make_private
from tracegrade_collector.results import Draw, Label, Row
from tracegrade_collector.results.batch import FORMAT, Batch, batches_of, decode, encode
from tracegrade_collector.results.file import DAY, ResultFile
from tracegrade_collector.results.table import Results
from tracegrade_collector.results.vocabulary import Vocabulary
from tracegrade_collector.settings import Settings
from tracegrade_collector.store import Unavailable
from tracegrade_collector.store.feed import Feed, Parcel, Positions, Stream, open_feed
from tracegrade_collector.telemetry.logs import log, warn_rarely


def read_results(
    settings: Settings, *, service: str | None = None, since: float = 0, until: float = math.inf
) -> Results:
    """The traces of that time, in epoch seconds. Empty if nothing was ever stored."""
    oldest_rationale = time.time() - settings.rationale_days * DAY
    with _opened(settings) as feed:
        batches = (
            each for each in _batches(settings, feed, since) if not each.rationales or each.time > oldest_rationale
        )
        return Results.of(batches, service, since, until)


def write_results(
    settings: Settings, *, rows: Sequence[Row] = (), labels: Sequence[Label] = (), draws: Sequence[Draw] = ()
) -> None:
    with _opened(settings) as feed:
        if not feed.send(parcels_of(batches_of(rows, Vocabulary(), labels=labels, draws=draws), settings), 10):
            raise Unavailable(
                "The topic of results did not take it. Check that it exists, and that you may write to it."
            )
        if not feed.is_shared:
            with contextlib.closing(ResultFile(make_private(settings.data_dir) / feed.file_name, settings)) as file:
                file.add(decoded(feed.receive({})), {})
                file.seal()


def parcels_of(batches: Iterable[Batch], settings: Settings) -> list[Parcel]:
    wanted = (batch for batch in batches if not batch.rationales or settings.rationale_days)
    return [Parcel(_stream_of(batch), encode(batch), len(batch.block or ())) for batch in wanted]


def _stream_of(batch: Batch) -> Stream:
    return Stream.RATIONALES if batch.rationales else Stream.ROOTS if batch.roots else Stream.RESULTS


def decoded(encoded: Iterable[bytes]) -> Iterator[Batch]:
    for data in encoded:
        with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError):
            if (batch := decode(data)).format == FORMAT:
                yield batch
                continue
        warn_rarely("batch", "Some results are left out: they are damaged, or a newer release wrote them.")


def _batches(settings: Settings, feed: Feed, since: float) -> Iterator[Batch]:
    positions: Positions = {}
    if (path := settings.data_dir / feed.file_name).exists():
        with contextlib.closing(ResultFile(path, settings)) as file, file.transaction("DEFERRED"):
            positions = file.positions
            yield from file.batches(since)
            if file.damaged:
                log.warning("%d batches of results in %s are damaged, and are left out.", file.damaged, path)
    yield from decoded(feed.rest(positions, since))


@contextlib.contextmanager
def _opened(settings: Settings) -> Iterator[Feed]:
    try:
        with contextlib.closing(open_feed(settings)) as feed:
            yield feed
    except Unavailable as error:
        raise TracegradeError(str(error)) from None
    except sqlite3.Error as error:
        raise TracegradeError(f"Cannot use the results in {settings.data_dir}: {error}.") from None
