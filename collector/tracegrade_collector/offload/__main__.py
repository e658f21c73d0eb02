"""A helper process for `Offloaded`. It reads a pickled job and a payload, and answers with a reply and a payload."""

import contextlib
import pickle
import warnings
from functools import partial

from tracegrade_collector.offload import TransformJob, TransformReply
from tracegrade_collector.privacy import TransformWarning
from tracegrade_collector.system.children import HEADER, Parent
from tracegrade_collector.system.cpu_limit import Overrun, die_after, within

_GRACE_SECONDS = 0.25


def _answer(parent: Parent) -> None:
    job, payload = pickle.loads(parent.read_message()), parent.read_message()
    result, error = payload, None
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", TransformWarning)
        try:
            result = _run(job, payload)
        except (Exception, Overrun) as raised:
            error = raised
    reply = TransformReply(result == payload, error, [str(warning.message) for warning in said])
    for message in pickle.dumps(reply), b"" if reply.unchanged else result:
        parent.socket.sendall(HEADER.pack(len(message)))
        parent.socket.sendall(message)


def _run(job: TransformJob, payload: bytes) -> bytes:
    work = partial(job.transform, job.signal, payload)
    if job.seconds is None:
        return work()
    die_after(job.seconds + _GRACE_SECONDS)
    try:
        return within(job.seconds, work)
    finally:
        die_after(0)


if __name__ == "__main__":
    collector = Parent()
    with contextlib.suppress(EOFError, ConnectionError):  # the collector has gone
        while True:
            _answer(collector)
