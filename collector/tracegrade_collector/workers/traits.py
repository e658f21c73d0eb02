"""What results are sliced by: a trace's short attributes, without its content and without what names a person.

This goes by keys and sizes. `results/vocabulary.py` then keeps only the values that many traces share.
"""

import re
from functools import lru_cache
from typing import Any

from tracegrade import keys
from tracegrade.traces import Trace
from tracegrade.traces.content import may_hold_content
from tracegrade.traces.dialects import declared, label_keys, mlflow
from tracegrade.traces.span import Span
from tracegrade.traces.values import decode, from_json, resource_attributes

MODEL, TOOL_PREFIX = "model", "tool."
_MAX_LENGTH, _MAX_WORDS, _MAX_TRAITS = 64, 5, 40
_SENTENCE_ENDS = tuple(".?!\u3002\uff1f\uff01")
_WORDS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_PEOPLE = r"(end)?user|customer|account|acct|member|visitor|client|caller|sender|person|patient|employee|student|owner"
_PEOPLE += r"|author|actor|subject|principal|requester|recipient|subscriber|device|session|conversation|thread|chat"
_PERSON = re.compile(
    rf"(.* )?(({_PEOPLE})( ?(pseudo |full |display )?(id|uuid|name|hash|key|ref|handle|number|no))?"
    r"|(first|last|full|given|family|nick|sur) ?name|(e ?)?mail|phone|mobile|login|uid|upn|sub|by|ip|addr|address"
    r"|forwarded for|cookie|authorization|password|secret|token|api ?key)"
)
# Measurements and ids of single requests, and what every trace of a library has alike
_NO_TRAIT = re.compile(
    r"(.* )?(tokens?|usage|cost|duration|latency|ms|seconds|time|timestamp|size|length|count|port|pid)( .*)?"
    r"|(.* )?(request|response|trace|span|run|call|message) ?id|telemetry .*|process (command|executable).*"
    r"|(http )?(url|target)( full| path| query)?|code .*|exception .*"
)
# Frameworks spread their state over attributes, and then only a key's words say that it holds what was said.
_SAID = re.compile(
    r"(.* )?(response|result|query|text|thought|goal|backstory|description|instructions?|task|summary|title|comment"
    r"|utterance|context|chunk|snippet|feedback)s?|(.* )?(inputs?|outputs?|messages|documents?|args|arguments) .*"
)
_LISTED = re.compile(r"\.\d+(\.|$)")
_OURS = ("tracegrade.", keys.EVAL_PREFIX)


def traits_of(trace: Trace) -> dict[str, str]:
    """Those of the root, the tags, the last model and the tools. The resource's are the same for many traces."""
    traits: dict[str, str] = {}
    for span in trace.data.spans:
        if span is trace.root or span.raw.find(_TAG) >= 0:
            _add_attributes(span, traits, span is trace.root)
        if span.span_type == "TOOL":
            name = span.get(*span.dialect.tool_name_keys) or span.name.removeprefix("execute_tool ")
            if len(traits) < _MAX_TRAITS and (tool := _short(name)):
                traits[TOOL_PREFIX + tool] = "true"
        elif span.is_model_call and (model := _short(span.model_name)):
            traits[MODEL] = model
    if " " in "".join(traits.values()):  # an app may copy a short question or answer into a key of its own
        said = trace.question or "", trace.answer or ""
        return {
            key: text for key, text in traits.items() if " " not in text or not any(s.startswith(text) for s in said)
        }
    return traits


_TAG = mlflow.TAG_PREFIX.encode()


def _add_attributes(span: Span, traits: dict[str, str], is_root: bool) -> None:
    attributes = span.view.attributes
    for key in attributes:
        if (name := _name_of(key)) and (is_root or name != key) and len(traits) < _MAX_TRAITS:
            encoded = attributes[key]
            if len(encoded) <= 2 * _MAX_LENGTH and (text := _text_of(encoded)):
                traits.setdefault(name, text)


@lru_cache(maxsize=256)
def resource_traits(resource: bytes) -> dict[str, str]:
    attributes = resource_attributes(resource).items()
    traits = [(key, text) for key, value in attributes if _is_trait(key) and (text := _short(value))]
    return dict(traits[:_MAX_TRAITS])


def names_a_person(key: str) -> bool:
    return key in label_keys("user") or key in label_keys("session") or bool(_PERSON.fullmatch(_words(key)))


@lru_cache(maxsize=4096)
def _name_of(key: str) -> str | None:
    """What a span's attribute is kept as, if it is. Tags and metadata go by the names that filters have for them."""
    prefixes = {mlflow.TAG_PREFIX: "tags.", mlflow.METADATA_PREFIX: "metadata."}
    for prefix, ours in prefixes.items():
        if key.startswith(prefix):
            name = key.removeprefix(prefix)
            return ours + name if _is_trait(name) and not names_a_person(key) else None
    for prefix in declared("metadata_prefixes"):
        if key.startswith(prefix) and not key.startswith(declared("internal_metadata")):
            return key if _is_trait(key.removeprefix(prefix)) and not names_a_person(key) else None
    return key if _is_trait(key) and not key.startswith("mlflow.") else None


def _is_trait(key: str) -> bool:
    if len(key) > 100 or not key.isprintable() or key.startswith(_OURS) or _LISTED.search(key):
        return False
    if _SAID.fullmatch(_words(key)):
        return False
    return not (may_hold_content(key) or names_a_person(key) or _NO_TRAIT.fullmatch(_words(key)))


def _words(key: str) -> str:
    return " ".join(_WORDS.findall(key)).lower()


@lru_cache(maxsize=2048)
def _text_of(encoded: bytes) -> str | None:
    value = decode(encoded)
    # MLflow puts its attributes in JSON quotes, also on the spans of other libraries.
    return _short(from_json(value) if isinstance(value, str) and value.startswith('"') else value)


def _short(value: Any) -> str | None:
    """A name or a label. Sentences, structures and measurements are none."""
    if isinstance(value, (int, float)):
        return str(value).lower() if len(str(value)) <= 6 else None
    if not isinstance(value, str) or len(value) > _MAX_LENGTH or value.startswith(("{", "[")):
        return None
    is_sentence = value.count(" ") >= _MAX_WORDS or value.endswith(_SENTENCE_ENDS)
    return value if value.isprintable() and not is_sentence else None
