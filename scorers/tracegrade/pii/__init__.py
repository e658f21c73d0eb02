"""Finds personal data and secrets in text, for `PIIDetection`, redaction and the registry's key check.

The time is linear in the text, whatever it holds: C-speed scans find the few places worth a look, and
every pattern is bounded or never reads a stretch twice. Boundaries are ASCII, because Chinese and
Japanese put no space around a number.
"""

import ipaddress
import re
import string
from bisect import bisect_right
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

from tracegrade.pii.named import is_secret_label, named_secrets

KINDS = ("email", "phone", "card", "ssn", "ip", "secret")
ALIASES = {"credit_card": "card", "ip_address": "ip"}  # as `PIIDetection` spells them

# What redaction leaves. The digest appears where distinct values must stay distinct.
MARKER = re.compile(r"\[REDACTED:([a-z]+)(?::[a-p]{16})?\]")


class Found(NamedTuple):
    """A stretch of text, and the kind of data in it."""

    start: int
    end: int
    kind: str


def marker(kind: str, digest: str = "") -> str:
    return f"[REDACTED:{kind}:{digest}]" if digest else f"[REDACTED:{kind}]"


def find(text: str, kinds: Collection[str] = KINDS, label: str = "") -> list[Found]:
    """The places in `text` that hold one of `kinds`, in order and disjoint.

    `label` is the key that the text is stored under: ten digits are a phone number under `user.phone` alone.
    """
    return search_unescaped(text, lambda plain: _find(plain, kinds, label))


def kinds_in(text: str, kinds: Collection[str] = KINDS) -> list[str]:
    """Which of `kinds` the text holds, or held before it was redacted."""
    present = {found.kind for found in find(text, kinds)}.union(MARKER.findall(text))
    if "card" in kinds and _FOUR_GROUPS.search(text) and _CALLED_A_CARD.search(text):
        present.add("card")
    return [kind for kind in kinds if kind in present]


def merged(found: Iterable[Found]) -> list[Found]:
    """In order, with overlapping places joined under the kind of the first."""
    joined: list[Found] = []
    for place in sorted(found, key=lambda place: (place.start, -place.end)):
        if not joined or place.start >= joined[-1].end:
            joined.append(place)
        elif place.end > joined[-1].end:
            joined[-1] = joined[-1]._replace(end=place.end)
    return joined


# Backslash escapes, at any depth of quoting. Text that was cut off is no longer JSON, but still has them.

_ESCAPE = re.compile(r"""\\\\*+(u[0-9a-fA-F]{4}|[nrtbf/"'])?""")
_ESCAPED = {"n": "\n", "r": "\r", "t": "\t", "b": "\b", "f": "\f", "/": "/", '"': '"', "'": "'", None: "\\"}


def _unescape(escape: re.Match[str]) -> str:
    return _ESCAPED.get(escape[1]) or chr(int(escape[1][1:], 16))


def search_unescaped(text: str, search: Callable[[str], Iterable[Found]]) -> list[Found]:
    """Run `search` on the text as it reads with its escapes undone, and give the places in the text itself."""
    if "\\" not in text:
        return merged(search(text))
    found = merged(search(_ESCAPE.sub(_unescape, text)))
    if not found:
        return found
    offsets, shifts = [0], [0]
    for escape in _ESCAPE.finditer(text):
        shifts.append(shifts[-1] + len(escape[0]) - 1)
        offsets.append(escape.end() - shifts[-1])

    def original(offset: int) -> int:
        return offset + shifts[bisect_right(offsets, offset) - 1]

    return [Found(original(start), original(end), kind) for start, end, kind in found]


def _find(text: str, kinds: Collection[str], label: str) -> Iterator[Found]:
    narrow = text.encode("ascii", "replace")  # one byte for each character, so offsets carry over
    if "email" in kinds:
        yield from _emails(text)
    if "card" in kinds or "phone" in kinds or "ssn" in kinds:
        yield from _numbers(text, narrow, kinds, label)
    if "ip" in kinds and any(hint.search(narrow) for hint in IP_HINTS):
        yield from _addresses(text, label)
    if "secret" in kinds:
        yield from _secrets(text, narrow, label)


def classes(**members: str) -> bytes:
    """A table for `bytes.translate` that maps each character to the name of its class, and all others to x."""
    names = {ord(char): ord(name) for name, chars in members.items() for char in chars}
    return bytes(names.get(byte, ord("x")) for byte in range(256))


# Email addresses

