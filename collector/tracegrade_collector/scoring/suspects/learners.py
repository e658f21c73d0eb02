"""Each scorer's learner, and their place on the disk."""

import time
from zlib import crc32

import msgspec

from tracegrade_collector.scoring.suspects.model import Model, Saved, Vector
from tracegrade_collector.scoring.suspects.quota import Quota
from tracegrade_collector.store.base import Store
from tracegrade_collector.telemetry.logs import log
from tracegrade_collector.telemetry.metrics import Metrics

FORMAT = 1
_KEY = "suspects"
_FIRST_VERDICTS = 5  # so many passes say enough of what is harmless, to look elsewhere
_NEUTRAL_RESULTS = 20


class Learner:
    """Chooses one scorer's suspects, and learns from its verdicts."""

    def __init__(self, scorer: str, saved: Saved | None = None) -> None:
        self.model, self.quota = Model(saved), Quota()
        self.unanswered = 0  # suspects that have no result yet
        self._scorer, self._neutral = scorer, 0

    @property
    def has_learned(self) -> bool:
        return self.model.failures > 0 or self.model.verdicts >= _FIRST_VERDICTS

    @property
    def is_ahead(self) -> bool:
        """Whether the verdicts on their way would change enough of what it knows to be worth waiting for."""
        return self.unanswered >= max(2, (self.model.verdicts + self._neutral) / 10)

    def suspects(self, vector: Vector, luck: float) -> bool:
        return self.quota.takes(self.model.risk(vector) if self.has_learned else 0.0, luck)

    def learn(self, vector: Vector, passed: bool | None) -> None:
        """`passed` is None for a result that neither passes nor fails."""
        if passed is None:
            self._neutral += 1
            if self._neutral == _NEUTRAL_RESULTS and not self.model.verdicts:
                log.warning(
                    "%r neither passes nor fails a trace, so its suspects are random. Give it pass_if.", self._scorer
                )
            return
        stage = self.has_learned, self.model.failures > 0
        self.model.learn(vector, failed=not passed)
        if stage != (self.has_learned, self.model.failures > 0):
            self.quota.forget_ranks()


class _Stored(msgspec.Struct):
    format: int
    checksum: int = 0
    models: bytes = b""  # `_Models`, whose layout the format says


_Models = dict[str, tuple[str, Saved]]  # by scorer, with its version


class Learners:
    """One for each scorer's latest version. They are kept while their scorers are stopped."""

    def __init__(self, store: Store, metrics: Metrics) -> None:
        self._store = store
        self._all: dict[str, tuple[str, Learner]] = {}
        self._saved_at = 0.0
        try:
            self._load(store.recall_state(_KEY))
        except (ValueError, TypeError):
            metrics.damaged["journal",] += 1
            log.warning("What was learned about suspects is damaged, so the learning starts again.")
        self._saved_verdicts = self._verdicts()

    def of(self, scorer: str, version: str) -> Learner:
        if scorer not in self._all or self._all[scorer][0] != version:
            self._all[scorer] = version, Learner(scorer)
        return self._all[scorer][1]

    def save(self, *, at_once: bool = False) -> None:
        """Every second at first, when each verdict counts, and later every minute."""
        if not self._all or (verdicts := self._verdicts()) == self._saved_verdicts:
            return
        fewest = min(count for name, count in verdicts.items() if count != self._saved_verdicts.get(name))
        if at_once or time.monotonic() - self._saved_at > min(1 + fewest / 200, 60):
            self._saved_verdicts, self._saved_at = verdicts, time.monotonic()
            models = msgspec.msgpack.encode({name: (v, each.model.saved()) for name, (v, each) in self._all.items()})
            self._store.save_state(_KEY, msgspec.msgpack.encode(_Stored(FORMAT, crc32(models), models)))

    def _verdicts(self) -> dict[str, int]:
        return {name: learner.model.verdicts for name, (_, learner) in self._all.items()}

    def _load(self, raw: bytes | None) -> None:
        if raw is None:
            return
        stored = msgspec.msgpack.decode(raw, type=_Stored)
        if stored.format != FORMAT:
            message = "What was learned about suspects has format %d, and this release reads %d. It starts again."
            log.warning(message, stored.format, FORMAT)
        elif crc32(stored.models) != stored.checksum:
            raise ValueError
        else:
            models = msgspec.msgpack.decode(stored.models, type=_Models)
            self._all = {name: (version, Learner(name, saved)) for name, (version, saved) in models.items()}
