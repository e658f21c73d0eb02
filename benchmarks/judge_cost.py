"""What judging costs besides the model's own work: CPU a call, calls in flight, and prompt that no cache can serve.

    python benchmarks/judge_cost.py [--calls 2000] [--delay 2]

The provider is the tests' scripted one, in a process of its own, so its CPU is not counted. That of the runner, the
prompt, the SDK, the reply and the disk cache is.
"""

import argparse
import asyncio
import json
import multiprocessing
import os
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import tracegrade as tg
from tracegrade.scoring.case import Case
from tracegrade.scoring.runner import Runner

RULES = {
    "follows_instructions": "The response must follow every instruction that the request gives.",
    "concise": "The response must be concise, and must not repeat itself or pad its point with filler.",
    "names_contact": "The response must greet the customer's contact by name, and spell that name correctly.",
    "professional": "The response must keep a professional and courteous tone throughout, without slang.",
    "next_steps": "The response must end with concrete next steps, each with an owner and a date.",
}


def eight_judges():
    guidelines = [tg.Guidelines(name=name, guidelines=rule) for name, rule in RULES.items()]
    return [tg.Safety(), tg.RelevanceToQuery(), tg.RetrievalGroundedness(), *guidelines]


def uncached_characters(prompts):
    """The characters of all prompts, with each shared prefix counted once."""
    return sum(len(b) - len(os.path.commonprefix([a, b])) for a, b in pairwise(["", *sorted(prompts)]))  # noqa: RUF071


def rag_trace(number):
    """It has 4,500 characters of content."""
    from tests.library.judges.helpers import search, traced

    def text(kind, size):
        return (f"{kind} {number} of the shop, in some plain words. " * size)[:size]

    return traced(text("Question", 200), text("Answer", 1100), search([text(f"Page {n}", 800) for n in range(4)]))


def serve(pipe, delay):
    from tests.support.provider import Provider

    with Provider(delay=delay) as provider:
        pipe.send(provider.env())
        while pipe.recv():
            pipe.send((provider.peak, [json.dumps(c.schema) + c.system + c.prompt for c in provider.calls[:8]]))
            provider.calls.clear()
            provider.peak = 0


async def score(pairs):
    slots = asyncio.Semaphore(256)

    async def one(runner, trace):
        async with slots:
            outcome = await runner.ascore(Case(trace))
        if not outcome.passed:
            raise SystemExit(f"A call failed: {outcome}")

    await asyncio.gather(*(one(*pair) for pair in pairs))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--calls", type=int, default=2000)
    parser.add_argument("--delay", type=float, default=2.0, help="seconds that the provider takes a call")
    arguments = parser.parse_args()
    sys.path.insert(0, str(Path(__file__).parents[1]))
    pipe, theirs = multiprocessing.Pipe()
    multiprocessing.get_context("spawn").Process(target=serve, args=(theirs, arguments.delay), daemon=True).start()
    os.environ.update(pipe.recv())

    def seen():
        pipe.send(True)
        return pipe.recv()

    for model, limits in (("openai:/a", ""), ("anthropic:/b", ""), ("openai:/c", "openai=1000000")):
        with tempfile.TemporaryDirectory() as data:
            os.environ.update(TRACEGRADE_JUDGE_MODEL=model, TRACEGRADE_DATA_DIR=data)
            os.environ["TRACEGRADE_JUDGE_RATE_LIMITS"] = limits
            first = rag_trace(-1)
            asyncio.run(score([(Runner(judge), first) for judge in eight_judges()]))
            _, prompts = seen()
            runner = Runner(tg.RetrievalGroundedness())
            pairs = [(runner, rag_trace(number)) for number in range(arguments.calls)]
            cpu, wall = time.process_time(), time.monotonic()
            asyncio.run(score(pairs))
            cpu, wall = time.process_time() - cpu, time.monotonic() - wall
        print(
            f"{model.partition(':')[0]}{limits and ' with a rate limit'}: {1000 * cpu / len(pairs):.2f} ms of CPU a "
            f"call, {seen()[0]} calls in flight, {len(pairs)} calls in {wall:.1f} s"
        )
    print(f"8 judges, 4,500 characters: {sum(map(len, prompts)):,} sent, {uncached_characters(prompts):,} uncacheable")
    pipe.send(False)


if __name__ == "__main__":
    main()