_DOMAIN = r"(?!\d+\.\d+\.\d)(?:[^\W_][\w-]{0,62}+\.){1,8}(xn--[a-z0-9]{2,59}|[A-Za-z]{2,24}|[^\W\d_]{2,24})"
_AT_DOMAIN = {sign: re.compile(sign + _DOMAIN) for sign in ("@", "%40")}
_NAME_REVERSED = re.compile(r"[0-9A-Za-z\u00c0-\u052f_.%+'-]{0,127}[0-9A-Za-z\u00c0-\u052f_]|\w{1,64}")
_NOT_DOMAINS = frozenset({"png", "jpg", "jpeg", "gif", "svg", "webp", "avif", "js", "css", "json", "tgz"})


def _emails(text: str) -> Iterator[Found]:
    for sign, pattern in _AT_DOMAIN.items():
        for domain in pattern.finditer(text) if sign in text else ():
            at = domain.start()
            name = _NAME_REVERSED.match(text[max(at - 128, 0) : at][::-1])
            if name and domain[1].lower() not in _NOT_DOMAINS:
                yield Found(at - name.end(), domain.end(), "email")


# Cards, phone numbers and social security numbers: each is nine or more digits, a few separators apart.

_SPACES = " \u00a0\u2009\u202f"
_DASHES = "\\-\u2010-\u2013"
_SEP = f"[{_SPACES}{_DASHES}.]"
_NUMBER_SHAPE = classes(d=string.digits, s=" -.()/?")
_NUMBER_RUN = re.compile(rb"d(?:s{0,3}+d){8,}+")
_BEFORE = r"(?<![0-9A-Za-z])(?<!\d\.)"
_AFTER = r"(?![0-9A-Za-z]|\.\d)"
_NOT_IN_ID = r"(?<![0-9A-Z]-)(?<![0-9a-f]{4}-)"  # ORD-123-456-7890, or the middle of a UUID
_END = r"(?:(?![0-9A-Za-z]|[.-]\d)|(?=x\d|ext))"
_CARD = re.compile(
    rf"{_BEFORE}(?:\d{{13,19}}|\d{{4}}({_SEP}{{1,3}})(?:\d{{4}}\1\d{{4}}\1(?:\d{{4}}|\d)|\d{{6}}\1\d{{4,5}})"
    rf"(?P<more>\1\d{{3}})?){_AFTER}",
    re.ASCII,
)
_ISSUED = re.compile(
    r"4\d{12}|4\d{15}|3[47]\d{13}|3[0689]\d{12}|(?:2[2-7]|35|5[0-8]|6\d)\d{14}|(?:4\d\d|50\d|5[6-8]\d|6[027]\d)\d{16}"
)
_SSN = re.compile(
    rf"{_BEFORE}{_NOT_IN_ID}(?!000)\d{{3}}(?:[{_DASHES}](?!00)\d\d[{_DASHES}]|[{_SPACES}](?!00)\d\d[{_SPACES}])"
    rf"(?!0000)\d{{4}}{_END}",
    re.ASCII,
)
_PHONE = re.compile(
    # International. A lone decimal point makes it a signed number.
    rf"(?<![0-9A-Za-z])\(?(?:\+|%2[Bb])(?!\d+\.\d+(?![\d.]))[1-9](?:[{_SPACES}{_DASHES}.()/]{{0,3}}\d){{8,14}}(?!\d)"
    # North American. With spaces alone it could be any three numbers, so the numbering plan must allow it.
    rf"|{_BEFORE}{_NOT_IN_ID}(?:1{_SEP})?(?:\(\d{{3}}\){_SEP}?\d{{3}}{_SEP}?|\d{{3}}[{_DASHES}/]\d{{3}}[{_DASHES}]"
    rf"|\d{{3}}\.\d{{3}}\.|(?<!\d )[2-9]\d\d[{_SPACES}][2-9]\d\d{_SEP}(?!\d{{4}} \d))\d{{4}}{_END}"
    # National, with a trunk zero.
    rf"|{_BEFORE}{_NOT_IN_ID}(?<!\d[ :/])(?P<national>(?:\(0[1-9]\d{{0,3}}\){_SEP}?|0[1-9]\d{{0,3}}{_SEP})"
    rf"(?:\d{{6,8}}|\d{{3,4}}{_SEP}\d{{3,4}}|\d\d({_SEP})\d\d\2\d\d\2\d\d)){_END}",
    re.ASCII,
)
# Bare digits are ids and timestamps, unless the words before them say otherwise.
_ANY_NUMBER = re.compile(rf"{_BEFORE}\(?\d(?:[{_SPACES}{_DASHES}()]{{0,2}}\d){{8,14}}{_AFTER}", re.ASCII)
_THEN = r"(?:[\W_]{0,3}(?:number|num|no|nr|is|me|us|at|on)){0,3}[\W_]{0,6}"
_SAYS_PHONE = re.compile(
    rf"(?:phone|(?<![a-z])(?:tel|telefon|mobile|cell|fax|whatsapp|msisdn|(?:call|text|reach) (?:me|us))){_THEN}\Z", re.I
)
_SAYS_SSN = re.compile(rf"(?:ssn|social[ _-]?security){_THEN}\Z", re.I)
# Worth reporting, though it may be mistyped or made up. Masking waits for the Luhn check.
_FOUR_GROUPS = re.compile(r"\d{4}(?:[ -]?\d{4}){3}(?!\d)")
_CALLED_A_CARD = re.compile(rf"(?<![a-z])(?:(?:master|credit)?card|visa|cc){_THEN}{_FOUR_GROUPS.pattern}", re.I)
_NOT_DIGIT = re.compile(r"[^0-9]")
_DOUBLED = str.maketrans("0123456789", "0246813579")


