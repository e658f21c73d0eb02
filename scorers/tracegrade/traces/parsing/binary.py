"""Replaces images, sound and other binary content in a text with placeholders, such as `[image]`.

It works on text, JSON included, so it does not matter which field of which library held the bytes.
"""

import re

from tracegrade.otlp.json_codec import from_base64

_SHORTEST = 256
_LINE = 60  # of base64 that is broken into lines
# Without a known header, shorter runs may be keys, signatures or encoded text, which a judge should see.
_SHORTEST_UNKNOWN = 1024
_LONGEST_TEXT = 8192
_HEADERS = {
    "image": (b"\x89PNG", b"\xff\xd8\xff", b"GIF8", b"II*\0", b"MM\0*"),
    "audio": (b"ID3", b"OggS", b"fLaC", b"\xff\xfb", b"\xff\xf3"),
    "video": (b"\x1aE\xdf\xa3",),
    "file": (b"%PDF", b"PK\x03\x04", b"\x1f\x8b"),
}
_CONTAINERS = {b"WEBP": "image", b"WAVE": "audio", b"ftyp": "video"}

# Base64 may be broken into lines, and in JSON text its line breaks and slashes may be escaped.
_BREAK = r"(?:\r?\n|(?:\\++r)?\\++n)"
_RUN = rf"(?:[A-Za-z0-9+/_-]{{{_LINE},}}+{_BREAK}?|[A-Za-z0-9+/_-]*+\\++/)++[A-Za-z0-9+/_-]*+=*+"
_DATA_URL = re.compile(r"data:(\w++)\\*+/[\w.+-]++(?:;[\w=.-]++)*?;base64,(?:" + _RUN + r"|[A-Za-z0-9+/]++=*+)")
_BASE64 = re.compile(r"(?<![A-Za-z0-9+/_\\-])" + _RUN + r"|(?<=\\n)" + _RUN)
_BYTES_REPR = re.compile(
    r"b'(?=[^\\]{0,64}+(?:\\[^\\x][^\\]{0,64}+){0,8}\\x)(?:[^'\\]++|\\.)*+'?"
    r"|b'(?=.{0,64}?\\\\x)(?:[^'\\]++|\\\\(?:\\.|.)|\\.)*+'?"  # the same within JSON
)
_BYTE_ARRAY = re.compile(r"\[(?:\d{1,3}, ?){1024,}+\d{1,3}\]")
# Bytes that were decoded as if they were text.
_BROKEN = r"(?:[\ufffd\x00-\x08]|\\u000[0-8]|\\ufffd)"
_UNDECODED = re.compile(rf"{_BROKEN}(?:(?s:(?!{_BROKEN}).){{0,40}}+{_BROKEN}){{128,}}+")


def without_binary(text: str) -> str:
    if len(text) < _SHORTEST:
        return text
    if ";base64," in text:
        text = _DATA_URL.sub(lambda found: f"[{found[1] if found[1] in _HEADERS else 'file'}]", text)
    if "\\x" in text:
        text = _BYTES_REPR.sub(lambda found: "[file]" if len(found[0]) >= _SHORTEST else found[0], text)
    if "\ufffd" in text or "\0" in text or "\\u0000" in text:
        text = _UNDECODED.sub("[file]", text)
    if max(map(len, text.split()), default=0) >= _LINE:  # much quicker than the search, and clears most prose
        text = _BASE64.sub(_for_base64, text)
    return _BYTE_ARRAY.sub(_for_numbers, text)


def _for_base64(found: re.Match[str]) -> str:
    run = found[0]
    if len(run) < _SHORTEST:
        return run
    digits = re.sub(r"\\+[rn]|[\\\s=]", "", run[:1024])
    head = from_base64(digits[: len(digits) // 4 * 4])
    if medium := _medium(head):
        return f"[{medium}]"
    # One case alone is a number or a rule of dashes, a few letters are a gene or a filler, and zero bytes are all "A".
    is_varied = len(set(digits)) > 15
    is_encoded = set(digits) == {"A"} or (is_varied and digits.lower() != digits != digits.upper())
    if len(run) > _LONGEST_TEXT:
        return "[file]" if is_encoded or is_varied or run.endswith("=") or _repeats(digits) else run
    is_text = head.decode(errors="replace").count("\ufffd") < 2 and b"\0" not in head
    return "[file]" if is_encoded and len(run) >= _SHORTEST_UNKNOWN and not is_text else run


def _repeats(digits: str) -> bool:
    """Whether this is the base64 of one byte or one pixel over and over."""
    unit = digits[:4]
    return len(set(unit)) > 2 and not set(unit) <= set("ACGTU") and digits.startswith(unit * 64)


def _for_numbers(found: re.Match[str]) -> str:
    head = [int(number) for number in found[0][1:100].split(",")[:16]]
    medium = _medium(bytes(head)) if max(head) < 256 else None
    return f"[{medium}]" if medium else found[0]


def _medium(head: bytes) -> str | None:
    known = next((medium for medium, headers in _HEADERS.items() if head.startswith(headers)), None)
    return known or _CONTAINERS.get(head[8:12]) or _CONTAINERS.get(head[4:8])
