"""What results are sliced by: a trace's short attributes, without its content and without what names a person.

This goes by keys and sizes. `results/vocabulary.py` then keeps only the values that many traces share.
"""

import re
from enum import IntEnum
from functools import lru_cache
from typing import Any

from tracegrade import keys
from tracegrade.traces import Trace
from tracegrade.traces.content import may_hold_content
from tracegrade.traces.dialects import declared, label_keys, mlflow
from tracegrade.traces.span import Span
from tracegrade.traces.span_types import MODEL_CALLS
from tracegrade.traces.values import decode, from_json, resource_attributes

MODEL, TOOL_PREFIX = "model", "tool."
_MAX_KEY, _MAX_LENGTH, _MAX_WORDS, _MAX_DIGITS, _MAX_TRAITS = 100, 64, 5, 6, 40
_SENTENCE_ENDS = tuple(".?!\u3002\uff1f\uff01")
_RENAMED = {mlflow.TAG_PREFIX: "tags.", mlflow.METADATA_PREFIX: "metadata."}  # as filters name them
_OURS = ("tracegrade.", "mlflow.", keys.EVAL_PREFIX)
_LISTED = re.compile(r"\.\d+(\.|$)")

# These patterns are for a key's words, as `_words` gives them.
_PEOPLE = (
    "(end)?user|customer|account|acct|member|visitor|caller|sender|person|patient|employee|student|owner|author|actor"
    "|principal|requester|recipient|subscriber|session|conversation|usr|guest|player|buyer|shopper|contact"
)
_PERSONAL = re.compile(
    rf"(.* )?({_PEOPLE}|({_PEOPLE}|client|device|subject|thread|chat|phone|mobile|profile|lead|distinct"
    r"|anon(ymous)?) ?((pseudo|full|display|external|internal|public|unique) )?"
    r"(id|identifier|[ug]uid|name|nick|alias|hash|key|ref|handle|number|no)"
    r"|(first|last|full|given|family|nick|sur) ?name|(e ?)?mail|phone|login|uid|upn|sub|by|ip|addr|address"
    r"|uname|ssn|dob|birth ?(date|day)|street|forwarded for|cookie|authorization|password|secret|token|api ?key)"
)
# Frameworks spread their state over attributes, and then only a key's words say that it holds what was said.
_SAID = re.compile(
    r"(.* )?(response|result|query|text|thought|goal|backstory|description|instruction|summary|title|comment|utterance"
    r"|context|chunk|snippet|feedback)s?"
    r"|(.* )?(inputs?|outputs?|messages|documents?|args|arguments) (?!(type|kind|format|language|source|version)$).*"
)
_USELESS = re.compile(
    r"(.* )?(request|response|trace|span|run|call|message) ?id|(http )?(url|target)( full| path| query)?"
    r"|(telemetry|code|exception|process command|process executable) .*"
)
_MEASURED = re.compile(
    r"\b(tokens?|usage|cost|duration|latency|ms|seconds|time|timestamp|size|length|count|port|pid)\b"
)


class _Takes(IntEnum):
    """The values that are kept under a key. Each takes those before it too."""

    NOTHING = 0
    FLAGS = 1  # true and false, which name nobody and quote nothing, as under `is_new_user`
    WORDS = 2  # a number is a measurement under `queue.size`
    NUMBERS = 3  # and a label under `http.status_code`


def traits_of(trace: Trace) -> dict[str, str]:
    """Those of the root, the tags, the last model and the tools. The resource's are the same for many traces."""
    root = last_call = trace.root
    traits = _traits_on(root) if root else {}
    # Searching spans for tags takes time. Within one process, `@trace` puts them on its outermost span.
    untagged = root.origin if root and isinstance(root.dialect, mlflow.MLflow) else None
    for span in trace.data.spans:
        if span is not root and span.origin != untagged and mlflow.TAG_PREFIX in "".join(span.view.attributes):
            traits = {key: text for key, text in _traits_on(span).items() if key.startswith("tags.")} | traits
        if (span_type := span.span_type) in MODEL_CALLS:
            last_call = span
        elif span_type == "TOOL" and len(traits) < 2 * _MAX_TRAITS:
            name = span.get(*span.dialect.tool_name_keys) or span.name.removeprefix("execute_tool ")
            if tool := _short(name):
                traits[TOOL_PREFIX + tool] = "true"
    if model := _short(last_call and last_call.model_name):
        traits[MODEL] = model
    if " " not in "".join(traits.values()):
        return traits
    # An app may copy a short question or answer into a key of its own.
    question, answer = trace.question or "", trace.answer or ""
    said = {text for text in traits.values() if " " in text and (question.startswith(text) or answer.startswith(text))}
    return {key: text for key, text in traits.items() if text not in said}


