"""Marks the bytes of an encoded request that may hold personal data, without parsing it.

Whatever `tracegrade.pii` finds in a string, a mark falls in that string or in its key. The bytes next to a
string are tags and lengths that can look like any character, so nothing here trusts a word boundary.
"""

import re
from collections.abc import Collection, Iterator

import tracegrade.pii as pii

_EMAIL = (re.compile(rb"@[\w\\\x80-\xff-]++\.[\w\\\x80-\xff]"), re.compile(rb"%40"))
# Escapes that can stand for part of a match. The others, such as \n, only ever end one.
_ESCAPE = re.compile(rb"\\(?:/|u(?:00[2-7]|00[aA]0|20(?:09|1[0-3]|2[fF])))")
_LONG_INTEGER = re.compile(rb"\x18[\x80-\xff]{3}")

_HIGH_BYTES = "".join(map(chr, range(0x80, 0x100)))
_SHAPE = pii.classes(d="0123456789", p=".", w=" -", s="()/" + _HIGH_BYTES, o="[,", q='"', c=":")
# Nine digits, a few separators apart, unless they are all one fraction in JSON: a score or an embedding.
_NUMBER = re.compile(
    rb"d(?<!dd)(?<!dpd)(?!(?:(?<=od)|(?<=[oc]wd)|(?<=owwd)|(?<=qcd))pd{9,}+(?![pws]{1,9}d))(?:[pws]{0,9}+d){8,}+"
)


class Screen:
    """Quick patterns that match wherever these kinds of data may be, and in some other places."""

    def __init__(self, kinds: Collection[str]) -> None:
        self._numbers = any(kind in kinds for kind in ("card", "phone", "ssn"))
        self._secrets = "secret" in kinds
        self._hints = [_ESCAPE]
        self._hints += _EMAIL if "email" in kinds else ()
        self._hints += pii.IP_HINTS if "ip" in kinds else ()
        self._hints += [_LONG_INTEGER] if self._numbers else ()
        self._hints += [pii.URL_PASSWORD_HINT] if self._secrets else ()

    def marks(self, payload: bytes) -> bytearray:
        """One byte for each of the payload's: 1 where a closer look is needed."""
        marks = bytearray(len(payload))
        for start, end in self._places(payload):
            marks[start:end] = b"\1" * (end - start)
        return marks

    def _places(self, payload: bytes) -> Iterator[tuple[int, int]]:
        for hint in self._hints:
            yield from map(re.Match.span, hint.finditer(payload))
        if self._numbers:
            yield from map(re.Match.span, _NUMBER.finditer(payload.translate(_SHAPE)))
        if self._secrets:
            yield from pii.token_hints(payload)
            yield from pii.secret_word_hints(payload)
