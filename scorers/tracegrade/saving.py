"""A judge as a JSON file, so that it can live in git. Loading one runs no code."""

import json
import os
import warnings
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import msgspec

from tracegrade.builtin import BY_NAME
from tracegrade.errors import ConfigError
from tracegrade.judges.custom import CustomJudge
from tracegrade.judges.lessons import AlignmentReport, Lessons
from tracegrade.registry.key_finder import KeyFinder
from tracegrade.registry.spec import read_file
from tracegrade.registry.user_code import cause_of
from tracegrade.scoring import Scorer
from tracegrade.scoring.foreign import adapted
from tracegrade.text import did_you_mean

__all__ = ["load_judge", "save_judge"]

FORMAT = 1
_VERSION_KEY = "tracegrade_judge"
_KINDS: dict[str, type[Scorer]] = {"make_judge": CustomJudge} | {kind.__name__: kind for kind in BY_NAME.values()}
_PRIMITIVES = {kind.__name__: kind for kind in (str, bool, int, float)}


def save_judge(judge: Any, path: str | os.PathLike[str]) -> None:
    """Write a built-in or `make_judge` judge, with what it has learned by `align`. `extra_headers` are left out."""
    judge = adapted(judge)
    kind = next((name for name, known in _KINDS.items() if type(judge) is known), None)
    if kind is None:
        raise ConfigError(
            f"Cannot save {getattr(judge, 'name', judge)!r}: only a built-in judge or one from make_judge is free of "
            "code. Keep this one in a Python file."
        )
    document: dict[str, Any] = {_VERSION_KEY: FORMAT, "kind": kind}
    for name, field in type(judge).model_fields.items():
        value = getattr(judge, name)
        if name == "extra_headers" and value:
            warnings.warn(f"The extra_headers of {judge.name!r} are not saved. Give them to load_judge.", stacklevel=2)
        elif name == "name" or value != field.default:
            document[name] = _as_json(judge.name, name, value)
    Path(path).expanduser().write_bytes(msgspec.json.format(msgspec.json.encode(document)) + b"\n")


def load_judge(path: str | os.PathLike[str], **changes: Any) -> Any:
    """The judge that `save_judge` wrote. Keywords replace or add arguments, such as `model` or `extra_headers`."""
    file = os.path.expanduser(path)
    return judge_from(read_file(file), file, **changes)


def judge_from(text: str, path: str, /, **changes: Any) -> Scorer:
    try:
        fields = json.loads(text)
        if not isinstance(fields, dict) or _VERSION_KEY not in fields:
            raise ConfigError("it is not what save_judge writes.")
        if (version := fields.pop(_VERSION_KEY)) != FORMAT:
            raise ConfigError(f"its format is {version!r}, and this release reads {FORMAT}. Upgrade tracegrade.")
        if (kind := str(fields.pop("kind", None))) not in _KINDS:
            raise ConfigError(f"no kind of judge is named {kind!r}.{did_you_mean(kind, _KINDS)}")
        if "feedback_value_type" in fields:
            fields["feedback_value_type"] = _type_from(fields["feedback_value_type"])
        for name, record in (("lessons", Lessons), ("alignment", AlignmentReport)):
            if fields.get(name) is not None:
                fields[name] = msgspec.convert(fields[name], record)
        return _KINDS[kind](**fields | changes)
    except (ValueError, TypeError, RecursionError) as error:
        raise ConfigError(f"Cannot load the judge in {path}: {cause_of(error)}") from None


def _as_json(judge: str, name: str, value: Any) -> Any:
    try:
        plain = _type_as_json(value) if name == "feedback_value_type" else msgspec.to_builtins(value)
    except TypeError:
        problem = "code"
    else:
        if not (problem := _key_in(plain, name, KeyFinder())):
            return plain
    fix = (
        "Take it out of the labelled traces" if name == "lessons" else f"Leave it out, and use load_judge(..., {name}=)"
    )
    raise ConfigError(f"Cannot save {judge!r}: its `{name}` holds {problem}. {fix}.")


def _key_in(value: Any, label: str, finder: KeyFinder) -> str:
    if isinstance(value, str):
        return finder.describe(value, label)
    if label.lower().endswith("headers"):
        return "headers"
    if isinstance(value, dict):
        found = (_key_in(item, str(key), finder) for key, item in value.items())
    else:
        found = (_key_in(item, label, finder) for item in (value if isinstance(value, list | tuple) else ()))
    return next(filter(None, found), "")


def _type_as_json(kind: Any) -> Any:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is None:
        return kind.__name__
    if origin is Literal:
        return {"one_of": list(arguments)}
    inner = [each for each in arguments if each is not type(None)][-1]
    return {origin.__name__ if origin in (list, dict) else "optional": _type_as_json(inner)}


def _type_from(written: Any) -> Any:
    match written:
        case str() if written in _PRIMITIVES:
            return _PRIMITIVES[written]
        case {"one_of": [_, *_] as choices}:
            return Literal[tuple(choices)]
        case {"optional": inner}:
            return _type_from(inner) | None
        case {"list": inner}:
            return list[_type_from(inner)]  # type: ignore[misc]
        case {"dict": inner}:
            return dict[str, _type_from(inner)]  # type: ignore[misc]
    raise ConfigError(f'its feedback_value_type is {written!r}. Write one such as "bool" or {{"one_of": ["a", "b"]}}.')
