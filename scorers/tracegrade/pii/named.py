"""Finds the values that a name such as `password` calls secret, in whatever notation they are written.

Each name is looked at once, with patterns that are anchored beside it, and the search goes on after what they found.
What a name is followed by in prose, in code or in a schema is no secret, so the looser a notation is, the more
its value must look like one.
"""

import re
from collections.abc import Iterator

Place = tuple[int, int]


def _pattern(text: str) -> re.Pattern[str]:
    return re.compile(text, re.IGNORECASE | re.ASCII)


_NAME = (
    r"(?:passw(?:or)?d|secret(?:[_-]?key)?|(?:api|access|private)[ _-]?key|authorization"
    r"|(?:access|refresh|auth|api|session|bot|id)[ _-]?token)"
)
_NAMES = _pattern(rf"(?=[psarbi?&])(?:{_NAME}|[?&]token(?==)|bearer(?= ))")
_LABEL = _pattern(rf"{_NAME}(?:[._]value|\.\d{{1,3}})?\Z")
_WHOLE_NAME = _pattern(rf"[\w.-]{{0,60}}{_NAME}")
_NAME_KEY, _VALUE_KEY = r"(?:name|key|header|field)", r"val(?:ues?)?"
_IS_NAME_KEY = _pattern(rf"(.*?){_NAME_KEY}")
_IS_VALUE_KEY = _pattern(rf"(.*?){_VALUE_KEY}")
# Under a secret's name, these say something about it: in a tool's schema, or in a reference to a store of secrets.
_DESCRIPTIVE = _pattern(
    r"type|title|description|format|pattern|required|in|name|label|scheme|status|id|\$?ref|(?:min|max)\w*|expire\w*"
    r"|\w+_at|placeholder|message|error|amount|currency"
)

_WORD = r"(?:[A-Z]?[a-z]++|[A-Z]++)"
_PLAIN_WORDS = re.compile(rf"{_WORD}(?:[._-]{_WORD})*+[.!?:*]*+")
_WORDS_OR_NAMES = re.compile(r"(?:[A-Za-z][a-z]++|[A-Z]{2,}+|\b\w\b|\b\d\d\b|[\s_.,:!?'-]|[^\x00-\x7f])*+")
_PLACEHOLDER = re.compile(r"\$\w+|\*+|\$?\{.*|\$\(.*|%\(.*|\[[A-Za-z_ ]+\]?|\[REDACTED:.*")
_CODE = re.compile(
    r"[A-Za-z_][A-Za-z_.]*+[(\[][A-Za-z_.(\[]*+\d?(?:[)\],=].*)?"  # a call or an index
    r"|[A-Za-z_]++(?:\.\w++)++\(.*|[A-Za-z_]++(?:\.[A-Za-z_]++)++|_[a-z_]++"
)
_NO_PASSWORD = _pattern(r".*pass.*|string|required|optional|hidden|missing|invalid|incorrect|undefined|redacted")


def is_secret_label(label: str) -> bool:
    return _LABEL.search(label[-30:]) is not None


def is_secret_name(text: str) -> bool:
    return _WHOLE_NAME.fullmatch(text) is not None


def inner_label(outer: str, key: str) -> str:
    """The label of a value that is under `key`, in an object that is under `outer`."""
    return outer if is_secret_label(outer) and not _DESCRIPTIVE.fullmatch(key) else key


def holds_a_name(label: str) -> bool:
    return _IS_NAME_KEY.fullmatch(label[-80:]) is not None


def are_name_and_value(first: str, second: str) -> bool:
    """Whether these are labels such as `headers.0.name` and `headers.0.value`."""
    name, value = _IS_NAME_KEY.fullmatch(first[-80:]), _IS_VALUE_KEY.fullmatch(second[-80:])
    return bool(name and value and name[1] == value[1])


def reads_as_words(text: str) -> bool:
    """After "password" in a list, such text is the next item, and anything else is the password."""
    return _WORDS_OR_NAMES.fullmatch(text) is not None


def named_secrets(text: str) -> Iterator[Place]:
    at = 0
    while name := _NAMES.search(text, at):
        at = name.end()
        for notation in (_block, _assignment, _pair, _name_and_value, _element):
            if places := notation(text, name):
                yield from (place for place in places if place[1] - place[0] >= 4)
                at = max(at, places[-1][1])
                break


# Values

