"""What the collector and a worker say to each other: length-prefixed MessagePack, and a status in shared memory."""

import ctypes
import mmap
from collections.abc import Sequence
from enum import IntEnum
from typing import Any, Self

import msgspec

from tracegrade.annotation import Result
from tracegrade.filters.rules import Reading
from tracegrade.otlp.groups import Packed
from tracegrade.registry.spec import Source
from tracegrade.scoring.sampling import Selection
from tracegrade.scoring.usage import ModelCall
from tracegrade_collector.system.children import HEADER
from tracegrade_collector.workers.features import Features

READING = -1  # `SharedStatus.scorer` while a worker reads the trace
QUICK_CALL = 0.005  # seconds
HEAVY_CALL = 0.05  # seconds of CPU, above which a scorer would hold up the quick ones


class SharedStatus(ctypes.Structure):
    """What a worker is doing. The collector can read it even when the worker hangs or has crashed."""

    _fields_ = (
        ("job", ctypes.c_int64),  # its id, or 0
        ("scorer", ctypes.c_int64),  # its position in `Job.rates`
        ("ticks", ctypes.c_int64),  # goes up whenever the worker moves on
        ("loading", ctypes.c_int64),  # the position of the source that it loads, plus one, or 0
        ("retired", ctypes.c_bool),  # set by the collector: start no further call
    )

    @classmethod
    def open(cls, descriptor: int) -> Self:
        return cls.from_buffer(mmap.mmap(descriptor, ctypes.sizeof(cls)))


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
    """What the collector knows of a scorer, whose code it never loads."""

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
    shares_calls: bool = False  # whether its questions go in one request with those of other judges
    on_spans: str | None = None
    also_when: str | None = None
    suspect_rate: float = 0.0

    @property
    def reach(self) -> float:
        """The share of traces that must be assembled for it: any trace may match a rule, or be a suspect."""
        return 1.0 if self.also_when or self.suspect_rate else self.rate


class DialectKeys(msgspec.Struct, frozen=True):
    """A dialect that a source registers, without its code."""

    source: int
    name: str
    fields: dict[str, str | list[str]]


class Setup(msgspec.Struct, frozen=True):
    """The first message to a worker."""

    sources: list[Source]
    timeout: float
    labels: list[str]
    memory_bytes: float
    log_format: str
    log_level: str
    strips_content: bool
    wants_traits: bool = False
    chosen: Sequence[int] = ()  # the sources that this worker loads
    isolated: bool = False
    # What the first worker, which loads every source, has found
    scorers: Sequence[ScorerInfo] = ()
    environment: dict[str, str] = {}


class Loaded(msgspec.Struct):
    """A worker's answer to `Setup`."""

    scorers: list[ScorerInfo]  # those that are started
    errors: list[tuple[Source, str]]
    dialects: list[DialectKeys]
    environment: dict[str, str]  # what the sources have set, such as a key that another source needs
    sizes: dict[int, int]  # the bytes that loading each source took


class Job(msgspec.Struct, array_like=True, gc=False):
    """A task, or one scorer's call on it, as a worker gets it."""

    id: int
    traces: list[Packed]  # several for a session
    rates: dict[str, Selection]  # the scorers to run
    session: bool = False
    candidates: Sequence[str] = ()  # the scorers to make a `Survey` for
    wants_features: bool = False


class Batch(msgspec.Struct, array_like=True):
    """Every later message to a worker."""

    jobs: list[Job]
    slow_scorers: Sequence[str] = ()  # those that a batch worker hands back
    wants_session: bool = False
    share: float = 1.0  # of the providers' rate limits


class TraceSummary(msgspec.Struct, array_like=True, gc=False):
    """What the collector needs to know of a trace that a worker has read."""

    root_id: bytes = b""
    service: str = ""
    session_id: str | None = None
    labels: tuple[str, ...] = ()
    # What its results are sliced by. It stays encoded until its row is made, which spares the heap two dozen objects.
    traits: bytes = msgspec.msgpack.encode({})


class Survey(msgspec.Struct, array_like=True, gc=False):
    """What the collector needs of a trace to choose it by a rule, or as a suspect."""

    readings: dict[str, Reading | None]  # for each candidate that applies to the trace: what its rule needs
    too_slow: list[str]  # the candidates whose patterns took too long
    features: dict[str, Features] = {}  # by the `on_spans` of the learners' scorers, or "" for the whole trace


class Reply(msgspec.Struct, array_like=True, gc=False):
    """The answer to a job, or a part of it."""

    job: int
    results: Sequence[Result] = ()
    summary: TraceSummary | None = None  # in the last reply to a batch's job
    filtered: Sequence[str] = ()  # scorers that do not apply
    survey: Survey | None = None
    handed_back: tuple[str, ...] = ()  # scorers that apply, and are not quick
    habit: Habit = Habit.QUICK  # of an isolated call; from a batch, where the scorer now belongs
    spent: bool = False  # this worker starts nothing more
    returned: Returned | None = None
    calls: Sequence[ModelCall] = ()  # that a returned call has paid for
    seconds: float = 0.0
    held: float = 0.0  # for how long it kept other calls from the interpreter


class Report(msgspec.Struct, array_like=True, gc=False):
    """Every later message from a worker."""

    replies: list[Reply]
    loads: dict[str, tuple[int, int]] = {}  # by scorer: the calls that the worker has, and those of them that queue


def frame(message: Any, expected_bytes: int = 0) -> bytearray:
    buffer = bytearray(HEADER.size + expected_bytes)  # growing it would copy the spans again and again
    _ENCODER.encode_into(message, buffer, HEADER.size)
    HEADER.pack_into(buffer, 0, len(buffer) - HEADER.size)
    return buffer


_ENCODER = msgspec.msgpack.Encoder()