def is_card(digits: str) -> bool:
    """Whether an issuer uses this prefix and length, and the Luhn check holds."""
    if not _ISSUED.fullmatch(digits):
        return False
    return sum(map(int, digits[::-2] + digits[-2::-2].translate(_DOUBLED))) % 10 == 0


def _numbers(text: str, narrow: bytes, kinds: Collection[str], label: str) -> Iterator[Found]:
    for run in _NUMBER_RUN.finditer(narrow.translate(_NUMBER_SHAPE)):
        start, end = max(run.start() - 4, 0), run.end() + 3
        if "card" in kinds:
            yield from _cards(text, start, end)
        if "ssn" in kinds:
            yield from (Found(*match.span(), "ssn") for match in _SSN.finditer(text, start, end))
        if "phone" in kinds:
            for match in _PHONE.finditer(text, start, end):
                if not match["national"] or len(_NOT_DIGIT.sub("", match[0])) in (10, 11, 12):
                    yield Found(*match.span(), "phone")
        if number := _ANY_NUMBER.search(text, start, end):
            before = text[max(number.start() - 40, 0) : number.start()]
            context = label[-40:] + before if number.start() < 4 else before
            if "phone" in kinds and _SAYS_PHONE.search(context):
                yield Found(*number.span(), "phone")
            elif "ssn" in kinds and _SAYS_SSN.search(context):
                yield Found(*number.span(), "ssn")


def _cards(text: str, start: int, end: int) -> Iterator[Found]:
    while match := _CARD.search(text, start, end):
        start = match.start() + 1
        # Three more digits belong to a long card number, or are the security code.
        for stop in (match.end(), match.start("more")) if match["more"] else (match.end(),):
            if is_card(_NOT_DIGIT.sub("", text[match.start() : stop])):
                yield Found(match.start(), stop, "card")
                break


# IP addresses

IP_HINTS = (re.compile(rb"\.\d{1,3}\.\d{1,3}\.\d"), re.compile(rb":(?::|(?:[0-9a-fA-F]{1,4}:){4})"))
_OCTET = r"(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = re.compile(rf"{_BEFORE}(?!0\.|\d+\.0\.0\.0)(?:{_OCTET}\.){{3}}{_OCTET}{_AFTER}", re.ASCII)
_IPV6 = re.compile(
    r"(?<![0-9A-Za-z])(?=[0-9a-fA-F]{3,4}:)(?:[0-9a-fA-F]{0,4}:){2,7}[0-9a-fA-F]{0,4}(?![0-9A-Za-z])", re.ASCII
)
_SAYS_VERSION = re.compile(r"(?:version|release|build|section|firmware|(?<![a-z])ver|==)(?: is)?[\W_]{0,5}\Z", re.I)


def _addresses(text: str, label: str) -> Iterator[Found]:
    for match in _IPV4.finditer(text):
        before = text[max(match.start() - 20, 0) : match.start()]
        if not _SAYS_VERSION.search(label[-20:] + before if match.start() < 4 else before):
            yield Found(*match.span(), "ip")
    for match in _IPV6.finditer(text):
        address = match[0] if match[0].endswith("::") else match[0].rstrip(":")
        try:
            # Slices such as [100::2], and names such as face::add, parse too, but lie in no range that is in use.
            if not ipaddress.IPv6Address(address).is_reserved:
                yield Found(match.start(), match.start() + len(address), "ip")
        except ValueError:
            continue


