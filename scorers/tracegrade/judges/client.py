"""Asks a chat model one question: from the cache if it can, and otherwise within the provider's limits.

Everything here runs on the background loop.
"""

import asyncio
import random
import time
from collections.abc import Mapping
from hashlib import blake2b
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from tracegrade.errors import Skip
from tracegrade.judges import failures
from tracegrade.judges.apis import Completion, Rejected, api_for
from tracegrade.judges.background import shared
from tracegrade.judges.cache import VerdictCache
from tracegrade.judges.failures import JudgeError
from tracegrade.judges.flow import Concurrency, Health
from tracegrade.judges.prompt import SYSTEM, Prompt, Question, content_size, render
from tracegrade.judges.providers import PROVIDERS, Endpoint, ModelName
from tracegrade.judges.quirks import CACHE_MARKS, Quirks, blamed, without
from tracegrade.judges.rate import Pace
from tracegrade.judges.reply import read_reply
from tracegrade.judges.settings import Settings
from tracegrade.judges.verdict import Verdict
from tracegrade.judges.warming import Prefixes
from tracegrade.scoring.usage import ModelCall, record_call

ATTEMPTS = 5
FIRST_BACKOFF = 0.25
LONGEST_RETRY_AFTER = 60
LONGEST_REQUEST = 600
SMALLEST_CONTENT = 500


class Target(NamedTuple):
    """Whom a judge asks, and how."""

    name: ModelName
    endpoint: Endpoint
    params: Mapping[str, Any]
    headers: Mapping[str, str]
    judge: str
    seconds: float | None
    settings: Settings
    data: Path


class _Model:
    """What is known about one model at one address."""

    def __init__(self, endpoint: Endpoint, name: ModelName) -> None:
        self.health = Health(str(name))
        self.quirks = Quirks()
        self.prefixes = Prefixes()
        self.pending: dict[bytes, asyncio.Future[Verdict | JudgeError | None]] = {}


def max_chars(name: ModelName | None, settings: Settings) -> int:
    return settings.max_chars or PROVIDERS.get(name.provider if name else "", PROVIDERS["openai"]).max_chars


async def ask(target: Target, question: Question) -> Verdict:
    """Raises `JudgeError`, or `Skip` if the user's rate limit leaves no turn in time."""
    _suppress_instrumentation()
    call = _Call(target, question)
    try:
        async with asyncio.timeout(target.seconds):
            return await call.verdict()
    except TimeoutError:
        pass
    raise call.out_of_time()


