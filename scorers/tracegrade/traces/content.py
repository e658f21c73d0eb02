"""Removes what people and models said from spans and log records, and keeps their shape, figures and scores.

Libraries put content under ever new keys, so a span that has anything to do with GenAI keeps only the text that
is known to be harmless. Numbers and booleans always stay. Any other span keeps everything but the few places
where request bodies, arguments and error messages go. Each dialect declares its own library's keys.
"""

import re
from collections.abc import Callable
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Any

from google.protobuf.message import DecodeError

from tracegrade import keys
from tracegrade.otlp.groups import Origin
from tracegrade.otlp.views_pb2 import LogHead, SpanHead
from tracegrade.traces.content_pb2 import LogContent, SpanContent
from tracegrade.traces.dialects import declared, label_keys, registered
from tracegrade.traces.span import Span
from tracegrade.traces.values import decode


def _any_of(*patterns: str) -> Callable[[str], Any]:
    return re.compile("|".join(patterns)).fullmatch


# Here even a number is content.
_is_value_key = _any_of(r"gen_ai\.(tool\.call\.(arguments|result)|prompt\.variable\..*)")
# Where content goes on spans that are otherwise ordinary.
_is_content_key = _any_of(
    r"(.*[._])?(body|payload|arguments?|args|kwargs|inputs?|outputs?|prompt|completion|question|answer|content)",
    r"(.*[._])?(messages?|documents?|user_query|reply|transcript)|query|text|response|result|return",
    r".*\.(body|arguments)\.(content|text|values|errors)",
    r"exception\.(message|stacktrace)|db\.query\.(result|embeddings).*|db\.(vector|search)\..*",
)
_is_harmless_key = _any_of(
    # Ordinary infrastructure
    r"(http|url|server|client|net|network|peer|rpc|messaging|thread|process|host|service|deployment)\..*",
    r"(telemetry|otel|k8s|cloud|container|user_agent|asgi)\..*|code\.(function.*|file.*|namespace)|span\.kind",
    r"db\.(system|name|namespace|operation|collection)(\.name)?",
    r"error\.type|exception\.(type|escaped)|event\.name",
    # Ids, kinds, models and counts
    r"(.*[._])?(id|Id|model|provider|role|finish_reasons?|finishReason|stop_reason|mime_type|version|kind)",
    r"(.*\.)?(model_name|agent_name)|.*[._](start_time|end_time|timestamp)",
    r"gen_ai\.(operation|provider|agent|workflow|tool|task)\.name",
    r"gen_ai\.(system|tool\.(type|status)|output\.type|task\.status|(usage|token_count|cost)\..*)",
    # Ours. The reasons for skips are missing here because a scorer writes them.
    r"eval\..*|gen_ai\.evaluation\.(name|score\..*)",
    r"tracegrade\.(verdict|source|source_id|sample_rate|selected_by|scorer|scorer_version|scored_at|run_id|row)",
    r"tracegrade\.metadata\.(chunk_index|mlflow\.trace\.session|.*_tokens|.*cost|from_cache|truncated.*)",
)
# Their presence is a result in itself, so they stay, without their text.
_BLANKED = (keys.SKIPPED_PREFIX, keys.ERROR_PREFIX)
_STRIPPED = b"\x0a\x0a[stripped]"
# A label is a word or two. Anything longer is a scorer's free text, which may quote the trace.
_MAX_LABEL = 64
_NUMBER_TAGS = (b"\x10", b"\x18", b"\x21")
_NO_ORIGIN = Origin(b"", b"")


def strip_span(span: bytes, origin: Origin = _NO_ORIGIN) -> bytes:
    """An encoded span without prompts, answers, documents, tool arguments and results, rationales and error texts."""
    try:
        view = SpanContent.FromString(span)
        read = Span(span, origin)
    except DecodeError:
        return _only_head(SpanHead, span)
    strict = read.dialect.is_genai or _has_genai_key(view.attributes)
    if name := read.dialect.harmless_name(read):
        view.name = name.encode()
    _filter(view.attributes, strict)
    for event in view.events:
        _filter(event.attributes, strict or event.name.startswith(b"gen_ai.") or _has_genai_key(event.attributes))
        if strict and b" " in event.name:  # a log line, not the name of a kind of event
            event.name = b"[stripped]"
    for link in view.links:
        _filter(link.attributes, strict)
    if view.status.message:
        view.status.ClearField("message")
    return view.SerializeToString()


def strip_log(record: bytes) -> bytes:
    """An encoded log record without content. Only a GenAI record loses its body."""
    try:
        view = LogContent.FromString(record)
    except DecodeError:
        return _only_head(LogHead, record)
    named = [decode(pair.value) for pair in view.attributes if pair.key == b"event.name"]
    names = [view.event_name.decode(errors="replace"), *map(str, named)]
    strict = any(name.startswith("gen_ai.") for name in names) or _has_genai_key(view.attributes)
    # Where a record's body is its name, that is no content.
    is_named = any(name in declared("log_names") for name in (*names, decode(view.body)))
    _filter(view.attributes, strict or is_named)
    if (strict or is_named) and decode(view.body) not in declared("log_names"):
        view.ClearField("body")
    return view.SerializeToString()


def may_hold_content(key: str) -> bool:
    """Whether an attribute is where content goes, or is a GenAI library's and not known to be harmless."""
    return _fate(key.encode(), key.startswith(declared("namespaces")), registered()) != "keep"


def _only_head(head: type[SpanHead | LogHead], item: bytes) -> bytes:
    """What cannot be read cannot be checked, so only its ids and times go on."""
    try:
        view = head.FromString(item)
    except DecodeError:
        return b""
    view.DiscardUnknownFields()
    return view.SerializeToString()


def _has_genai_key(pairs: Any) -> bool:
    namespaces = declared("namespaces")
    return any(pair.key.decode(errors="replace").startswith(namespaces) for pair in pairs)


def _filter(pairs: Any, strict: bool) -> None:
    dialects = registered()
    doomed = []
    for index, pair in enumerate(pairs):
        fate = _fate(pair.key, strict, dialects)
        if fate == "keep" or (fate != "drop" and pair.value.startswith(_NUMBER_TAGS)):
            continue
        if fate == "blank" or (fate == "label" and len(pair.value) > _MAX_LABEL):
            pair.value = _STRIPPED
        elif fate != "label":
            doomed.append(index)
    for index in reversed(doomed):
        del pairs[index]


@lru_cache(maxsize=8192)
def _fate(encoded: bytes, strict: bool, dialects: tuple[Any, ...]) -> str:
    """keep, drop, blank, label (keep if short) or number (keep if it is one)."""
    key = encoded.decode(errors="replace")
    if key.startswith(_BLANKED):
        return "blank"
    if key.startswith(keys.EVAL_PREFIX) or key == keys.LABEL:
        return "label"
    if _is_value_key(key) or any(_lists(field, key) for field in ("input_keys", "output_keys", "content_keys")):
        return "drop"
    is_label = key in label_keys("session") or key in label_keys("user")
    if is_label or any(key == dialect.type_key or key in dialect.model_keys for dialect in dialects):
        return "keep"
    if _is_content_key(key):
        return "number"
    return "keep" if not strict or _is_harmless_key(key) or _lists("harmless_keys", key) else "number"


def _lists(field: str, key: str) -> bool:
    return any(key == pattern or fnmatchcase(key, pattern) for pattern in declared(field))
