"""The backend and the judge of a chaos run. They keep nothing but the ledger, and misbehave as their `mode` says."""

import math
import random
import re
import threading
import time
from collections import Counter

from tests.chaos.ledger import true_verdict
from tests.chaos.link import SlowLink
from tests.support.backend import Answer, Backend
from tests.support.provider import Provider, Reply, failure, verdict

_REFUSALS = {"busy": Answer(503), "throttle": Answer(429, retry_after=1), "deny": Answer(401), "crash": Answer(500)}
_EXPORT_TIMEOUT = 10
# By a trace's number and a span's position. A 500 does not say that the payload is to blame.
_POISON_EVERY = 2500
_POISON = {(77, 2): Answer(400, "one of these spans is unwelcome"), (1327, 3): Answer(500, "internal error")}
_SLOW_SPANS_A_SECOND = 500
_LIMITED_CALLS_A_SECOND = 3


class ChaosBackend(Backend):
    """It is behind a `link`, and fails every request that holds a poison span of the traces before `poisoned_until`."""

    def __init__(self, ledger, protocol="http"):
        self.mode, self.poisoned_until, self.met = None, 0, Counter()
        self.life = 0  # of the collector: an answer to an earlier one reaches nobody
        self.splitting = []  # when each refused export came, and its slots
        self._ledger, self._one_at_a_time = ledger, threading.Lock()
        super().__init__(protocol)
        self.link = SlowLink(self.port)
        self.url = self.link.url

    def close(self):
        self.stop()
        self.link.close()

    def poison_of(self, number, position):
        return _POISON.get((number % _POISON_EVERY, position)) if number < self.poisoned_until else None

    def _take(self, attempt):
        life, mode, spans = self.life, self.mode, attempt.spans
        self.met[mode] += 1
        if mode in _REFUSALS:
            return _REFUSALS[mode]
        while self.mode == "stall":
            time.sleep(0.02)
        if mode == "slow":
            with self._one_at_a_time:
                done_at = time.monotonic() + len(spans) / _SLOW_SPANS_A_SECOND
                while self.mode == "slow" and time.monotonic() < done_at:
                    time.sleep(0.02)
        if refusal := self.answer(attempt):
            return refusal
        places = ((int.from_bytes(span.trace_id[8:]), int.from_bytes(span.span_id) - 1) for span in spans)
        if refusal := next(filter(None, (self.poison_of(*place) for place in places)), None):
            self.met[f"poison {refusal.status}"] += 1
            self.splitting.append((time.monotonic(), self._ledger.exported(spans, taken=False)))
            return refusal
        # Excused first: the collector may have given up on this export, and sent it again already.
        waited = time.monotonic() - self.link.earliest_start(attempt.at)
        if mode == "reset" or life != self.life or waited > _EXPORT_TIMEOUT - 1:
            self._ledger.excuse(self._ledger.exported(spans, taken=False))
        self._ledger.exported(spans)
        if mode == "reset" and self.protocol == "http":
            raise ConnectionResetError  # stored, but the connection ends with no answer
        return Answer(503 if mode == "reset" else 200)


class ChaosJudge(Provider):
    def __init__(self, ledger, seed):
        super().__init__(delay=0.05, answer=self._reply)
        self.mode, self.met = None, Counter()
        self._ledger, self._random = ledger, random.Random(seed)
        self._admitted_at = -math.inf

    def _reply(self, call):
        self.calls.clear()
        self.met[self.mode] += 1
        number = int(re.search(r"ticket (\d+)", call.prompt)[1])
        self._ledger.judge_asked(has_room=self.mode in (None, "nonsense"))
        if self.mode == "hang":
            return Reply(delay=3600)
        if self.mode == "throttle" or (self.mode == "limit" and not self._admits()):
            return failure(429, retry_after=self._random.choice([None, 1]))
        if self.mode == "nonsense":
            return self._random.choice(_NONSENSE)
        self._ledger.paid(number)
        return verdict(true_verdict(number))

    def _admits(self):
        if time.monotonic() - self._admitted_at < 1 / _LIMITED_CALLS_A_SECOND:
            return False
        self._admitted_at = time.monotonic()
        return True


_NONSENSE = [
    Reply(""),
    Reply("Yes, no, who can say?"),
    Reply('{"rationale": "It is fine.", "result": "ye', finish="length"),
    Reply('{"rationale": "yes", "result": "maybe"}'),
    Reply('{"rationale": "yes", "result": null}'),
    Reply("", refusal="I cannot judge that."),
    Reply(body=b"<html>yes</html>"),
    Reply(body={"choices": []}),
    Reply(disconnect=True),
]
