"""Asks a chat model one question: from the cache if it can, and otherwise within the provider's limits.

Everything here runs on the background loop.
"""

import asyncio
import math
import random
import re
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
from tracegrade.judges.quirks import CACHE_MARKS, Quirks, without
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
ROOM_FOR_CONTENT = 0.8  # of a window; the rest is for the task and the reply
BYTES_A_TOKEN = 4
_TOKEN_COUNT = re.compile(r"\b[1-9]\d{2,7}(?= (?:input )?tokens| maximum)")


class Target(NamedTuple):
    """Whom a judge asks, and how."""

    name: ModelName
    endpoint: Endpoint
    params: Mapping[str, Any]
    headers: Mapping[str, str]
    judge: str
    limit: float | None  # in seconds
    started: float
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
        # Just inside the runner's limit, so that a provider that hangs is named, and counted as failing.
        seconds = target.limit and target.limit - min(target.limit * 0.05, 0.5) - (time.monotonic() - target.started)
        async with asyncio.timeout(seconds):
            return await call.verdict()
    except TimeoutError:
        pass
    raise call.out_of_time()


class _Call:
    def __init__(self, target: Target, question: Question) -> None:
        self.target, self.question, self.uri = target, question, str(target.name)
        self.model = shared(_Model, target.endpoint, target.name)
        self.slots = shared(_slots, target.name.provider, target.endpoint.url, target.settings.concurrency)
        self.max_chars = max_chars(target.name, target.settings)
        self.prompt: Prompt = render(question, self.max_chars)
        self.schema = msgspec.json.encode(question.result.schema)
        self.stage = "queued"
        self.sent_at = 0.0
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
        # A call that spent most of its time in our own queue says nothing about the provider.
        hung = self.stage == "sent" and time.monotonic() - self.sent_at > (self.target.limit or 0) / 2
        error = JudgeError(
            f"{self.uri} timed out after {self.target.limit:g} s{'' if hung else ', mostly spent waiting for a turn'}. "
            "Raise the scorer's `timeout`, or TRACEGRADE_SCORER_TIMEOUT_SECONDS."
            f"{f' Before that, {self.last_problem}' if self.last_problem else ''}",
            failures.TIMEOUT,
        )
        if hung:
            self.slots.overloaded()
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
                if problem.code == failures.TOO_LONG and self._shorten(problem):
                    continue
                if (name := quirks.blamed(problem, body, refused, api.format_field)) and name not in refused:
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
        self.stage, queued_at = "queued", time.monotonic()
        async with self.slots, self.model.health.admitted(queued_at) as self.probe:
            if per_minute := target.settings.rate_limits.get(provider):
                self.stage = "paced"
                await shared(Pace, target.data, provider, per_minute).wait()
            self.stage = "sent"
            seconds = target.limit or LONGEST_REQUEST
            usage, self.sent_at = ModelCall(self.uri, ok=False), time.monotonic()
            try:
                completion = await api_for(target.endpoint).send(self.uri, body, target.headers, seconds)
                completion = self._counted(completion)
                usage = ModelCall(self.uri, completion.input_tokens, completion.output_tokens, completion.cached_tokens)
            except Rejected as problem:
                self.stage = "queued"
                if problem.retry and problem.status in (429, 503, 529):
                    self.slots.overloaded()
                elif self.probe and not problem.retry and problem.code != failures.QUOTA:
                    self.model.health.answered()  # it is up, and objects to this request only
                raise
            finally:
                usage.seconds = time.monotonic() - self.sent_at
                record_call(usage)
            self.slots.succeeded()
            self.model.health.answered()
            return completion

    def _counted(self, completion: Completion) -> Completion:
        """A server that reports no usage must not be free of the budget."""
        if completion.input_tokens or completion.output_tokens:
            return completion
        sent, written = (
            math.ceil(len(text.encode(errors="replace")) / BYTES_A_TOKEN)
            for text in (SYSTEM + self.prompt.text, completion.text)
        )
        return completion._replace(input_tokens=sent, output_tokens=written, estimated=True)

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

    def _shorten(self, problem: Rejected) -> bool:
        # Not remembered: the refusal is free, and one trace dense in tokens must not get the others cut.
        counts = sorted({int(count) for count in _TOKEN_COUNT.findall(problem.said)})
        fits = counts[-2] / counts[-1] if len(counts) > 1 else 0.75  # the window and the prompt, if it says
        self.max_chars = int(min(self.max_chars, content_size(self.question)) * ROOM_FOR_CONTENT * fits)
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
