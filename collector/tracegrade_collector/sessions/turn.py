"""One trace of a session, as the journal and the session store hold it."""

from hashlib import blake2s

import msgspec

from tracegrade.otlp.groups import Group


class Turn(msgspec.Struct, array_like=True):
    service: str
    session_id: str
    trace_id: bytes
    start: int  # of its root, in nanoseconds
    kept: bool  # whether the backend has it
    trace: tuple[list[Group], list[Group]]  # spans and log records

    @property
    def session_key(self) -> bytes:
        return blake2s(msgspec.msgpack.encode((self.service, self.session_id)), digest_size=16).digest()
