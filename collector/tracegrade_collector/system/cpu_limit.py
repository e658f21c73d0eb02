"""Interrupts code that has had its share of the CPU. Only for the main thread, and only for code with no side effects.

A regular expression holds the interpreter, so no thread can stop one, but it does look for signals. The signal
only prompts a look at the CPU time, so a busy machine never makes anything overrun.
"""

import math
import signal
import time
from collections.abc import Callable
from functools import cache
from typing import TypeVar

# The longest text in which any pattern still notices a signal promptly.
INTERRUPTIBLE_LENGTH = 8 * 2**10

_Result = TypeVar("_Result")
_LOOK_SECONDS = 0.0005
_TIMERS = {signal.SIGALRM: signal.ITIMER_REAL, signal.SIGVTALRM: signal.ITIMER_VIRTUAL}


class Overrun(BaseException):
    """The time is up. Not an `Exception`, so that the interrupted code does not catch it."""


class _Limit:
    deadline = math.inf  # on the clock of `time.thread_time`
    is_deadly = False


def within(seconds: float, work: Callable[[], _Result], alarm: signal.Signals = signal.SIGALRM) -> _Result:
    """What `work` returns, or `Overrun`. SIGVTALRM is less prompt, but leaves SIGALRM to users' code."""
    _listen_for(alarm)
    try:
        _Limit.deadline = time.thread_time() + seconds
        signal.setitimer(_TIMERS[alarm], seconds, _LOOK_SECONDS)
        return work()
    finally:
        _Limit.deadline = math.inf
        signal.setitimer(_TIMERS[alarm], 0)


def die_after(seconds: float) -> None:
    """Have the kernel end this process after so much more CPU time, or with 0 not at all.

    A pattern looks for signals only every few thousand steps, and on a long text each step can read all of it.
    """
    _Limit.is_deadly = seconds > 0
    signal.setitimer(signal.ITIMER_PROF, seconds)


def check_interruptible(text: str) -> None:
    """Before an unknown pattern runs: overrun at once under a limit that nothing could enforce on this text."""
    if len(text) > INTERRUPTIBLE_LENGTH and _Limit.deadline < math.inf and not _Limit.is_deadly:
        raise Overrun


@cache
def _listen_for(alarm: signal.Signals) -> None:
    def look(*_: object) -> None:
        if time.thread_time() >= _Limit.deadline:
            _Limit.deadline = math.inf
            signal.setitimer(_TIMERS[alarm], 0)
            raise Overrun

    signal.signal(alarm, look)
    signal.siginterrupt(alarm, False)
