"""A helper process for `Offloaded`. It reads a pickled job and a payload, and answers with how that went."""

import contextlib
import pickle
import warnings
from functools import partial

from tracegrade_collector.privacy import TransformWarning
from tracegrade_collector.system.children import HEADER, Parent
from tracegrade_collector.system.cpu_limit import Overrun, die_after, within

_GRACE_SECONDS = 0.25


def _answer(parent: Parent) -> None:
    (transform, signal, seconds), payload = pickle.loads(parent.read_message()), parent.read_message()
    result, error = payload, None
    with warnings.catch_warnings(record=True, action="ignore") as said:
        warnings.simplefilter("always", TransformWarning)
        die_after(seconds + _GRACE_SECONDS if seconds else 0)
        try:
            result = within(seconds, partial(transform, signal, payload)) if seconds else transform(signal, payload)
        except (Exception, Overrun) as raised:
            error = raised
        die_after(0)
    changed = None if result == payload else result  # most payloads need not be sent back
    reply = pickle.dumps((changed, error, [str(warning.message) for warning in said]))
    parent.socket.sendall(HEADER.pack(len(reply)) + reply)


if __name__ == "__main__":
    collector = Parent()
    with contextlib.suppress(EOFError, ConnectionError):  # the collector has gone
        while True:
            _answer(collector)
