"""Makes a backend's words fit for the log.

Backends quote the values and credentials that they refuse: cut, escaped, and not always from the request at hand. No
search can find all of that, so only words that errors are commonly made of are kept.
"""

import re
from pathlib import Path

from tracegrade_collector.exporter.destination import Destination

_LONGEST = 400
_GAP = "…"
_VOCABULARY = frozenset(Path(__file__).with_name("error_words.txt").read_text().split())
_ENDINGS = ("", "s", "es", "d", "ed", "ing", "ly")
_WORD = re.compile(r"[^\W_]+(?:'t\b)?")
# Up to the closing quote, or to the end if the backend cut the value short.
_QUOTED = re.compile(r"""(?<!\w)(["'`])(?:\\.|(?!\1(?!\w)).)*(\1|$)""", re.DOTALL)
# A JSON reply has its cause in quotes.
_JSON_CAUSE = re.compile(r'"(?:message|msg|error|detail|reason)"\s*:\s*"((?:\\.|[^"\\])*)')
_SIGNS = re.compile(r"[^A-Za-z0-9 .,:;()/_='…-]+")
_GAPS = re.compile(r"[('/_-]*…(?:[^A-Za-z0-9]*…)*[)']*")


def fit_for_log(reply: str, destination: Destination, payload: bytes) -> str:
    """The reply to `payload`, with … for all that may be trace content or a key."""
    if reply.startswith(("{", "[")) and (cause := _JSON_CAUSE.search(reply)):
        reply = cause[1].replace('\\"', '"')
    reply = _QUOTED.sub(_GAP, destination.without_secrets(reply)[:_LONGEST])
    words = list(_WORD.finditer(reply))
    kept = [_is_common(word[0].lower()) for word in words]
    echoed = set()  # users write common words too
    for index in range(len(words) - 1):
        if kept[index] and kept[index + 1] and reply[words[index].start() : words[index + 1].end()].encode() in payload:
            echoed |= {index, index + 1}
    shown = iter(word[0] if kept[index] and index not in echoed else _GAP for index, word in enumerate(words))
    text = _SIGNS.sub(" ", _WORD.sub(lambda _: next(shown), reply))
    return " ".join(_GAPS.sub(_GAP, text).split())


def _is_common(word: str) -> bool:
    return any(word.removesuffix(ending) in _VOCABULARY for ending in _ENDINGS)
