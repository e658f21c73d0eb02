"""Puts the questions of all judges that start together, on one subject and one decision model, in one request.

The request is an ordinary `Call`, with its limits and retries. Verdicts are cached one by one, since a replay may find
a judge in other company.
"""

import asyncio
from collections.abc import Hashable, Sequence
from itertools import islice
from typing import NamedTuple

import msgspec

from tracegrade.errors import Skip
from tracegrade.judges import failures
from tracegrade.judges.client import background
from tracegrade.judges.client.call import Call, Caller, Target, cache_key, seconds_until, verdict_cache
from tracegrade.judges.failures import JudgeError, NoRoom
from tracegrade.judges.prompts.decisions import in_requests, merged, read_answers, width
from tracegrade.judges.prompts.layout import Question, is_whole, render
from tracegrade.judges.prompts.reply import Verdict
from tracegrade.judges.settings import max_chars

# Turns of the event loop with no newcomer, after which a request goes. They are turns and not milliseconds, so that a
# busy machine never splits a request, and an idle one never waits. Each scorer around a judge delays it by a few.
_QUIET_TURNS = 12
_Outcome = Verdict | JudgeError | Skip


class _Ask(NamedTuple):
    caller: Caller
    question: Question


class _Gathering:
    """The judges that will share a request. It lives on their event loop."""

    def __init__(self, key: Hashable) -> None:
        self.asks: list[_Ask] = []
        self.waiting = 0
        self.outcomes = asyncio.create_task(self._send(key))
        self.outcomes.add_done_callback(lambda _: self._close(key))

    async def _send(self, key: Hashable) -> list[_Outcome]:
        count = 0
        while count < len(self.asks):
            count = len(self.asks)
            for _ in range(_QUIET_TURNS):
                await asyncio.sleep(0)
        self._close(key)
        return await asyncio.wrap_future(background.submit(_decide(self.asks)))

    def _close(self, key: Hashable) -> None:
        if _open.get(key) is self:
            del _open[key]


_open: dict[Hashable, _Gathering] = {}


async def ask_in_company(target: Target, questions: Sequence[Question], subject: Hashable) -> list[Verdict]:
    """On the caller's event loop. Raises as `ask` does."""
    setup = msgspec.json.encode([target.params, target.headers], order="sorted")
    key = asyncio.get_running_loop(), subject, target.name, target.endpoint, setup
    gathering = _open[key] = _open.get(key) or _Gathering(key)
    caller, first = Caller(target), len(gathering.asks)
    gathering.asks += [_Ask(caller, question) for question in questions]
    gathering.waiting += 1
    try:
        await asyncio.wait([gathering.outcomes], timeout=seconds_until(caller.deadline))
        if not gathering.outcomes.done() and any(ask.caller.limit > caller.limit + 0.1 for ask in gathering.asks):
            raise _out_of_time(caller)  # the request goes on for those that have longer
        await asyncio.wait([gathering.outcomes])
        return _verdicts(gathering.outcomes.result()[first : first + len(questions)])
    finally:
        gathering.waiting -= 1
        if not gathering.waiting:
            gathering.outcomes.cancel()


async def ask_alone(target: Target, questions: Sequence[Question]) -> list[Verdict]:
    """On the background loop, for a caller that blocks its thread."""
    caller = Caller(target)
    return _verdicts(await _decide([_Ask(caller, question) for question in questions]))


def _verdicts(outcomes: Sequence[_Outcome]) -> list[Verdict]:
    for outcome in outcomes:
        if isinstance(outcome, JudgeError):
            raise outcome.copy()
        if isinstance(outcome, Skip):
            raise type(outcome)(outcome.reason, outcome.code)
    return [outcome for outcome in outcomes if isinstance(outcome, Verdict)]


def _out_of_time(caller: Caller) -> Exception:
    name = caller.target.name
    if not caller.progress.accepted:
        return NoRoom(f"over the capacity of {name}: the call got no turn within its time limit")
    return JudgeError(f"{name} timed out after {caller.limit:.3g} s. Raise the scorer's `timeout`.", failures.TIMEOUT)


async def _decide(asks: Sequence[_Ask]) -> list[_Outcome]:
    cache, limit = verdict_cache(), max_chars(asks[0].caller.target.name)
    outcomes: dict[int, _Outcome] = {}
    wanted: list[tuple[int, bytes]] = []
    for index, (caller, question) in enumerate(asks):
        try:
            key = cache_key(caller.target, render(question, limit), msgspec.json.encode(question.result.schema))
        except Skip as skip:
            outcomes[index] = skip
            continue
        if stored := cache.get(key):
            outcomes[index] = Verdict.restored(stored)
        else:
            wanted.append((index, key))

    async def request(part: Sequence[tuple[int, bytes]]) -> None:
        for (index, key), outcome in zip(part, await _request([asks[index] for index, _ in part]), strict=True):
            outcomes[index] = outcome
            if isinstance(outcome, Verdict):
                cache.put(key, outcome.stored())

    await asyncio.gather(*(request(wanted[part]) for part in in_requests([asks[i].question for i, _ in wanted])))
    return [outcomes[index] for index in range(len(asks))]


async def _request(asks: Sequence[_Ask]) -> list[_Outcome]:
    callers = list(dict.fromkeys(ask.caller for ask in asks))
    try:
        call = _DecisionCall(callers, merged([ask.question for ask in asks]))
        whole = await call.run()
    except (JudgeError, Skip) as error:
        return [error] * len(asks)
    paid = {caller: [one.share(n, len(callers)) for one in whole.calls] for n, caller in enumerate(callers)}
    answers = iter(whole.value)
    outcomes: list[_Outcome] = []
    for caller, question in asks:
        try:
            verdict = read_answers(list(islice(answers, width(question))), question, call.uri)
        except JudgeError as error:
            call.health.report(error)
            outcomes.append(error)
            continue
        verdict.cut = whole.cut if whole.cut and not is_whole(question, call.prompt) else 0
        verdict.calls, verdict.estimated, verdict.reused = paid.pop(caller, ()), whole.estimated, whole.reused
        outcomes.append(verdict)
    return outcomes


class _DecisionCall(Call):
    """Its verdict's value is the list of answers, as they came."""

    is_cached = False

    async def from_model(self) -> Verdict:
        completion = await self.completion()
        answers, asked = msgspec.json.decode(completion.text), len(self.question.result.schema["questions"])
        if len(answers) != asked:
            message = f"{self.uri} gave {len(answers)} answers to {asked} questions."
            raise JudgeError(message, failures.BAD_REPLY, completion.text)
        return Verdict(answers, None, self.prompt.cut, self.paid, self.estimated)
