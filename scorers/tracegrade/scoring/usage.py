"""Counts the model calls made during one scorer call, including those of judges that it wraps."""

from contextvars import ContextVar

import msgspec


class ModelCall(msgspec.Struct, array_like=True, gc=False):
    model: str  # <provider>:/<model>
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0  # the part of input_tokens that a cache served
    seconds: float = 0.0
    ok: bool = True


meter: ContextVar[list[ModelCall] | None] = ContextVar("tracegrade_meter", default=None)


def record_call(call: ModelCall) -> None:
    if (calls := meter.get()) is not None:
        calls.append(call)
