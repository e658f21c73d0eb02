"""Makes one call to a model: from the cache if it can, and otherwise within the provider's limits.

Everything here runs on the background loop.
"""

import asyncio
import contextlib
import math
import random
import re
import time
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextvars import copy_context
from hashlib import blake2b
from typing import Any, NamedTuple

import msgspec

from tracegrade.environment import current_settings
from tracegrade.judges import failures
from tracegrade.judges.client.apis import Completion, api_for
from tracegrade.judges.client.background import shared
from tracegrade.judges.client.cache import VerdictCache
from tracegrade.judges.client.concurrency import Ceiling, Concurrency
from tracegrade.judges.client.health import Health
from tracegrade.judges.client.prefixes import PrefixCache, caching_of, prefix_hashes
from tracegrade.judges.client.quirks import CACHE_MARKS, Quirks, with_params, without
from tracegrade.judges.client.refusals import Rejected
from tracegrade.judges.failures import JudgeError, NoRoom
from tracegrade.judges.prompts import decisions
from tracegrade.judges.prompts.layout import SYSTEM, Prompt, Question, content_size, render
from tracegrade.judges.prompts.reply import Verdict, is_nearly_json, read_reply
from tracegrade.judges.providers import Endpoint, ModelApi, ModelName
from tracegrade.judges.rate import Pace
from tracegrade.judges.settings import max_chars, rate_limit
from tracegrade.paths import data_dir
from tracegrade.scoring.threads import Progress, progress, queueing
from tracegrade.scoring.usage import ModelCall, record_call

ATTEMPTS = 5
REFUSALS = 12  # of one call while others are answered. Past this, the prompt is the likelier cause
FIRST_BACKOFF = 0.25
LONGEST_RETRY_AFTER = 60
LONGEST_REQUEST = 600
RATE_WINDOW = 120  # a model that has answered within this time, and now says 429, is busy and not broken
SMALLEST_CONTENT = 500
ROOM_FOR_CONTENT = 0.8  # of a window; the rest is for the task and the reply
BYTES_A_TOKEN = 4
_VALID_JSON = "Write strictly valid JSON: double quotes, escaped quotes inside text, no comments and no trailing comma."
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
    api: ModelApi


class Caller:
    """A judge that waits for a call. It is made in the judge's context, where its usage and progress are kept."""

    def __init__(self, target: Target) -> None:
        self.target, self.context = target, copy_context()
        self.progress = progress.get() or Progress(math.inf)
        # A judge inside another scorer has no more time than that scorer has left.
        self.limit = min(target.limit or math.inf, self.progress.deadline - target.started)
        # Just inside the runner's limit, so that a provider that hangs is named, and counted as failing.
        self.deadline = target.started + self.limit - min(self.limit * 0.05, 0.5)


class _Model:
    """What is known about one model at one address, through one API."""

    def __init__(self, endpoint: Endpoint, name: ModelName, api: ModelApi) -> None:
        self.health = Health(str(name))
        self.quirks = Quirks()
        self.prefixes = PrefixCache(name.provider)
        self.pending: dict[bytes, asyncio.Future[Verdict | JudgeError | None]] = {}


async def ask(target: Target, question: Question) -> Verdict:
    return await Call([Caller(target)], question).run()


