"""Follows the group's results, shows the state as a metric, and tells the webhook if this replica leads."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass

import msgspec
from pydantic import SecretStr

from tracegrade_collector.alerts.watch import Incident
from tracegrade_collector.alerts.watches import Subject, Watches
from tracegrade_collector.results.batch import FORMAT, Batch, Notice
from tracegrade_collector.results.file import ResultFile
from tracegrade_collector.results.keeper import Keeper
from tracegrade_collector.settings import Settings
from tracegrade_collector.store import Unavailable
from tracegrade_collector.telemetry.logs import log, warn_rarely
from tracegrade_collector.telemetry.metrics import Labels, Metrics

_POLL_SECONDS, _SAVE_SECONDS = 0.25, 1
_FIRST_PAUSE, _LONGEST_PAUSE = 1, 60
_RECENT_ROWS, _RECENT_BATCHES = 100_000, 1500  # in which a slice is looked for


@dataclass
class _Post:
    notice: Notice
    message: dict[str, object]
    due: float = 0.0
    pause: float = _FIRST_PAUSE


class Alerts:
    """`leads` says whether this is the one replica of its group that posts."""

    def __init__(self, settings: Settings, keeper: Keeper, metrics: Metrics, leads: Callable[[], bool]) -> None:
        self._settings, self._keeper, self._metrics, self._leads = settings, keeper, metrics, leads
        self._watches = Watches()
        self._posts: dict[Subject, _Post] = {}  # that the webhook has yet to take
        self._save_at: float | None = None
        keeper.follower = self
        description = "1 while a scorer fails more often than it did, on a service or on one value of a label."
        metrics.gauge("quality_dropped", description, self._firing, "scorer", "service", *metrics.extra_labels)

    # The keeper's `Follower`

    def restore(self, state: bytes) -> None:
        try:
            self._watches = msgspec.msgpack.decode(state, type=Watches)
        except (msgspec.DecodeError, UnicodeDecodeError):
            log.warning("The stored state of alerts is damaged, so their baselines are learned again.")

    def take(self, batch: Batch) -> None:
        if batch.block or batch.notices:
            self._watches.take(batch, self._settings.metric_labels)
            self._save_at = 0 if batch.notices else self._save_at
            if self._save_at is None:
                self._save_at = time.monotonic() + _SAVE_SECONDS

    def state(self, *, is_last: bool) -> bytes | None:
        if self._save_at is None or (time.monotonic() < self._save_at and not is_last):
            return None
        self._save_at = None
        return msgspec.msgpack.encode(self._watches)

    def _firing(self) -> dict[Labels, float]:
        labels, bounded = self._settings.metric_labels, self._metrics.bounded
        names = dict(zip(labels, self._metrics.extra_labels, strict=True))
        found: dict[Labels, float] = {}
        for (service, scorer), watch in self._watches.watches.items():
            for (label, value), is_firing in watch.firing().items():
                values = (bounded(names[each], value) if each == label else "" for each in labels)
                series = scorer, bounded("service", service), *values
                found[series] = max(found.get(series, 0), is_firing)
        return found

    # The webhook

    async def run(self) -> None:
        while self._keeper.is_on:
            await asyncio.sleep(_POLL_SECONDS if self._settings.alert_webhook else 60)
            if not self._keeper.behind:
                self._watches.tick(time.time())
            if (address := self._settings.alert_webhook) and self._leads() and self._due():
                # The replica that led before may have posted it a moment ago.
                is_sure = await self._keeper.catch_up()
                for notice, incident in self._due() if is_sure and self._leads() else ():
                    await self._tell(address, notice, incident)

    def _due(self) -> list[tuple[Notice, Incident]]:
        now = time.monotonic()
        news = self._watches.news(time.time())
        return [each for each in news if not (post := self._post_of(each[0])) or post.due <= now]

    def _post_of(self, notice: Notice) -> _Post | None:
        post = self._posts.get((notice.service, notice.scorer))
        return post if post and post.notice == notice else None

    async def _tell(self, address: SecretStr, notice: Notice, incident: Incident) -> None:
        from tracegrade_collector.alerts import webhook

        subject = notice.service, notice.scorer
        post = self._posts[subject] = self._post_of(notice) or _Post(notice, await self._message(notice, incident))
        if cause := await webhook.post(address, post.message):
            self._metrics.alert_posts["failed",] += 1
            warn_rarely("webhook", "Cannot post an alert to TRACEGRADE_ALERT_WEBHOOK: %s. Trying again.", cause)
            post.due, post.pause = time.monotonic() + post.pause, min(2 * post.pause, _LONGEST_PAUSE)
            return
        self._metrics.alert_posts["delivered",] += 1
        del self._posts[subject]
        self.take(Batch(time.time(), FORMAT, notices=[notice]))
        self._keeper.note_notice(notice)

    async def _message(self, notice: Notice, incident: Incident) -> dict[str, object]:
        from tracegrade_collector.alerts import messages

        if notice.ended:
            return messages.end(notice, incident)
        recent: list[Batch] = []
        with contextlib.suppress(Unavailable):
            recent = await self._keeper.with_file(_recent)
        verdicts = self._watches.watches[notice.service, notice.scorer].seen - incident.began
        return await asyncio.to_thread(messages.rise, notice, incident, recent, verdicts)


def _recent(file: ResultFile) -> list[Batch]:
    batches, rows = [], 0
    for batch in file.last_rows():
        batches.append(batch)
        rows += len(batch.block or ())
        if rows >= _RECENT_ROWS or len(batches) >= _RECENT_BATCHES:
            break
    return batches[::-1]