_SCHEME = r"(?:bearer|basic|token|digest|negotiate|ntlm|api-?key|key|bot) "
# A quote that a letter follows was an escaped one.
_QUOTED = _pattern(
    r"""(?:Secret\w{0,9}\()?[bru]?(?P<quote>["'`])(?![ ,)]|(?P=quote))"""
    r"""(?P<value>(?:(?!(?P=quote)).)*+(?:(?P=quote)(?=\w)(?:(?!(?P=quote)).)*+){0,4}+)(?:(?P=quote)|\Z)"""
)
_BARE = _pattern(
    rf"""["']?(?P<scheme>{_SCHEME})?(?P<value>(?:[^\s"'`<>&;,]|[&;,](?![\w.\[\]-]{{1,40}}[=:])){{1,4096}}+)"""
)
_OPENS = re.compile(r"""[{\[(]\s*+(?:[{\[(]\s*+){0,4}(?:b?["']|\w{1,40}:\s)""")
_PART = re.compile(r"""(?P<string>"[^"\n]*+"|'[^'\n]*+')(?P<colon>\s*+:)?|(?<!\w)(?P<key>\w++):|[{\[(]|[}\])]""")
_MAX_CONTAINER = 4096


def _value(text: str, at: int, *, is_sure: bool = False) -> list[Place]:
    """The value that starts here. `is_sure` takes a plain word for a secret too."""
    if _OPENS.match(text, at):
        return _strings_within(text, at)
    if quoted := _QUOTED.match(text, at):
        return [quoted.span("value")]
    if not (bare := _BARE.match(text, at)):
        return []
    value, start = bare["value"].rstrip(",;&)]}"), bare.start("value")
    is_word = _PLAIN_WORDS.fullmatch(value) and not is_sure
    if is_word or len(value) < (4 if is_sure else 6) or _PLACEHOLDER.fullmatch(value) or _CODE.fullmatch(value):
        return []
    return [(start, start + len(value))]


def _strings_within(text: str, at: int) -> list[Place]:
    """Of an object or a list, in JSON or in a language's own notation. The last, empty, place is its end."""
    places, depth, key, end = [], 0, "", at
    for part in _PART.finditer(text, at, at + _MAX_CONTAINER):
        end = part.end()
        if part["colon"] or part["key"]:
            key = part["key"] or part["string"][1:-1]
        elif part["string"]:
            if not _DESCRIPTIVE.fullmatch(key):
                places.append((part.start() + 1, end - 1))
        elif (depth := depth + (1 if part[0] in "{[(" else -1)) == 0:
            break
    return [*places, (end, end)]


def _before(pattern: re.Pattern[str], text: str, name: re.Match[str]) -> re.Match[str] | None:
    return pattern.search(text, max(name.start() - 100, 0), name.start())


# Notations. Each is given a name, and gives the places of its value, or none if the name is not written that way.

_ASSIGNS = _pattern(
    r"""["'`\]*]{0,3}[ \t]{0,32}(?:: ?\w{1,12} = |=>|:=|:|=(?!=)|%3D)(?:\*\*(?= ))?"""
    r"""[ \t]{0,32}(?:\n\s{0,32}(?=["'{\[]))?| is:? """
)
_STARTS_LINE = _pattern(r"(?:\A|\n)(?P<indent>[ \t]*+(?:- )?)(?:export )?[\w.-]*+\Z")
_IN_QUERY = _pattern(r"[?&;][\w.\[-]*+\Z")
_ONE_WORD_LINE = re.compile(r"(?:=|: )([a-z]{6,}+)\r?(?:\n|\Z)")
_OPTION = _pattern(r"(?<![\w-])--?[\w-]*+\Z")


def _assignment(text: str, name: re.Match[str]) -> list[Place]:
    """password=…, "password": "…", password is …, --password …"""
    at = name.end()
    if sign := _ASSIGNS.match(text, at):
        in_query = sign[0] == "=" and _before(_IN_QUERY, text, name)
        return _value(text, sign.end(), is_sure=bool(in_query) or _is_password_line(text, name))
    if text.startswith(" ", at) and (name[0].lower() == "bearer" or _before(_OPTION, text, name)):
        return _value(text, at + 1)
    return []


def _is_password_line(text: str, name: re.Match[str]) -> bool:
    """A line of YAML or of an environment file. People choose passwords, so one can be a plain word."""
    line = name[0] in ("password", "PASSWORD") and _ONE_WORD_LINE.match(text, name.end())
    return bool(line and not _NO_PASSWORD.fullmatch(line[1]) and _before(_STARTS_LINE, text, name))