class Call:
    """One question to a model, with its retries. Its callers share the cost, and it lasts while any has time."""

    is_cached = True

    def __init__(self, callers: Sequence[Caller], question: Question) -> None:
        last = max(callers, key=lambda caller: caller.deadline)
        self.callers, self.limit, self.deadline = callers, last.limit, last.deadline
        self.target = target = last.target
        self.question, self.uri = question, str(target.name)
        self.model = shared(_Model, target.endpoint, target.name, target.api)
        self.health = self.model.health
        ceiling = current_settings().judge_concurrency
        self.slots = shared(_concurrency, target.name, target.api, target.endpoint.url, ceiling)
        self.max_chars = max_chars(target.name, question)
        self.prompt: Prompt = render(question, self.max_chars)
        self.schema = msgspec.json.encode(question.result.schema)
        for caller in callers:
            caller.progress.has_asked = True
        self.stage = "queued"
        self.sent_at = 0.0
        self.probe = False
        self.paid: list[ModelCall] = []
        self.estimated = False
        self.last_problem: JudgeError | None = None

    async def run(self) -> Verdict:
        """Raises `JudgeError`, or `NoRoom` if the model's capacity or the user's rate limit leaves no turn in time."""
        _suppress_instrumentation()
        try:
            async with asyncio.timeout(seconds_until(self.deadline)):
                return await self._verdict()
        except TimeoutError:
            pass
        except JudgeError as error:
            is_busy = error.code == failures.RATE_LIMITED and time.monotonic() - self.health.answered_at < RATE_WINDOW
            if not (is_busy and progress.get()):
                raise
            raise NoRoom(f"over the rate limit of {self.uri}") from None
        raise self._out_of_time()

    async def _verdict(self) -> Verdict:
        key, cache = cache_key(self.target, self.prompt, self.schema), verdict_cache()
        while twin := self.model.pending.get(key):
            theirs = await asyncio.shield(twin)
            if isinstance(theirs, JudgeError):
                raise theirs.copy()
            if theirs is not None:
                return Verdict.restored(theirs.stored())
        if self.is_cached and (stored := cache.get(key)):
            return Verdict.restored(stored)

        outcome: Verdict | JudgeError | None = None
        self.model.pending[key] = asyncio.get_running_loop().create_future()
        try:
            async with self.model.prefixes.turn(self._cached_prefixes(), self.limit / 3, self.paid):
                outcome = await self.from_model()
            if self.is_cached:
                cache.put(key, outcome.stored())
            return outcome
        except JudgeError as error:
            self.health.report(outcome := error)
            raise
        finally:
            self.model.pending.pop(key).set_result(outcome)

    def _cached_prefixes(self) -> list[int]:
        caching = caching_of(*self.target.name)
        if self.target.api == "decisions" or (caching.mark and not self.model.quirks.takes_marks):
            return []
        return prefix_hashes(self.prompt, self.schema, caching.ends(self.prompt))

    def _out_of_time(self) -> Exception:
        if self.stage == "paced" and self.last_problem is None:
            return NoRoom("over TRACEGRADE_JUDGE_RATE_LIMITS: the call got no turn within its time limit")
        # `NoRoom` means "ask again". Outside the collector, that needs proof that the model answers other calls.
        may_work = self.health.answered_at > self.target.started or (progress.get() and not self.last_problem)
        if self.stage != "sent" and may_work:
            return NoRoom(f"over the capacity of {self.uri}: the call got no turn within its time limit")
        # A call that spent most of its time in our own queue says nothing about the provider.
        hung = self.stage == "sent" and time.monotonic() - self.sent_at > self.limit / 2
        error = JudgeError(
            f"{self.uri} timed out after {self.limit:.3g} s{'' if hung else ', mostly spent waiting for a turn'}. "
            "Raise the scorer's `timeout`, or TRACEGRADE_SCORER_TIMEOUT_SECONDS."
            f"{f' Before that, {self.last_problem}' if self.last_problem else ''}",
            failures.TIMEOUT,
        )
        if hung:
            self.slots.timed_out()
            self.health.failed(error, probe=self.probe)
        return error

    async def from_model(self) -> Verdict:
        """Broken JSON is asked for once more. To repair it could invent a verdict."""
        first = await self.completion()
        if first.stop is not None or not is_nearly_json(first.text, self.question):
            return self._read(first)
        # At temperature 0, the same prompt would get the same reply.
        self.prompt = self.prompt._replace(task=f"{self.prompt.task}\n\n{_VALID_JSON}")
        return self._read(await self.completion())

    async def completion(self) -> Completion:
        api, quirks, result = api_for(self.target.endpoint, self.target.api), self.model.quirks, self.question.result
        known = quirks.refused(result, api.format_field)
        refused = set(known)
        attempt, refusals, failed_at = 0, 0, math.inf
        while True:
            body = api.body(self.target.name.model, self.prompt, result, mark_cache=CACHE_MARKS not in refused)
            body = without(with_params(body, self.target.params), refused)
            try:
                completion = await self._attempt(body)
            except Rejected as problem:
                if problem.code == failures.TOO_LONG and self._shorten(problem):
                    continue
                if (name := quirks.blamed(problem, body, refused, api.format_field)) and name not in refused:
                    refused.add(name)
                    continue
                # Being refused while others are answered is waiting one's turn, not failing.
                refusals += 1
                others_served = _is_overload(problem) and self.health.answered_at > failed_at and refusals < REFUSALS
                attempt, failed_at = 1 if others_served else attempt + 1, time.monotonic()
                delay = self._retry_delay(problem, attempt)
                if delay is None:
                    raise problem.copy() from None
                self.last_problem = problem
                with self._queueing() if _is_overload(problem) else contextlib.nullcontext():
                    await asyncio.sleep(delay)
            else:
                quirks.learn(known, refused, result, api.format_field)
                return completion

    @contextlib.asynccontextmanager
    async def _turn(self) -> AsyncIterator[None]:
        """Wait until the request may go. Raises TimeoutError once a reply could no longer come in time."""
        slots, queued_at = self.slots, time.monotonic()
        needed = min(1.5 * slots.latency or self.limit / 4, self.limit / 2) if self.limit < math.inf else 0
        async with contextlib.AsyncExitStack() as held:
            with self._queueing():
                async with asyncio.timeout(seconds_until(self.deadline - needed)):
                    while not await self._gets_through(held, queued_at):
                        await held.aclose()
            if time.monotonic() > self.deadline - needed:
                raise TimeoutError
            yield

    @contextlib.contextmanager
    def _queueing(self) -> Iterator[None]:
        with contextlib.ExitStack() as waits:
            for caller in self.callers:
                caller.context.run(waits.enter_context, queueing())
            yield

    def _count_accepted(self, change: int) -> None:
        for caller in self.callers:
            caller.progress.accepted += change

    async def _gets_through(self, held: contextlib.AsyncExitStack, queued_at: float) -> bool:
        """Pass each gate in turn. False if an earlier one has shut meanwhile."""
        target, slots = self.target, self.slots
        self.stage = "queued"
        await slots.acquire()
        held.callback(slots.release)
        self.probe = await held.enter_async_context(self.health.admitted(queued_at))
        while (early := slots.early_by()) > 0:
            await asyncio.sleep(early)
        if not self.probe and (slots.is_over_limit or self.health.holds_back):
            return False
        if per_minute := rate_limit(target.name):
            self.stage = "paced"
            await shared(Pace, data_dir(), target.name.provider, per_minute).wait()
        return True

    async def _attempt(self, body: dict[str, Any]) -> Completion:
        slots = self.slots
        async with self._turn():
            sent = slots.send()
            try:
                completion = await self._send(body)
            except Rejected as problem:
                self.stage = "queued"
                self._count_accepted(-1)
                if _is_overload(problem):
                    slots.refused(sent, problem.retry_after or 0)
                elif self.probe and not problem.retry and problem.code != failures.QUOTA:
                    self.health.answered()  # it is up, and objects to this request only
                raise
            slots.answered(sent, min(self.limit, LONGEST_REQUEST))
            self.health.answered()
            return completion

    async def _send(self, body: dict[str, Any]) -> Completion:
        target = self.target
        self.stage, self.sent_at = "sent", time.monotonic()
        self._count_accepted(1)
        usage = ModelCall(self.uri, ok=False)
        try:
            seconds = target.limit or LONGEST_REQUEST
            completion = await api_for(target.endpoint, target.api).send(self.uri, body, target.headers, seconds)
            usage = completion.usage
            if not (usage.input_tokens or usage.output_tokens):  # a silent server must not be free of the budget
                usage.input_tokens = estimated_tokens(SYSTEM + self.prompt.text)
                usage.output_tokens = estimated_tokens(completion.text)
                self.estimated = True
            self.paid.append(usage)
            return completion
        except asyncio.CancelledError:
            usage.input_tokens = estimated_tokens(SYSTEM + self.prompt.text)  # it is billed all the same
            raise
        finally:
            self.slots.in_flight -= 1
            usage.seconds = time.monotonic() - self.sent_at
            for index, caller in enumerate(self.callers):
                caller.context.run(record_call, usage.share(index, len(self.callers)))

    def _retry_delay(self, problem: Rejected, attempt: int) -> float | None:
        """The seconds until the next attempt, or None to give up."""
        health, asked = self.health, problem.retry_after or 0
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
        if _is_overload(problem) and not self.slots.in_flight:
            health.hold_off(FIRST_BACKOFF)  # the model takes no call at all, so queued calls wait too
        return FIRST_BACKOFF * 2.0 ** (attempt - 1) * random.uniform(0.5, 1)

    def _shorten(self, problem: Rejected) -> bool:
        # The smaller size is for this call only: a refusal is free, and other traces may take fewer tokens a character.
        counts = sorted({int(count) for count in _TOKEN_COUNT.findall(problem.said)})
        fits = counts[-2] / counts[-1] if len(counts) > 1 else 0.75  # the two largest are window and prompt
        self.max_chars = int(min(self.max_chars, content_size(self.question)) * ROOM_FOR_CONTENT * fits)
        if self.max_chars < SMALLEST_CONTENT:
            return False
        self.prompt = render(self.question, self.max_chars)
        return True

    def _read(self, completion: Completion) -> Verdict:
        text, stop = completion.text, completion.stop
        if stop in ("refusal", "content_filter"):
            raise JudgeError(f"{self.uri} refused to judge this content ({stop}).", failures.REFUSED, text)
        if stop is not None:
            message = f"The reply of {self.uri} was cut off ({stop}). Allow it more tokens in inference_params."
            raise JudgeError(message, failures.BAD_REPLY, text)
        value, rationale = read_reply(text, self.question, self.uri)
        return Verdict(value, rationale, self.prompt.cut, self.paid, self.estimated)


