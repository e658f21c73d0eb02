"""The helper process that runs transforms. A message either way is a header, a pickle and a payload."""

import pickle
import socket
import struct
import warnings
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from tracegrade.otlp.signals import Signal
from tracegrade_collector.privacy import TransformWarning
from tracegrade_collector.system.cpu_limit import Overrun, die_after, within

HEADER = struct.Struct("<II")
_GRACE_SECONDS = 0.25


class Job(NamedTuple):
    """What to do with a payload, and in how much CPU time."""

    transform: Callable[[Signal, bytes], bytes]
    signal: Signal
    seconds: float | None


class Reply(NamedTuple):
    """How a job went. An unchanged payload is not sent back."""

    unchanged: bool
    error: BaseException | None
    warnings: list[str]


def serve(connection: socket.socket) -> None:
    with connection.makefile("rb") as stream:
        while header := stream.read(HEADER.size):
            job_size, payload_size = HEADER.unpack(header)
            _answer(connection, pickle.loads(stream.read(job_size)), stream.read(payload_size))


def _answer(connection: socket.socket, job: Job, payload: bytes) -> None:
    result, error = payload, None
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", TransformWarning)
        try:
            result = _run(job, payload)
        except (Exception, Overrun) as raised:
            error = raised
    reply = Reply(result == payload, error, [str(warning.message) for warning in said])
    head, result = pickle.dumps(reply), b"" if reply.unchanged else result
    connection.sendall(HEADER.pack(len(head), len(result)) + head)
    connection.sendall(result)


def _run(job: Job, payload: bytes) -> bytes:
    work = partial(job.transform, job.signal, payload)
    if job.seconds is None:
        return work()
    die_after(job.seconds + _GRACE_SECONDS)
    try:
        return within(job.seconds, work)
    finally:
        die_after(0)
