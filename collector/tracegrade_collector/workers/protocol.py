"""What the collector and a worker say to each other: length-prefixed MessagePack, and a shared board."""

import mmap
import struct
from collections.abc import Sequence
from enum import IntEnum
from typing import Any

import msgspec

from tracegrade.annotation import Result
from tracegrade.otlp.groups import Group
from tracegrade.registry.spec import Source
from tracegrade.scoring.usage import ModelCall

HEADER = struct.Struct("<I")

# The board: a few integers in shared memory. They tell what a worker is doing even when it cannot speak.
JOB, SCORER, TICKS, RETIRED, LOADING = range(5)  # LOADING is a source's position plus one, or 0
BOARD_BYTES = 40
READING = -1  # in place of a scorer's position in `Job.rates`

HEAVY_CALL = 0.05  # seconds of CPU, above which a scorer would hold up the quick ones


class Habit(IntEnum):
    """How a call behaves."""

    QUICK = 0
    WAITS = 1
    COMPUTES = 2
    BLOCKS = 3  # holds up its event loop, outlives its time limit, or ends its process


class Returned(IntEnum):
    """Why a slow call comes back without a result, to be run again."""

    UNSTARTED = 1  # its worker is spent
    NO_ROOM = 2  # at its model
    CROWDED_OUT = 3  # it ran out of time while other calls had the interpreter


class ScorerInfo(msgspec.Struct, frozen=True):
    name: str
    version: str
    rate: float
    filter_string: str | None
    service: str | None
    session: bool
    timeout: float | None
    is_async: bool
    calls_model: bool
    models: list[str]  # those that it declares
    ours: bool  # a judge with none of the user's code in it
    source: int  # its position in `Setup.sources`


class DialectKeys(msgspec.Struct, frozen=True):
    """A dialect that a source registers, without its code."""

    source: int
    name: str
    fields: dict[str, str | list[str]]


class Setup(msgspec.Struct, frozen=True):
    sources: list[Source]
    timeout: float
    labels: list[str]
    memory_bytes: float
    log_format: str
    log_level: str
    strips_content: bool
    chosen: Sequence[int] = ()  # the sources that this worker loads
    slow: bool = False
    # What the first worker, which loads every source, has found
    scorers: Sequence[ScorerInfo] = ()
    environment: dict[str, str] = {}


class Loaded(msgspec.Struct):
    scorers: list[ScorerInfo]  # those with a rate
    errors: list[tuple[Source, str]]
    dialects: list[DialectKeys]
    environment: dict[str, str]  # what the sources have set, such as a key that another source needs
    sizes: dict[int, int]  # the bytes that loading each source took


class Job(msgspec.Struct, array_like=True, gc=False):
    id: int
    traces: list[tuple[list[Group], list[Group]]]  # spans and log records; several for a session
    rates: dict[str, float]  # the scorers to run
    session: bool = False


class Batch(msgspec.Struct, array_like=True):
    jobs: list[Job]
    slow_scorers: Sequence[str] = ()  # those that the fast lane hands back
    wants_session: bool = False
    share: float = 1.0  # of the providers' rate limits


class TraceSummary(msgspec.Struct, array_like=True, gc=False):
    root_id: bytes = b""
    service: str = ""
    session_id: str | None = None
    labels: Sequence[str] = ()


class Reply(msgspec.Struct, array_like=True, gc=False):
    job: int
    results: Sequence[Result] = ()
    summary: TraceSummary | None = None  # ends a fast job: a scorer with no result, and not handed back, did not apply
    handed_back: Sequence[str] = ()
    habit: Habit = Habit.QUICK  # in the fast lane, any other means that the result is worth storing
    demote: bool = False  # the scorer belongs in a slow lane
    spent: bool = False  # this worker starts nothing more
    returned: Returned | None = None
    calls: Sequence[ModelCall] = ()  # that a returned call has paid for
    seconds: float = 0.0
    held: float = 0.0  # for how long it kept other calls from the interpreter


class Report(msgspec.Struct, array_like=True, gc=False):
    replies: list[Reply]
    loads: dict[str, tuple[int, int]] = {}  # by scorer: the calls that the worker has, and those of them that queue


def frame(message: Any, expected_bytes: int = 0) -> bytearray:
    buffer = bytearray(HEADER.size + expected_bytes)  # growing it would copy the spans again and again
    _ENCODER.encode_into(message, buffer, HEADER.size)
    HEADER.pack_into(buffer, 0, len(buffer) - HEADER.size)
    return buffer


def open_board(descriptor: int) -> "memoryview[int]":
    return memoryview(mmap.mmap(descriptor, BOARD_BYTES)).cast("q")


_ENCODER = msgspec.msgpack.Encoder()
