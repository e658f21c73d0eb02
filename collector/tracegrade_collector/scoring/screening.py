"""What the collector's own process can tell, without a worker, about the traces that scorers apply to."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

from tracegrade.filters import compile_filter
from tracegrade.otlp.groups import LazyGroup, items_of, with_ids
from tracegrade.otlp.wire import varint
from tracegrade.traces import Trace
from tracegrade.traces.dialects import Dialect, registered
from tracegrade.traces.values import scope_name
from tracegrade_collector.system.cpu_limit import Overrun, within
from tracegrade_collector.workers.applicability import filters_of, has_pattern, is_due, is_our_own
from tracegrade_collector.workers.protocol import ScorerInfo

_PATTERN_SECONDS = 0.02
_READS_CONTENT = re.compile(r"\btext\b|\battributes\.", re.IGNORECASE)
_KEY_TAG = rb"\x0a"
# The spans of those built-in dialects that have no markers.
_GENAI_NAMES = ("raw_gen_ai_request", "haystack.agent.step.llm")


class Clues:
    """Finds, in spans' bytes, the traces that a scorer may apply to. It may find too many, and never too few.

    A clue is an attribute key or a span name that marks a GenAI dialect.
    """

    def __init__(self, scorers: Iterable[ScorerInfo], file_dialects: Iterable[Mapping[str, Any]]) -> None:
        # A filter may ask for an ordinary trace by its root, which comes last, so it needs all that it samples.
        asking = [info for info in scorers if info.filter_string and compile_filter(info.filter_string).clues]
        self.blind_rate = max((info.reach for info in asking), default=0.0)
        self._file_dialects = [(fields["markers"], tuple(fields["scopes"])) for fields in file_dialects]
        self._marker_search = lru_cache(maxsize=256)(self._compile)

    def find(
        self, payload: bytes, groups: Sequence[LazyGroup], trace_ids: Sequence[bytes], among: set[bytes]
    ) -> set[bytes]:
        """Those traces `among` these that have a clue in a request, given also its groups and each span's trace id."""
        clueless = set(among)
        for origin, spans, ids in with_ids(groups, trace_ids):
            has_marker = self._marker_search(origin.scope)
            # One search costs half of one for each.
            if has_marker(spans[-1]) or has_marker(b"".join(spans := spans[:])):
                for position, trace_id in enumerate(ids):
                    if trace_id in clueless and has_marker(spans[position]):
                        clueless.remove(trace_id)
        for name in map(_encoded, _GENAI_NAMES):
            if clueless and name in payload:
                clueless -= {each for (_, span), each in zip(items_of(groups), trace_ids, strict=True) if name in span}
        return among - clueless

    def _compile(self, envelope: bytes) -> Callable[[bytes], object]:
        scope = scope_name(envelope)
        dialects = [each for each in registered() if each.markers or not _is_built_in(each)]
        markers = [each.markers for each in dialects if each.reads_scope(scope)]
        markers += [keys for keys, scopes in self._file_dialects if keys or not scopes or scope.startswith(scopes)]
        if not all(markers):  # only a user's `matches` method can tell, so every span is a clue
            return bool
        keys = {_encoded(key) for each in markers for key in each}
        # Looking ahead at three bytes spares most attributes the trial of every alternative, which halves the time.
        columns = list(zip(*keys, strict=False))[:3]
        ahead = b"".join(b"[%s]" % re.escape(bytes(set(column))) for column in columns)
        return re.compile(b"%s(?=%s)(?:%s)" % (_KEY_TAG, ahead, b"|".join(map(re.escape, keys)))).search


def _is_built_in(dialect: Dialect) -> bool:
    return type(dialect).__module__.startswith("tracegrade.")


def _encoded(text: str) -> bytes:
    """As a protobuf field has it, after its tag."""
    raw = text.encode(errors="replace")
    return varint(len(raw)) + raw


class Screen:
    """Applies scorers' filters on the event loop, where a user's pattern must not take long."""

    def __init__(self) -> None:
        self._too_slow: set[str] = set()

    def due(self, scorers: Iterable[ScorerInfo], trace: Trace, *, if_unsure: bool) -> list[str]:
        """The names of those that apply to the trace."""
        return [] if is_our_own(trace) else [info.name for info in scorers if self._is_due(info, trace, if_unsure)]

    def _is_due(self, info: ScorerInfo, trace: Trace, if_unsure: bool) -> bool:
        text = filters_of(info)
        if not has_pattern(text):
            return is_due(info, trace)
        if text in self._too_slow or _READS_CONTENT.search(text):  # on a long text, a pattern cannot be interrupted
            return if_unsure
        try:
            return within(_PATTERN_SECONDS + 1e-5 * len(trace.data.spans), partial(is_due, info, trace))
        except Overrun:
            self._too_slow.add(text)
            return if_unsure