class _Call:
    def __init__(self, target: Target, question: Question) -> None:
        self.target, self.question, self.uri = target, question, str(target.name)
        self.model = shared(_Model, target.endpoint, target.name)
        self.max_chars = max_chars(target.name, target.settings)
        self.prompt: Prompt = render(question, self.max_chars)
        self.schema = msgspec.json.encode(question.result.schema)
        self.stage = "queued"
        self.probe = False
        self.last_problem: JudgeError | None = None

    async def verdict(self) -> Verdict:
        key = self._key()
        cache = shared(VerdictCache, self.target.data, self.target.settings.cache_days)
        while twin := self.model.pending.get(key):
            theirs = await asyncio.shield(twin)
            if isinstance(theirs, JudgeError):
                raise theirs.copy()
            if theirs is not None:
                return Verdict.restored(theirs.stored())
        if stored := cache.get(key):
            return Verdict.restored(stored)

        outcome: Verdict | JudgeError | None = None
        self.model.pending[key] = asyncio.get_running_loop().create_future()
        try:
            async with self.model.prefixes.turn(self.prompt, self.schema):
                outcome = await self._from_model()
            cache.put(key, outcome.stored())
            return outcome
        except JudgeError as error:
            self.model.health.report(outcome := error)
            raise
        finally:
            self.model.pending.pop(key).set_result(outcome)

    def out_of_time(self) -> Exception:
        if self.stage == "paced" and self.last_problem is None:
            return Skip("over TRACEGRADE_JUDGE_RATE_LIMITS: the call got no turn within its time limit", "rate_limit")
        error = JudgeError(
            f"{self.uri} timed out after {self.target.seconds:.3g} s"
            f"{'' if self.stage == 'sent' else ', while the call waited for its turn'}. Raise the scorer's `timeout`, "
            f"or TRACEGRADE_SCORER_TIMEOUT_SECONDS.{f' Before that, {self.last_problem}' if self.last_problem else ''}",
            failures.TIMEOUT,
        )
        if self.stage == "sent":
            self.model.health.failed(error, probe=self.probe)
        return error

    def _key(self) -> bytes:
        target = self.target
        # Judges that sample on purpose, such as an ensemble's members, each want a draw of their own.
        draw = target.judge if target.params.get("temperature") else None
        setup = msgspec.json.encode(
            [target.endpoint.url, self.uri, target.params, target.headers, draw], order="sorted"
        )
        return blake2b(b"".join([setup, self.schema, SYSTEM.encode(), self.prompt.text.encode()])).digest()[:20]

    async def _from_model(self) -> Verdict:
        api, quirks, result = api_for(self.target.endpoint), self.model.quirks, self.question.result
        refused = quirks.refused(result, api.format_field)
        attempt = 0
        while True:
            body = api.body(self.target.name.model, self.prompt, result, mark_cache=CACHE_MARKS not in refused)
            body = without(body | dict(self.target.params), refused)
            try:
                completion = await self._attempt(body)
            except Rejected as problem:
                if problem.code == failures.TOO_LONG and self._shorten():
                    continue
                if (name := blamed(problem, body, api.format_field)) and name not in refused:
                    refused.add(name)
                    continue
                attempt += 1
                delay = self._retry_delay(problem, attempt)
                if delay is None:
                    raise problem.copy() from None
                self.last_problem = problem
                await asyncio.sleep(delay)
            else:
                quirks.learn(refused, result, api.format_field)
                return self._read(completion)

    async def _attempt(self, body: dict[str, Any]) -> Completion:
        target = self.target
        provider = target.name.provider
        slots = shared(_slots, provider, target.endpoint.url, target.settings.concurrency)
        self.stage = "queued"
        async with slots, self.model.health.admitted() as self.probe:
            if per_minute := target.settings.rate_limits.get(provider):
                self.stage = "paced"
                await shared(Pace, target.data, provider, per_minute).wait()
            self.stage = "sent"
            # Half of a long time limit, so that a connection that hangs leaves time for another.
            seconds = max(target.seconds / 2, 60) if target.seconds else LONGEST_REQUEST
            usage, started = ModelCall(self.uri, ok=False), time.monotonic()
            try:
                completion = await api_for(target.endpoint).send(self.uri, body, target.headers, seconds)
                usage = ModelCall(self.uri, *completion[2:])
            except Rejected as problem:
                self.stage = "queued"
                if problem.retry and (problem.status in (429, 503, 529) or problem.code == failures.TIMEOUT):
                    slots.overloaded()
                elif self.probe and not problem.retry and problem.code != failures.QUOTA:
                    self.model.health.answered()  # it is up, and objects to this request only
                raise
            finally:
                usage.seconds = time.monotonic() - started
                record_call(usage)
            slots.succeeded()
            self.model.health.answered()
            return completion

    def _retry_delay(self, problem: Rejected, attempt: int) -> float | None:
        """None to give up."""
        health, asked = self.model.health, problem.retry_after or 0
        if not problem.retry:
            if problem.code == failures.QUOTA:
                health.failed(problem)
            return None
        if asked > LONGEST_RETRY_AFTER:
            health.failed(problem, pause=min(asked, 3600))
            return None
        health.hold_off(asked)
        if self.probe or attempt == ATTEMPTS:
            health.failed(problem, probe=self.probe)
            return None
        if problem.retry_after is not None:
            return asked * random.uniform(1, 1.25)
        return FIRST_BACKOFF * 2.0 ** (attempt - 1) * random.uniform(0.5, 1)

    def _shorten(self) -> bool:
        # Not remembered: the refusal is free, and one trace dense in tokens must not get the others cut.
        self.max_chars = int(min(self.max_chars, content_size(self.question)) * 0.6)
        if self.max_chars < SMALLEST_CONTENT:
            return False
        self.prompt = render(self.question, self.max_chars)
        return True

    def _read(self, completion: Completion) -> Verdict:
        text, stop = completion[:2]
        if stop in ("refusal", "content_filter"):
            raise JudgeError(f"{self.uri} refused to judge this content ({stop}).", failures.REFUSED, text)
        if stop is not None:
            message = f"The reply of {self.uri} was cut off ({stop}). Allow it more tokens in inference_params."
            raise JudgeError(message, failures.BAD_REPLY, text)
        value, rationale = read_reply(text, self.question, self.uri)
        return Verdict(value, rationale, self.prompt.cut, *completion[2:])


def _slots(provider: str, url: str, ceiling: int) -> Concurrency:
    return Concurrency(ceiling)


def _suppress_instrumentation() -> None:
    """For this task only. Its context is empty too, so no gateway files the call under the caller's trace."""
    from opentelemetry import context

    # Instrumentations look for the API's own key, and older ones for its plain name.
    keys = (context._SUPPRESS_INSTRUMENTATION_KEY, "suppress_instrumentation")
    context.attach(context.Context(dict.fromkeys(keys, True)))
