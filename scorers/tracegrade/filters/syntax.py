"""Parses a filter into a tree. The package's `Filter` gives its keys their meaning."""

import re
from typing import NamedTuple

from tracegrade.errors import ConfigError

MAX_DEPTH = 50
_TOKEN = re.compile(
    r"""(?P<number>[-+]?(?:\d++(?:\.\d++)?|\.\d++)(?:[eE][-+]?\d++)?(?![\w.]))
    |(?P<key>\w[\w/-]*+(?:\.(?:[\w/-]++|`[^`]++`|"[^"]++"))*+|`[^`]++`)
    |(?P<text>'(?:[^'\\]|\\.|'')*+'|"(?:[^"\\]|\\.|"")*+")
    |(?P<sign>[<>!=]=|<>|[<>=(),])
    |(?P<stray>\S)""",
    re.VERBOSE | re.DOTALL,
)
_SIGNS = {"=": "=", "==": "=", "!=": "!=", "<>": "!=", "<": "<", "<=": "<=", ">": ">", ">=": ">="}
_NEGATABLE = ("LIKE", "ILIKE", "RLIKE", "IN")


class FilterError(ConfigError):
    """A mistake in a filter. `position` counts characters from 1."""

    position = 0

    @classmethod
    def at(cls, text: str, offset: int, problem: str) -> "FilterError":
        start = max(offset - 100, 0)
        shown = re.sub(r"\s", " ", text[start : offset + 100])
        error = cls(f"Bad filter, at position {offset + 1}: {problem}\n  {shown}\n  {' ' * (offset - start)}^")
        error.position = offset + 1
        return error


class Value(NamedTuple):
    """A number or a text, and its offset in the filter."""

    value: str | float
    at: int


class Clause(NamedTuple):
    """One test of one key, with the offsets that an error points to."""

    key: str
    operator: str  # a sign, LIKE, ILIKE, RLIKE, IN, or NULL
    negated: bool
    values: tuple[Value, ...]
    key_at: int
    operator_at: int


class Junction(NamedTuple):
    """Parts of which all, or any, must hold."""

    joiner: str  # AND or OR
    parts: "tuple[Junction | Clause, ...]"


class _Token(NamedTuple):
    kind: str
    text: str
    at: int


def parse(text: str) -> Junction | Clause:
    parser = _Parser(text)
    tree = parser.expression(0)
    if parser.next.kind != "end":
        raise parser.expected("AND or OR")
    return tree


class _Parser:
    def __init__(self, text: str) -> None:
        self.text = text
        self._tokens = (_Token(match.lastgroup or "", match[0], match.start()) for match in _TOKEN.finditer(text))
        self._end = _Token("end", "", len(text))
        self.next = next(self._tokens, self._end)

    def take(self) -> _Token:
        token, self.next = self.next, next(self._tokens, self._end)
        return token

    def accept(self, word: str) -> bool:
        if found := self.next.text.upper() == word:
            self.take()
        return found

    def expected(self, what: str) -> FilterError:
        kind, found, at = self.next
        if kind == "stray" and found in "'\"`":
            return FilterError.at(self.text, at, "this quote is never closed.")
        if kind == "stray" and found in "‘’“”":
            return FilterError.at(self.text, at, "this is a typographic quote. Use straight quotes.")
        return FilterError.at(self.text, at, f"expected {what}, found {repr(found) if found else 'the end'}.")

    def expression(self, depth: int) -> Junction | Clause:
        alternatives: list[Junction | Clause] = []
        while not alternatives or self.accept("OR"):
            parts = [self.term(depth)]
            while self.accept("AND"):
                parts.append(self.term(depth))
            alternatives.append(Junction("AND", tuple(parts)) if len(parts) > 1 else parts[0])
        return Junction("OR", tuple(alternatives)) if len(alternatives) > 1 else alternatives[0]

    def term(self, depth: int) -> Junction | Clause:
        if depth > MAX_DEPTH:
            raise FilterError.at(self.text, self.next.at, f"parentheses nest more than {MAX_DEPTH} deep.")
        if not self.accept("("):
            return self.clause()
        inner = self.expression(depth + 1)
        if not self.accept(")"):
            raise self.expected("AND, OR or a closing parenthesis")
        return inner

    def clause(self) -> Clause:
        if self.next.kind != "key" or self.next.text.upper() in ("AND", "OR", "NOT"):
            raise self.expected("a key such as status, name or tags.environment")
        key, at = self.take(), self.next.at
        operator, negated = self.operator()
        values = () if operator == "NULL" else self.values() if operator == "IN" else (self.value(),)
        return Clause(re.sub(r'[`"]', "", key.text), operator, negated, values, key.at, at)

    def operator(self) -> tuple[str, bool]:
        if self.next.text in _SIGNS:
            sign = _SIGNS[self.take().text]
            return ("=", True) if sign == "!=" else (sign, False)
        if self.accept("IS"):
            negated = self.accept("NOT")
            if not self.accept("NULL"):
                raise self.expected("NULL")
            return "NULL", negated
        negated = self.accept("NOT")
        if self.next.text.upper() not in _NEGATABLE:
            raise self.expected("LIKE, ILIKE, RLIKE or IN" if negated else "an operator such as =, !=, >, LIKE or IN")
        return self.take().text.upper(), negated

    def values(self) -> tuple[Value, ...]:
        if not self.accept("("):
            raise self.expected("a list such as ('a', 'b')")
        values = [self.value()]
        while self.accept(",") and self.next.text != ")":
            values.append(self.value())
        if not self.accept(")"):
            raise self.expected("a comma or a closing parenthesis")
        return tuple(values)

    def value(self) -> Value:
        kind, text, at = self.next
        value: str | float
        if kind == "number":
            value = float(text)
        elif kind == "text":
            # Other backslashes stay, so that regular expressions read as usual.
            value = re.sub(rf"[\\{text[0]}]({text[0]})|(\\.)", r"\1\2", text[1:-1])
        elif text.lower() in ("true", "false"):
            value = text.lower()
        else:
            raise self.expected("a number, or text in quotes")
        self.take()
        return Value(value, at)
