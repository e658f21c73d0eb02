"""Lists and dicts that a table holds as text."""

import ast
import json
import re
from typing import Any

from tracegrade.traces.messages import parse_messages

# Unlike "[1] See the leaflet", which is text.
_STRUCTURE_START = re.compile(r"""\[\s*(["'“‘{\]]|[A-Z]\w+\(\w+=)|\{\s*["']""")
_STRING = r"""(?:'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+")"""
_STRING_OR_DICT_END = re.compile(rf"""({_STRING}|\}})(\s+(?=['"{{]))?""")
_TABLE_RULE = re.compile(r"\| ?:?--")


def structured(text: str, column: str, *, required: bool = False) -> Any:
    """JSON, or the Python spelling that pandas and numpy write to a CSV file."""
    if text.startswith(("{", "[")):
        for parse in (json.loads, _python_value):
            try:
                if isinstance(value := parse(text), dict | list):
                    return value
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
    if required:
        raise ValueError(f"its {column!r} is not valid JSON. It may have been cut short, or have a stray quote")
    return text


def _python_value(text: str) -> Any:
    """numpy leaves out the commas, and Python would read ['a' 'b'] as ['ab']."""
    return ast.literal_eval(_STRING_OR_DICT_END.sub(lambda found: found[1] + ("," if found[2] else ""), text))


def listed(text: str, column: str) -> Any:
    """The list or dict in the text of a column that holds such, or else the text."""
    return structured(text.strip(), column, required=True) if _STRUCTURE_START.match(text.lstrip()) else text


def messages_or_text(text: str, column: str) -> Any:
    if text.startswith("[") and _STRUCTURE_START.match(text) and parse_messages(value := structured(text, column)):
        return value
    return text


def between_bars(text: str) -> Any:
    """DeepEval joins passages with bars, and escapes none. Text that has a Markdown table stays whole."""
    if _STRUCTURE_START.match(text) or _TABLE_RULE.search(text):
        return text
    return [part.strip() for part in text.split("|")]
