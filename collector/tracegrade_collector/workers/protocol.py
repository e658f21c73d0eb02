"""What the collector and a worker say to each other: length-prefixed MessagePack, and a shared board."""

import mmap
import struct
from collections.abc import Sequence
from typing import Any

import msgspec

from tracegrade.annotation import Result
from tracegrade.otlp.groups import Group
from tracegrade.registry.sources import Source

HEADER = struct.Struct("<I")

# The board: a few integers in shared memory. They tell what a worker is doing even when it cannot speak.
JOB, SCORER, TICKS, RETIRED = range(4)
BOARD_BYTES = 32
TRIAGE = -1  # in place of a scorer's position in `Job.rates`


class Setup(msgspec.Struct, frozen=True):
    sources: list[Source]
    timeout: float
    labels: list[str]
    memory_bytes: float
    log_format: str
    log_level: str
    slow: bool = False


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
    model: str | None
    models: list[str]  # those that it declares
    ours: bool  # none of its code is the user's


class Loaded(msgspec.Struct):
    scorers: list[ScorerInfo]
    errors: list[tuple[Source, str]]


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


class Facts(msgspec.Struct, array_like=True, gc=False):
    root_id: bytes = b""
    service: str = ""
    session_id: str | None = None
    labels: Sequence[str] = ()


class Reply(msgspec.Struct, array_like=True, gc=False):
    job: int
    results: Sequence[Result] = ()
    facts: Facts | None = None  # ends a fast job: a scorer with no result, and not handed back, did not apply
    handed_back: Sequence[str] = ()
    waited: bool = False  # the call was slow, so its result is worth storing
    demote: bool = False  # the scorer belongs in a slow lane
    spent: bool = False  # this worker starts nothing more


def frame(message: Any, expected_bytes: int = 0) -> bytearray:
    buffer = bytearray(HEADER.size + expected_bytes)  # growing it would copy the spans again and again
    _ENCODER.encode_into(message, buffer, HEADER.size)
    HEADER.pack_into(buffer, 0, len(buffer) - HEADER.size)
    return buffer


def open_board(descriptor: int) -> "memoryview[int]":
    return memoryview(mmap.mmap(descriptor, BOARD_BYTES)).cast("q")


_ENCODER = msgspec.msgpack.Encoder()
