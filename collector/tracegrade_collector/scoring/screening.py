"""What the collector's own process can tell, without a worker, about the traces that scorers apply to."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

from tracegrade.filters import compile_filter
from tracegrade.otlp.groups import Group
from tracegrade.otlp.wire import varint
from tracegrade.traces import Trace
from tracegrade.traces.dialects import registered
from tracegrade.traces.origins import scope_name
from tracegrade_collector.system.cpu_limit import Overrun, within
from tracegrade_collector.workers.applicability import has_pattern, is_due, is_our_own
from tracegrade_collector.workers.protocol import ScorerInfo

_PATTERN_SECONDS = 0.02
_READS_CONTENT = re.compile(r"\btext\b|\battributes\.", re.IGNORECASE)
_KEY_TAG, _NAME_OR_KEY_TAG = rb"\x0a", rb"[\x0a\x2a]"


class Clues:
    """Finds, in spans' bytes, the traces that a scorer may apply to. It may find too many, and never too few.

    A clue is an attribute key that marks a GenAI dialect, or a name or key that a filter asks for.
    """

    def __init__(self, scorers: Iterable[ScorerInfo], file_dialects: Iterable[Mapping[str, Any]]) -> None:
        self.blind_rate = 0.0  # the share of traces that a filter may ask for without any clue
        self._names: set[str] = set()
        for info in scorers:
            names = compile_filter(info.filter_string).clues if info.filter_string else set()
            self._names |= names - {""}
            if "" in names:
                self.blind_rate = max(self.blind_rate, info.rate)
        self._file_dialects = [(fields["markers"], tuple(fields["scopes"])) for fields in file_dialects]
        self._search_in = lru_cache(maxsize=256)(self._compile)

    def find(self, groups: Iterable[Group], trace_ids: Sequence[bytes], among: set[bytes]) -> set[bytes]:
        """Those traces `among` these that have a span with a clue. `trace_ids` has the id of each span."""
        ids, unmarked = iter(trace_ids), set(among)
        for origin, spans in groups:
            search = self._search_in(origin.scope)
            for span, trace_id in zip(spans, ids, strict=False):
                if trace_id in unmarked and search(span):
                    unmarked.remove(trace_id)
        return among - unmarked

    def _compile(self, envelope: bytes) -> Callable[[bytes], object]:
        scope = scope_name(envelope)
        # A built-in dialect with no markers only reads a step of a framework whose other spans have them.
        dialects = [
            each for each in registered() if each.markers or not type(each).__module__.startswith("tracegrade.")
        ]
        markers = [each.markers for each in dialects if each.reads_scope(scope)]
        markers += [keys for keys, scopes in self._file_dialects if keys or not scopes or scope.startswith(scopes)]
        if not all(markers):  # only a user's `matches` method can tell, so every span is a clue
            return bool
        texts = [text.encode(errors="replace") for text in self._names.union(*markers)]
        fields = [varint(len(text)) + text for text in texts]
        # Looking ahead at three bytes spares most attributes the trial of every alternative, which halves the time.
        ahead = b"".join(b"[%s]" % re.escape(bytes(set(column))) for column in list(zip(*fields, strict=False))[:3])
        tag = _NAME_OR_KEY_TAG if self._names else _KEY_TAG
        return re.compile(b"%s(?=%s)(?:%s)" % (tag, ahead, b"|".join(map(re.escape, fields)))).search


class Screen:
    """Applies scorers' filters on the event loop, where a user's pattern must not take long."""

    def __init__(self) -> None:
        self._too_slow: set[str] = set()

    def due(self, scorers: Iterable[ScorerInfo], trace: Trace, *, if_unsure: bool) -> list[str]:
        """The names of those that apply to the trace."""
        return [] if is_our_own(trace) else [info.name for info in scorers if self._is_due(info, trace, if_unsure)]

    def _is_due(self, info: ScorerInfo, trace: Trace, if_unsure: bool) -> bool:
        text = info.filter_string or ""
        if not has_pattern(text):
            return is_due(info, trace)
        if text in self._too_slow or _READS_CONTENT.search(text):  # on a long text, a pattern cannot be interrupted
            return if_unsure
        try:
            return within(_PATTERN_SECONDS + 1e-5 * len(trace.data.spans), partial(is_due, info, trace))
        except Overrun:
            self._too_slow.add(text)
            return if_unsure
