"""Reads users' functions alike on every Python.

From 3.14, annotations are evaluated when they are first read. That fails on a name that is imported only under
`TYPE_CHECKING`, and they are then taken as text, as `from __future__ import annotations` gives them.
"""

import inspect
from collections.abc import Callable
from importlib import import_module
from typing import Any


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    try:
        return inspect.signature(function)
    except NameError:
        as_text: dict[str, Any] = {"annotation_format": import_module("annotationlib").Format.STRING}
        return inspect.signature(function, **as_text)
    except ValueError:  # a built-in, such as max, has none to read
        return inspect.signature(lambda *args, **kwargs: None)


def annotations_as_text(function: Callable[..., Any]) -> dict[str, str]:
    """Only on 3.14 and later."""
    annotationlib = import_module("annotationlib")
    return dict(annotationlib.get_annotations(function, format=annotationlib.Format.STRING))
