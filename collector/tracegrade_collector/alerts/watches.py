"""All that alerts remember. Every replica works it out from the same batches, so any of them can take over."""

from array import array
from collections.abc import Iterator, Sequence
from itertools import compress, groupby

import msgspec

from tracegrade_collector.alerts.watch import Incident, Watch
from tracegrade_collector.results import SERVICE, Verdict
from tracegrade_collector.results.batch import Batch, Notice
from tracegrade_collector.results.frame import Block, Field

Subject = tuple[str, str]  # a service and a scorer
_MAX_WATCHES = 5000
_IDLE_SECONDS = 30 * 86_400
_NEWS_SECONDS = 3600  # after which an incident that nobody was told of, and that is over, is no news
_FAILED = int(Verdict.FAILED)
_IS_VERDICT = bytes(each in (Verdict.PASSED, Verdict.FAILED) for each in range(256))


class Watches(msgspec.Struct):
    """A watch for each service and scorer, and what the webhook was last told of it."""

    watches: dict[Subject, Watch] = {}
    told: dict[Subject, Notice] = {}

    def take(self, batch: Batch, labels: Sequence[str]) -> None:
        for notice in batch.notices:
            told = self.told.get(subject := (notice.service, notice.scorer), notice)
            if (notice.rose_at, notice.ended) >= (told.rose_at, told.ended):
                self.told[subject] = notice
        if batch.block:
            self._take_rows(batch.block, labels, batch.time)

    def _take_rows(self, block: Block, labels: Sequence[str], now: float) -> None:
        columns = {(field, name): (texts, data) for field, name, texts, data in block.columns}

        def texts_of(field: Field, name: str) -> list[str | None]:
            texts, data = columns.get((field, name), ([], bytes(2 * len(block))))
            return list(map([None, *texts].__getitem__, array("H", data)))

        services, values = (
            texts_of(Field.ATTRIBUTE, SERVICE),
            {each: texts_of(Field.ATTRIBUTE, each) for each in labels},
        )
        for scorer, verdicts in [
            (name, data) for (field, name), (_, data) in columns.items() if field is Field.VERDICT
        ]:
            is_sampled, versions = columns[Field.SAMPLED, scorer][1], texts_of(Field.VERSION, scorer)
            counted = [row for row in compress(range(len(block)), verdicts.translate(_IS_VERDICT)) if is_sampled[row]]
            if len(set(services)) > 1:
                counted.sort(key=lambda row: services[row] or "")
            for service, of_service in groupby(counted, services.__getitem__):
                for version, group in groupby(of_service, versions.__getitem__):
                    if service is None or not (watch := self._watch((service, scorer), version)):
                        continue
                    rows = list(group)
                    ids = [block.trace_ids[16 * row : 16 * row + 16] for row in rows if verdicts[row] == _FAILED]
                    its_values = {label: list(map(column.__getitem__, rows)) for label, column in values.items()}
                    watch.add(bytes(map(verdicts.__getitem__, rows)), ids, its_values, version, now)

    def _watch(self, subject: Subject, version: str | None) -> Watch | None:
        if subject not in self.watches and len(self.watches) < _MAX_WATCHES:
            self.watches[subject] = Watch(version)
        return self.watches.get(subject)

    def tick(self, now: float) -> None:
        for subject, watch in list(self.watches.items()):
            watch.tick(now)
            if now - watch.seen_at > _IDLE_SECONDS:
                del self.watches[subject]
                self.told.pop(subject, None)

    def news(self, now: float) -> Iterator[tuple[Notice, Incident]]:
        """What the webhook should be told next of each incident."""
        for subject, watch in self.watches.items():
            if (incident := watch.incident) is None:
                continue
            told = self.told.get(subject)
            if told and not told.ended:
                if incident.ending:
                    yield Notice(*subject, max(incident.rose_at, told.rose_at), ended=True), incident
            elif (not told or incident.rose_at > told.rose_at) and (
                not incident.ending or now - incident.rose_at < _NEWS_SECONDS
            ):
                yield Notice(*subject, incident.rose_at, ended=False), incident
