"""The memory that requests take from their first byte until they are in the journal.

It is bounded, and no sender can keep it from the others: when it runs out, an upload that has stalled or that is far
larger is dropped, and its sender is told to try again.
"""

import time
from collections.abc import Callable, Iterator
from typing import Any, Self

from isal import isal_zlib

from tracegrade_collector.receiver.refusals import Refusal, Status
from tracegrade_collector.settings import MIB

UPLOAD_SECONDS = 60
GZIP, ZLIB = 31, 15  # as zlib's `wbits`
# An upload has stalled if it takes longer than this for its next step.
_STEP_SECONDS, _STEP_BYTES = 1, 64 * 2**10
# Large requests that have arrived cannot be dropped, so ordinary ones get some room that those cannot take.
_ORDINARY_BYTES, _ORDINARY_SHARE = 4 * MIB, 1.125
_InflateError: Any = isal_zlib.error  # its stub declares an instance


class Room:
    """Counts the bytes of all bodies, and chooses which upload gives way."""

    def __init__(self, size: float, max_request: int) -> None:
        self.size, self.max_request = size, max_request
        self.used = 0
        self.uploads: set[Body] = set()

    def check_size(self, size: int) -> None:
        if size > self.max_request:
            raise Refusal(
                Status.TOO_LARGE,
                f"the request is over {self.max_request / MIB:g} MiB. Send smaller batches, or raise "
                "TRACEGRADE_MAX_REQUEST_MB.",
            )

    def fit(self, body: "Body") -> None:
        size = max(body.size, body.announced)
        limit = self.size * _ORDINARY_SHARE if size <= _ORDINARY_BYTES else self.size
        if self.used <= limit:
            return
        for other in sorted(self.uploads - {body}, key=lambda upload: -upload.size):
            if other.size > 2 * size or other.stalled:
                other.drop()
                if self.used <= limit:
                    return
        raise Refusal(Status.UNAVAILABLE, "too many requests are waiting for the journal")


class Body:
    """One request's bytes, which count against the room until its `with` block ends."""

    def __init__(self, room: Room, announced: int = 0, container: int | None = None) -> None:
        """`announced` is the size that the sender gave. `container` is GZIP or ZLIB, if the body is compressed."""
        room.check_size(announced)
        self._room, self._container = room, container
        self.announced, self.size = announced, 0
        self._chunks: list[bytes] | None = []  # None once it has been dropped
        self._member: Any = None  # the decompressor. gzip allows several members in a row

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._release()

    def arrives_slowly(self, interrupt: Callable[[], None]) -> None:
        """Let others take its room until it is whole. `interrupt` then ends the wait for more of it."""
        self._interrupt = interrupt
        self._step_size, self._step_time = 0, time.monotonic()
        self._room.uploads.add(self)

    @property
    def stalled(self) -> bool:
        return self.size > 0 and time.monotonic() - self._step_time > _STEP_SECONDS

    def add(self, chunk: bytes) -> None:
        if self._container is None:
            self._keep(chunk)
        else:
            for piece in self._inflated(chunk, self._container):
                self._keep(piece)

    def whole(self) -> bytes:
        self._room.uploads.discard(self)
        joined, self._chunks = b"".join(self._kept()), None
        if self._member and not self._member.eof:
            raise badly_encoded("it is cut off")
        return joined

    def _keep(self, chunk: bytes) -> None:
        self._kept().append(chunk)
        self.size += len(chunk)
        self._room.used += len(chunk)
        self._room.check_size(self.size)
        self._room.fit(self)
        if self in self._room.uploads and self.size - self._step_size >= _STEP_BYTES:
            self._step_size, self._step_time = self.size, time.monotonic()

    def drop(self) -> None:
        self._release()
        self._interrupt()

    def _kept(self) -> list[bytes]:
        if self._chunks is None:
            raise too_slow()
        return self._chunks

    def _release(self) -> None:
        self._room.uploads.discard(self)
        self._room.used -= self.size
        self._chunks, self.size = None, 0

    def _inflated(self, chunk: bytes, container: int) -> Iterator[bytes]:
        """In pieces, so that a body that inflates past the limit is refused at the limit."""
        while chunk or (self._member and not self._member.eof):
            if self._member is None or self._member.eof:
                self._member = isal_zlib.decompressobj(container)
            try:
                piece = self._member.decompress(chunk, MIB)
            except _InflateError:
                raise badly_encoded("it cannot be decompressed") from None
            chunk = self._member.unused_data if self._member.eof else self._member.unconsumed_tail
            if piece:
                yield piece
            elif not chunk:
                break


def too_slow() -> Refusal:
    return Refusal(Status.UNAVAILABLE, "the body did not arrive in time, or others needed the memory that it held")


def badly_encoded(cause: str) -> Refusal:
    return Refusal(Status.BAD_REQUEST, f"the body does not fit its encoding ({cause})")