# Secrets: tokens that show their issuer, and values that the words before them call secret.

_TOKEN_SHAPE = classes(t=string.ascii_letters + string.digits + "_-")
_ISSUERS = (
    r"sk-|[sr]k_(?:live|test)_|whsec_|gh[pousr]_|github_pat_|glpat-|xox[a-z]-|xai-|gsk_|hf_|npm_|pypi-|AIza|A[KS]IA|eyJ"
)
_TOKEN = re.compile(
    r"(?<![0-9A-Za-z])(?:eyJ[\w-]{16,}+(?:\.\.?[\w-]++){0,4}|A[KS]IA[0-9A-Z]{16}(?![0-9A-Za-z])"
    rf"|(?!eyJ|A[KS]IA)(?:{_ISSUERS})(?P<random>[\w-]{{16,}}+))",
    re.ASCII,
)
_TOKEN_START = re.compile(_ISSUERS.encode())
_WORDS = re.compile(r"[a-z]{1,14}(?:[_-][a-z]{1,14}|[_-]v?\d{1,4})++")  # hf_hub_download_timeout

_SECRET_WORDS = (b"passw", b"secret", b"bearer", b"authorization")
_KEY_OR_TOKEN = re.compile(rb"k(?:ey(?<=(?:api|ess|ate)key)|ey(?<=(?:api|ess|ate).key)|en(?<=token)(?!s))", re.DOTALL)
_PRIVATE_KEY = re.compile(
    r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY[A-Z ]{0,6}-----(?:\s*+(?:Proc-Type|DEK-Info|Version|Comment): .{0,100}+){0,4}"
    r"[\w\s+/=]*+(?:-----END [A-Z ]+-----)?"
)
# People put any character into a URL's password, unescaped. It ends at the first @ that a host clearly follows, or
# else at the last. Digits and then a path are a port.
URL_PASSWORD_HINT = re.compile(rb"/(?<=:/)/[^\s:/]*+:(?!\d{1,5}[/?#])")
_IN_PASSWORD = r"""(?:(?!://|',)[^\s"])"""
_CLEAR_HOST = r"[\w-]++(?:(?:\.[\w-]++)++(?::\d++)?|:\d++)(?:[/?]|(?![^\s@]{0,64}+@))|[\w-]++/[\w-]*+\?"
_URL_PASSWORD = re.compile(
    r"""://(?:[^\s:/@"'\[,]{0,128}+|[^\s:/"'\[,]{1,128}+(?=:[^\s/@]{1,256}+@)):(?!\d{1,5}[/?#,)'])"""
    rf"(?P<password>{_IN_PASSWORD}{{1,256}}?(?=@(?:{_CLEAR_HOST}))|{_IN_PASSWORD}{{1,256}}(?=@))"
)


def token_hints(raw: bytes) -> Iterator[tuple[int, int]]:
    """The long words that hold an issuer's prefix."""
    shape, end = raw.translate(_TOKEN_SHAPE) + b"x", 0
    while (start := shape.find(b"t" * 19, end)) >= 0:
        end = shape.find(b"x", start)
        if _TOKEN_START.search(raw, start, end):
            yield start, end


def secret_word_hints(raw: bytes) -> Iterator[tuple[int, int]]:
    """Where a word stands that can announce a secret."""
    lowered = raw.lower()
    for word in _SECRET_WORDS:
        end = 0
        while (start := lowered.find(word, end)) >= 0:
            end = start + len(word)
            yield start, end
    yield from map(re.Match.span, _KEY_OR_TOKEN.finditer(lowered))


def _secrets(text: str, narrow: bytes, label: str) -> Iterator[Found]:
    if label and is_secret_label(label) and len(text) >= 4 and not MARKER.fullmatch(text):
        yield Found(0, len(text), "secret")
        return
    if any(token_hints(narrow)):
        for match in _TOKEN.finditer(text):
            if not _WORDS.fullmatch(match["random"]) if match["random"] else "." in match[0] or match[0][0] == "A":
                yield Found(*match.span(), "secret")
    if any(secret_word_hints(narrow)):
        yield from (Found(*match.span(), "secret") for match in _PRIVATE_KEY.finditer(text))
        yield from _unless_masked(text, named_secrets(text))
    if "@" in text:
        yield from _unless_masked(text, (match.span("password") for match in _URL_PASSWORD.finditer(text)))


def _unless_masked(text: str, places: Iterable[tuple[int, int]]) -> Iterator[Found]:
    return (Found(start, end, "secret") for start, end in places if not MARKER.fullmatch(text, start, end))
