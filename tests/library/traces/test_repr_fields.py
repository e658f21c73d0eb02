import enum
import random
from dataclasses import dataclass

import pytest

from tracegrade.traces.parsing.repr_fields import read_repr


class Role(enum.Enum):
    USER = "user"


@dataclass
class Note:
    role: object
    parts: object
    extra: object = None


def test_objects_enums_and_containers_are_read():
    note = Note(Role.USER, [Note(len, {"a": (1, 2.5)}, True)], "x")
    inner = {"role": None, "parts": {"a": [1, 2.5]}, "extra": True}
    assert read_repr(repr(note)) == {"role": "user", "parts": [inner], "extra": "x"}


def test_fields_need_no_brackets_or_commas():
    assert read_repr("role='user' content='Hi, you.' tokens=-3") == {
        "role": "user",
        "content": "Hi, you.",
        "tokens": -3,
    }


def test_any_text_comes_back_as_it_was():
    choose = random.Random(0).choices
    for _ in range(500):
        text = "".join(choose("'\"\\\n\t\x00 ()[]{}<>=:,xnu0é漢🏊", k=12))
        assert read_repr(repr(Note(text, [text])))["parts"] == [text]


def test_a_cut_repr_gives_only_its_whole_fields():
    text = repr(Note("it's me", ["one", "two"], "the end"))
    whole = read_repr(text)
    for length in range(len(text)):
        assert read_repr(text[:length]).items() <= whole.items()


@pytest.mark.parametrize("text", ["", "Just words.", "a=)", "= =", "A(b=" + "[" * 5000, "a='\\x'", "a='\\N{nothing}'"])
def test_broken_text_gives_no_fields(text):
    assert read_repr(text) == {}