_OPENS_BLOCK = re.compile(r":[ \t]*+(?P<is_text>[|>][+-]?)?[ \t\r]*+(?=\n)")
_BLOCK_LINE = re.compile(r"\n(?P<indent>[ \t]*+(?:- )?)(?P<line>(?:(?P<key>[\w$-]{1,40}): )?(?P<value>[^\r\n]*+))\r?")


def _block(text: str, name: re.Match[str]) -> list[Place]:
    """YAML's indented lines under the name."""
    if not ((opening := _OPENS_BLOCK.match(text, name.end())) and (head := _before(_STARTS_LINE, text, name))):
        return []
    places: list[Place] = []
    at = opening.end()
    while (line := _BLOCK_LINE.match(text, at, name.end() + _MAX_CONTAINER)) and line["line"]:
        if len(line["indent"]) <= len(head["indent"]):
            break
        at = line.end()
        if opening["is_text"]:
            places.append(line.span("line"))
        elif not _DESCRIPTIVE.fullmatch(line["key"] or ""):
            places += _value(text, line.start("value"))
    return places


_NEXT_ITEM = _pattern(r"""["'],\s{0,32}""")
_STARTS_ITEM = _pattern(r"""(?:(?P<nested>[\[(,]\s*+[\[(])|[\[(,])\s*+b?["'][\w.-]*+\Z""")
_ENDS_PAIR = re.compile(r"""["']\s*+[\])]""")


def _pair(text: str, name: re.Match[str]) -> list[Place]:
    """["Authorization", "…"], and setHeader("Authorization", "…")"""
    comma = _NEXT_ITEM.match(text, name.end())
    if not (comma and (item := _before(_STARTS_ITEM, text, name)) and (value := _QUOTED.match(text, comma.end()))):
        return []
    is_pair = item["nested"] and _ENDS_PAIR.match(text, value.end("value"))
    return [value.span("value")] if is_pair or not reads_as_words(value["value"]) else []


_IS = r"""["']?\s{0,8}[:=]\s{0,8}"""
_NAME_FIELD = rf"""{_NAME_KEY}{_IS}["']?[\w.-]*+\Z"""
_NAMED_BY_FIELD = _pattern(_NAME_FIELD)
# Other fields may come between, but not the end of the object, the next item of a list, or another name.
_THEN_VALUE = _pattern(
    rf"""(?:["',]|\s++(?={_VALUE_KEY}))(?:(?!\n\s*+[-\n]|\b{_NAME_KEY}{_IS})[^{{}}<>()]){{0,200}}?\b{_VALUE_KEY}{_IS}"""
)
_VALUE_FIRST = _pattern(
    rf"""\b{_VALUE_KEY}{_IS}(?P<quote>["'])(?P<value>(?:(?!(?P=quote)).)*+)(?P=quote),?\s*+["']?{_NAME_FIELD}"""
)


def _name_and_value(text: str, name: re.Match[str]) -> list[Place]:
    """{"name": "password", "value": "…"}, and the same in YAML, in a call and in XML's attributes."""
    if not _before(_NAMED_BY_FIELD, text, name):
        return []
    if field := _THEN_VALUE.match(text, name.end()):
        return _value(text, field.end(), is_sure=True)
    earlier = _VALUE_FIRST.search(text, max(name.start() - 600, 0), name.start())
    return [earlier.span("value")] if earlier else []


_CONTENT = r"\s*+(?:<(?:value|string)>\s*+)?(?:<!\[CDATA\[(?P<data>[^\n<]{1,4096}?)\]\]>|(?P<text>[^<]{1,4096}+)(?=</))"
_ELEMENTS = (  # what stands before the name, and what after
    (_pattern(r"<[\w:.-]*+\Z"), _pattern(rf"(?:\s[^<>]{{0,300}}+)?(?<!/)>{_CONTENT}")),
    (_NAMED_BY_FIELD, _pattern(rf"""["'][^<>]{{0,300}}+(?<!/)>{_CONTENT}""")),
    (_pattern(rf"<{_NAME_KEY}>[\w.-]*+\Z"), _pattern(rf"</\w{{1,10}}>(?=\s*+<(?:value|string)>){_CONTENT}")),
)


def _element(text: str, name: re.Match[str]) -> list[Place]:
    """<password>…</password>, <entry key="password">…</entry> and <name>password</name><value>…</value>"""
    for before, after in _ELEMENTS:
        if (content := after.match(text, name.end())) and _before(before, text, name):
            start = content.start("data" if content["data"] else "text")
            return [(start, start + len(content["data"] or content["text"].rstrip()))]
    return []
