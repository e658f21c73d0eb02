"""What a judge may answer: the schema that is asked for, and the check of what comes back.

Clear equivalents are converted. Anything else raises `ValueError`, since there is no default verdict.
"""

import math
import re
import types
from collections.abc import Callable
from functools import lru_cache
from typing import Any, Literal, NamedTuple, Union, get_args, get_origin

import msgspec

from tracegrade.errors import ConfigError

SKIP = "skip"
_PRIMITIVES = {str: "string", bool: "boolean", int: "integer", float: "number"}
_TRUTH = dict.fromkeys(("yes", "true", "pass", "passed"), True) | dict.fromkeys(
    ("no", "false", "fail", "failed"), False
)
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?")


class ResultType(NamedTuple):
    """How to ask for one type of result, and how to check it."""

    schema: dict[str, Any]  # of the whole reply
    instruction: str  # the same in words, for models that take no schema
    read: Callable[[Any], Any]
    strict: bool = True  # whether providers can enforce the schema
    per_block: int = 0  # how many blocks, at the end, each get a verdict. Then no block may be left out
    choices: tuple[Any, ...] = ()  # the values that a decision model picks from, if they can be listed


class _Value(NamedTuple):
    schema: dict[str, Any]
    words: str
    read: Callable[[Any], Any]
    strict: bool = True
    choices: tuple[Any, ...] = ()


def result_type(annotation: Any, *, rationale_first: bool = True) -> ResultType:
    value = _value(annotation)
    fields = [("rationale", {"type": "string"}, "a short explanation"), ("result", value.schema, value.words)]
    if not rationale_first:
        fields.reverse()
    shape = ", ".join(f'"{name}": <{words}>' for name, _, words in fields)
    schema = _object({name: schema for name, schema, _ in fields})
    return ResultType(schema, f"Reply as {{{shape}}}.", value.read, value.strict, choices=value.choices)


@lru_cache(maxsize=128)
def per_document(count: int) -> ResultType:
    """Reads as a list of [verdict, rationale]. Each document has a key, so that the schema fixes their number."""
    one = result_type(Literal["yes", "no"])
    numbers = [str(number) for number in range(1, count + 1)]

    def read(given: Any) -> list[list[Any]]:
        if isinstance(given, dict) and sorted(given) == sorted(numbers):
            given = [given[number] for number in numbers]
        elif count == 1 and not isinstance(given, list | dict):
            given = [given]
        if not isinstance(given, list) or len(given) != count:
            raise ValueError(f"one verdict for each of the {count} documents")
        items = [item if isinstance(item, dict) else {"result": item} for item in given]
        return [[one.read(item.get("result")), str(item.get("rationale") or "")] for item in items]

    instruction = (
        f'Reply as {{"result": {{"1": {{"rationale": <a short explanation>, "result": <"yes" or "no">}}, ...}}}}, with '
        f"one entry for each document number from 1 to {count}."
    )
    schema = _object({"result": _object(dict.fromkeys(numbers, one.schema))})
    return ResultType(schema, instruction, read, per_block=count, choices=one.choices)


def as_bool(given: Any) -> bool | None:
    return _TRUTH.get(_word(given))


def _object(properties: dict[str, Any]) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def _value(annotation: Any, *, nested: bool = False) -> _Value:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if isinstance(annotation, type) and annotation in _PRIMITIVES:
        words = {str: "text", bool: "true or false", int: "an integer", float: "a number"}[annotation]
        value = _Value({"type": _PRIMITIVES[annotation]}, words, lambda given: _required(annotation, given, words))
        return value._replace(choices=(True, False)) if annotation is bool else value
    if origin is Literal and all(type(choice) in _PRIMITIVES for choice in arguments):
        return _choice(arguments)._replace(choices=arguments)
    if origin in (Union, types.UnionType) and len(arguments) == 2 and type(None) in arguments:
        inner = _value(next(kind for kind in arguments if kind is not type(None)), nested=True)
        return _Value(
            {"anyOf": [inner.schema, {"type": "null"}]},
            f"{inner.words}, or null",
            lambda given: None if given is None else inner.read(given),
        )
    if not nested and ((origin is list and len(arguments) == 1) or (origin is dict and arguments[:-1] == (str,))):
        return _collection(origin, _value(arguments[-1], nested=True))
    raise ConfigError(
        f"feedback_value_type cannot be {annotation!r}. Use str, bool, int or float, one of those | None, a Literal "
        "of such values, list[T] or dict[str, T]."
    )


def _collection(kind: type, item: _Value) -> _Value:
    words = f"{'a list in which each item' if kind is list else 'an object in which each value'} is {item.words}"

    def read(given: Any) -> Any:
        if not isinstance(given, kind):
            raise ValueError(words)
        if isinstance(given, dict):
            return {key: item.read(value) for key, value in given.items()}
        return list(map(item.read, given))  # type: ignore[call-overload]

    if kind is list:
        return _Value({"type": "array", "items": item.schema}, words, read)
    return _Value({"type": "object", "additionalProperties": item.schema}, words, read, strict=False)


def _choice(choices: tuple[Any, ...]) -> _Value:
    *others, last = (msgspec.json.encode(choice).decode() for choice in choices)
    words = f"{', '.join(others)} or {last}" if others else last

    def read(given: Any) -> Any:
        tests: tuple[Callable[[Any], bool], ...] = (
            lambda choice: type(choice) is type(given) and choice == given,
            lambda choice: _word(choice) == _word(given),
            lambda choice: type(choice) in (int, float) and choice == _converted(float, given),
            lambda choice: as_bool(choice) is not None and as_bool(choice) == as_bool(given),
        )
        for test in tests:
            if len(found := list(filter(test, choices))) == 1:
                return found[0]
        raise ValueError(words)

    kinds = {_PRIMITIVES[type(choice)] for choice in choices}
    if len(kinds) == 1:
        return _Value({"type": kinds.pop(), "enum": list(choices)}, words, read)
    return _Value({"anyOf": [{"type": _PRIMITIVES[type(one)], "enum": [one]} for one in choices]}, words, read)


def _required(kind: type, given: Any, words: str) -> Any:
    if (value := _converted(kind, given)) is None:
        raise ValueError(words)
    return value


def _converted(kind: type, given: Any) -> Any:
    if not isinstance(given, str | int | float):
        return None
    word = _word(given)
    if kind is str:
        return (given if isinstance(given, str) else word).strip() or None
    if kind is bool:
        return as_bool(given)
    if not _NUMBER.fullmatch(word) or not math.isfinite(number := float(word)):
        return None
    if kind is float:
        return number
    return given if isinstance(given, int) else int(number) if number.is_integer() else None


def _word(value: Any) -> str:
    return str(value).strip().removesuffix(".").casefold()


# One schema for every built-in yes/no judge, since the schema is part of the cached prefix.
YES_NO_OR_SKIP = result_type(Literal["yes", "no", "skip"])._replace(
    instruction='Reply as {"rationale": <a short explanation>, "result": <"yes" or "no">}. '
    'Give "skip" only if there is nothing to judge.'
)
# A decision model is offered "skip" only by a question that says when to give it.
YES_NO = YES_NO_OR_SKIP._replace(choices=("yes", "no"))
