"""Tells the text that a library wrote for an object from text that somebody said.

People and models write code too, so the result is a degree. Readers weigh it against what else the trace has.
"""

import re
from enum import IntEnum


class Repr(IntEnum):
    """How sure it is that a text is an object's repr."""

    NO = 0
    POSSIBLE = 1  # Point(x=1), which may as well be an answer
    LIKELY = 2  # Reply(text='Hello'), which is an answer only if a model said it
    CERTAIN = 3  # <Reply object at 0x7f3a>, which is not even code


_START = re.compile(
    r"(?!\w++,? \w)(?:"  # clears a sentence at once
    r"(?P<angle><<?[\w.-]++[ (:>])"
    r"|(?P<call>(?:[a-z_]\w*+\.)*+(?:_?[A-Z]\w*+|namespace)(?:\[[\w, \[\]]{1,80}\])? ?[(\[{]\s*+(?:\w++ ?=|\)\Z))"
    r"|(?P<fields>\w++=\S)"  # str() of a pydantic model
    r"|(?P<container>[\[(]++(?:\{?'|<\w|[A-Z]\w*+\(\w++=)|\{')"
    r"|(?P<opaque>(?:\[object \w+\],?)+\Z|(?:[a-z]\w*+\.)++[A-Z][\w$/]*+@[0-9a-f]{4,8}\Z|System\.[\w.]+`\d\[\S+\Z"
    r"|RunResult(?:Streaming)?:\n|response:\n\w+Response\(|b'(?:data|event): )"
    r"|(?P<literal>(?:None|null|undefined)\Z|b'.*'\Z))"
)
_ANGLED = re.compile(
    r"<(?:[\w.<> ]+ object|(?:class|function|bound method|module) |<?[\w.-]+: |[A-Z]\w+(?:\(| \[| [a-z]+ \w+=)"
    r"|(?:[A-Z]\w+|(?:async_)?generator|coroutine|genexpr)>)"
)
_STRING = re.compile(r"""'(?:[^'\\]++|\\.?)*+(?:'|\Z)|"(?:[^"\\]++|\\.?)*+(?:"|\Z)""", re.DOTALL)
_BRACKET = re.compile(r"[(\[{<]|[)\]}>]")
_ONLY_FIELDS = re.compile(r"(?:\w++=\S*+ ?)++")
_ONLY_CALLS = re.compile(r"(?:[\w.]*+ ?(?:\(\))++[,\n]? ?)++")
_NOT_CODE = re.compile(r" at 0x[0-9a-fA-F]+>|<\w+\.\w+: |\(_\w+=|additional_kwargs=\{\},? response_metadata=")
_OBJECT = re.compile(r"[A-Z]\w*+\(\w++=|UUID\(|datetime\.datetime\(")
_TELLING_FIELD = re.compile(
    r"(?<![^ (\[{])(?:\w+_)?(?:content|text|role|messages?|answer|reply|output|response|result|raw|choices|parts|delta"
    r"|question|query|query_str|input|prompt|usage|metadata) ?= ?(?:['\[{<A-Z]|\"\")"
)
_TELLING_CLASS = re.compile(
    r"(?:Message|Response|Result|Output|Completion|Chunk|Event|State|Request|Context|Document|Stream|Command) ?[(\[{]"
)


def repr_degree(text: str) -> Repr:
    start = _START.match(text)
    if start is None:
        return Repr.NO
    if start.lastgroup == "opaque":
        return Repr.CERTAIN
    if start.lastgroup == "literal":
        return Repr.POSSIBLE
    text = text.rstrip()
    if start.lastgroup == "angle":
        if not text.endswith(">") or text.endswith("/>") or "</" in _STRING.sub("", text):
            return Repr.NO  # markup, or a sentence
        return Repr.CERTAIN if " at 0x" in text else Repr.LIKELY if _ANGLED.match(text[:200]) else Repr.NO
    # A repr has single quotes unless the text has an apostrophe, so other double quotes are a sign of code.
    bare = _STRING.sub(lambda found: "''" if found[0][0] == "'" else '""' if "'" in found[0] else "~", text)
    if not (_ONLY_FIELDS if start.lastgroup == "fields" else _ONLY_CALLS).fullmatch(_outline(bare)):
        return Repr.NO  # a sentence that begins with code
    if _NOT_CODE.search(bare):
        return Repr.CERTAIN
    if start.lastgroup == "container" and not _OBJECT.search(bare):
        return Repr.NO  # plain data, which can be parsed
    if _TELLING_FIELD.search(bare) or (_TELLING_CLASS.search(bare) and "~" not in bare):
        return Repr.LIKELY
    if start.lastgroup == "fields":
        return Repr.LIKELY if _OBJECT.search(bare) else Repr.POSSIBLE if "''" in bare else Repr.NO
    return Repr.POSSIBLE


def is_repr(text: str) -> bool:
    """Whether a library wrote this text for an object that it could not serialise."""
    return repr_degree(text) >= Repr.LIKELY


def is_dump(text: str) -> bool:
    """Whether this is a repr beyond doubt."""
    return _START.match(text) is not None and repr_degree(text) is Repr.CERTAIN


def _outline(code: str) -> str:
    """The code with "()" for each outermost pair of brackets, and for one that a length limit has left open."""
    outside, depth, position = [], 0, 0
    for bracket in _BRACKET.finditer(code):
        if bracket[0] in "([{<":
            if not depth:
                outside.append(code[position : bracket.start()] + "()")
            depth += 1
        elif depth:
            depth -= 1
            position = bracket.end()
    return "".join(outside) + ("" if depth else code[position:])
