"""Scorer files that several tests run. Workers start in the test's folder."""

# `judge` stands in for an LLM judge. It notes each call in `calls`, and answers once the file `go` exists.
GATED = """
import asyncio, os

@scorer
def quick():
    return True

@scorer
async def judge(trace):
    with open("calls", "a") as calls:
        print(trace.trace_id, file=calls)
    while not os.path.exists("go"):
        await asyncio.sleep(0.02)
    return "no"
"""

SHAPE = """
@scorer
def shape(trace):
    return f"{trace.root.name}:{len(trace.data.spans)}:{trace.answer}"
"""

STORY = """
@scorer
def story(session):
    return " ".join(turn.answer for turn in session)
"""


def judge_calls(folder):
    calls = folder / "calls"
    return calls.read_text().split() if calls.exists() else []