def verdict_cache() -> VerdictCache:
    return shared(VerdictCache, data_dir(), current_settings().judge_cache_days)


def cache_key(target: Target, prompt: Prompt, schema: bytes) -> bytes:
    # Judges that sample on purpose, such as an ensemble's members, each want a draw of their own.
    draw = target.judge if target.params.get("temperature") else None
    setup = [target.endpoint.url, str(target.name), target.params, target.headers, draw]
    system = SYSTEM if target.api == "chat" else decisions.SYSTEM
    parts = [msgspec.json.encode(setup, order="sorted"), schema, system.encode(), prompt.text.encode()]
    return blake2b(b"".join(parts)).digest()[:20]


def _concurrency(name: ModelName, api: ModelApi, url: str, ceiling: int) -> Concurrency:
    return Concurrency(shared(_ceiling, name.provider, url, ceiling))


def _ceiling(provider: str, url: str, size: int) -> Ceiling:
    return Ceiling(size)


def estimated_tokens(text: str) -> int:
    return math.ceil(len(text.encode(errors="replace")) / BYTES_A_TOKEN)


def _is_overload(problem: Rejected) -> bool:
    return problem.retry and problem.status in (429, 503, 529)


def seconds_until(deadline: float) -> float | None:
    return deadline - time.monotonic() if deadline < math.inf else None


def _suppress_instrumentation() -> None:
    """Give this task an empty context in which nothing is traced, so the call never joins the caller's trace."""
    from opentelemetry import context

    # Instrumentations look for the API's own key, and older ones for its plain name.
    keys = (context._SUPPRESS_INSTRUMENTATION_KEY, "suppress_instrumentation")
    context.attach(context.Context(dict.fromkeys(keys, True)))