def _traits_on(span: Span) -> dict[str, str]:
    attributes = span.view.attributes
    span_keys = tuple(attributes)
    wanted = _wanted if len(span_keys) < _MAX_TRAITS else _wanted.__wrapped__  # which would fill the cache
    return {
        name: text
        for key, name, takes in wanted(span_keys)
        if len(encoded := attributes[key]) <= 2 * _MAX_LENGTH and (text := _text_of(encoded, takes))
    }


@lru_cache(maxsize=256)
def resource_traits(resource: bytes) -> dict[str, str]:
    attributes = resource_attributes(resource).items()
    traits = [(key, text) for key, value in attributes if (takes := _takes(key)) and (text := _short(value, takes))]
    return dict(traits[:_MAX_TRAITS])


def names_a_person(key: str) -> bool:
    return key in label_keys("user") or key in label_keys("session") or bool(_PERSONAL.fullmatch(_words(key)))


@lru_cache(maxsize=256)
def _wanted(span_keys: tuple[str, ...]) -> list[tuple[str, str, _Takes]]:
    """The spans of one place in an app have the same keys."""
    return [(key, *kept) for key in sorted(span_keys) if (kept := _kept_as(key))[1]][:_MAX_TRAITS]


@lru_cache(maxsize=4096)
def _kept_as(key: str) -> tuple[str, _Takes]:
    """The name under which a span's attribute is kept. Tags and metadata are judged without their prefixes."""
    if len(key) > 2 * _MAX_KEY:
        return "", _Takes.NOTHING
    for prefix in (*_RENAMED, *declared("metadata_prefixes")):
        if key.startswith(prefix) and not key.startswith(declared("internal_metadata")):
            name = key.removeprefix(prefix)
            most = _Takes.FLAGS if names_a_person(key) else _Takes.NUMBERS
            return _RENAMED.get(prefix, prefix) + name, min(most, _takes(name))
    return key, _takes(key)


def _takes(key: str) -> _Takes:
    if len(key) > _MAX_KEY or not key.isprintable() or key.startswith(_OURS) or _LISTED.search(key):
        return _Takes.NOTHING
    words = _words(key)
    if may_hold_content(key) or _USELESS.fullmatch(words):
        return _Takes.NOTHING
    if names_a_person(key) or _SAID.fullmatch(words):
        return _Takes.FLAGS
    return _Takes.WORDS if _MEASURED.search(words) else _Takes.NUMBERS


def _words(key: str) -> str:
    return " ".join(re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", key[-_MAX_KEY:])).lower()


@lru_cache(maxsize=2048)
def _text_of(encoded: bytes, takes: _Takes) -> str | None:
    value = decode(encoded)
    # MLflow puts its attributes in JSON quotes, also on the spans of other libraries.
    return _short(from_json(value) if isinstance(value, str) and value.startswith('"') else value, takes)


def _short(value: Any, takes: _Takes = _Takes.NUMBERS) -> str | None:
    """A name or a label. Sentences, structures and measurements are none."""
    if isinstance(value, (int, float)) and len(str(value)) <= _MAX_DIGITS:
        value = str(value).lower()
    if takes is _Takes.FLAGS:
        return value if value in ("true", "false") else None
    if not isinstance(value, str) or len(value) > _MAX_LENGTH or value.startswith(("{", "[")):
        return None
    is_sentence = value.count(" ") >= _MAX_WORDS or value.endswith(_SENTENCE_ENDS)
    is_measured = takes is _Takes.WORDS and value[:1].isdigit()
    return value if value.isprintable() and not is_sentence and not is_measured else None
