"""The backend and the judge of a chaos run. They keep nothing but the ledger, and misbehave as their `mode` says."""

import random
import re
import time
from collections import Counter

from tests.chaos.ledger import true_verdict
from tests.support.backend import Answer, Backend
from tests.support.provider import Provider, Reply, failure, verdict

_REFUSALS = {"busy": Answer(503), "throttle": Answer(429, retry_after=1), "deny": Answer(401), "crash": Answer(500)}
_EXPORT_TIMEOUT = 10


def is_poison(number, position):
    return position == 2 and number % 2500 == 77


class ChaosBackend(Backend):
    """While it is `picky`, it refuses a few spans for good."""

    def __init__(self, ledger, protocol="http"):
        self.mode, self.picky, self.met = None, False, Counter()
        self.life = 0  # of the collector: an answer to an earlier one reaches nobody
        self.splitting = []  # when each refused export came, and its slots
        self._ledger = ledger
        super().__init__(protocol)

    def _take(self, attempt):
        life, mode, spans = self.life, self.mode, attempt.spans
        self.met[mode] += 1
        if mode in _REFUSALS:
            return _REFUSALS[mode]
        while self.mode == "stall":
            time.sleep(0.02)
        if refusal := self.answer(attempt):
            return refusal
        places = ((int.from_bytes(span.trace_id[8:]), int.from_bytes(span.span_id) - 1) for span in spans)
        if self.picky and any(is_poison(*place) for place in places):
            self.splitting.append((time.monotonic(), self._ledger.exported(spans, taken=False)))
            return Answer(400, "one of these spans is unwelcome")
        # Excused first: the collector may have given up on this export, and sent it again already.
        if mode == "reset" or life != self.life or time.monotonic() - attempt.at > _EXPORT_TIMEOUT - 1:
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

    def _reply(self, call):
        self.calls.clear()
        self.met[self.mode] += 1
        number = int(re.search(r"ticket (\d+)", call.prompt)[1])
        if self.mode == "hang":
            return Reply(delay=3600)
        if self.mode == "throttle":
            return failure(429, retry_after=self._random.choice([None, 1]))
        if self.mode == "nonsense":
            return self._random.choice(_NONSENSE)
        self._ledger.paid(number)
        return verdict(true_verdict(number))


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
