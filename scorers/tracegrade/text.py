"""Any value as text, and text that is safe to store or to show. Nothing here raises on bad data."""

from collections.abc import Callable, Iterable, Mapping
from difflib import get_close_matches
from functools import partial
from typing import TYPE_CHECKING, Any

import msgspec

if TYPE_CHECKING:
    from rich.console import Console


def to_json(value: Any) -> str:
    """The JSON form of any object, with characters unescaped. What has none is written as its repr."""
    try:
        return _encode(value).decode()
    except Exception:  # an app's objects can raise anything
        return _encode(_tamed(value, set())).decode()


def as_text(value: Any) -> str:
    """A string as it is, and anything else as JSON on one line."""
    return value if isinstance(value, str) else msgspec.json.format(to_json(value), indent=0)


def compact(value: Any) -> str:
    """`as_text` for a model or a filter to read: JSON has no spaces, and an object without a JSON form is its str()."""
    try:
        return value if isinstance(value, str) else _encode_with_str(value).decode()
    except Exception:
        return to_json(value)


def encodable(text: str) -> str:
    """The text with "?" for each lone surrogate, which UTF-8 cannot hold."""
    return text if text.isascii() else text.encode(errors="replace").decode()


def escaped(text: str, keep: str = "") -> str:
    """Text that cannot steer a terminal or forge a line of a log. The characters in `keep` stay as they are."""
    return "".join(char if char.isprintable() or char in keep else repr(char)[1:-1] for char in text)


def console(*, stderr: bool = False) -> "Console":
    """Where to print for people. Give it users' text as a `Text`, so that brackets are not read as markup."""
    from rich.console import Console

    made = Console(stderr=stderr, highlight=False)
    if not made.is_terminal and not made.is_jupyter:
        made.width = max(made.width, 200)  # a log has no edge to wrap at
    if made.options.ascii_only and hasattr(made.file, "reconfigure"):
        made.file.reconfigure(errors="backslashreplace")  # such as a Windows pipe, which takes few characters
    return made


def did_you_mean(word: str, choices: Iterable[str], *, cutoff: float = 0.6, show: Callable[[str], str] = repr) -> str:
    """A sentence with the closest choice, and a space before it. It is empty if none is close."""
    return "".join(f" Did you mean {show(match)}?" for match in get_close_matches(word, choices, 1, cutoff))


def bare_trace_id(text: str) -> str:
    """A trace id as people paste it, in lower case and without MLflow's `tr-` in front."""
    return text.strip().lower().removeprefix("tr-")


def _convert(spell: Callable[[Any], str], value: Any) -> Any:
    if not isinstance(value, type):
        for method in ("model_dump", "to_dict", "tolist"):
            if callable(getattr(type(value), method, None)):
                return getattr(value, method)()
    if isinstance(value, Mapping):
        return dict(value)
    for base in (str, int, float):  # msgspec refuses their subclasses
        if isinstance(value, base):
            return base(value)
    return spell(value)


def _tamed(value: Any, seen: set[int], depth: int = 0) -> Any:
    """The same value without what the encoder refuses: odd keys, lone surrogates, cycles, broken objects."""
    if isinstance(value, str):
        return value.encode(errors="replace").decode()
    if isinstance(value, msgspec.Struct):
        value = msgspec.structs.asdict(value)
    if isinstance(value, dict | list | tuple):
        if id(value) in seen or depth > 50:
            return "..."
        inside = seen | {id(value)}
        if isinstance(value, dict):
            return {_tamed(str(key), seen): _tamed(item, inside, depth + 1) for key, item in value.items()}
        return [_tamed(item, inside, depth + 1) for item in value]
    try:
        return msgspec.Raw(_encode(value))
    except Exception:
        return f"<{type(value).__name__} object>"


_encode = msgspec.json.Encoder(enc_hook=partial(_convert, repr)).encode
_encode_with_str = msgspec.json.Encoder(enc_hook=partial(_convert, str)).encode
