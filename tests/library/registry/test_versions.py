"""Which edits make a new version of a scorer in a file, and so restart its learner and its alerts' baseline."""

import pytest

from tracegrade.loading import load
from tracegrade.registry.spec import read_sources

FILES = {
    "checks.py": '''
"""Our checks."""
import re, os
from tracegrade import RegexMatch

MOST = 10
RULES = []
RULES.append(str.isascii)

def count(text): return len(re.findall("x", text))

@scorer
def short(outputs): return count(outputs) < MOST  # words

@scorer
def polite(outputs):
    from team.words import RUDE
    return RUDE not in outputs

cites = RegexMatch(name="cites", pattern="http")
panel = scorer(lambda outputs: short(outputs=outputs), name="panel")

cites.register().start(sampling_config=ScorerSamplingConfig(0.5))
for check in short, polite, panel:
    check.register().start(sampling_config=ScorerSamplingConfig(0.25))

if __name__ == "__main__":
    print(short("a"), polite("b"))
''',
    "team/__init__.py": "",
    "team/words.py": "from .lists import RUDE  # shared",
    "team/lists.py": "RUDE = 'fool'",
    "unrelated.py": "OTHER = 1",
}


def versions():
    sources = read_sources("checks.py", None)
    return sources, {live.scorer.name: live.version for live in load(sources)}


@pytest.mark.parametrize(
    ("before", "after", "changed", "reloads"),
    [
        ("# words", "# letters\n\n", "", True),
        ("Our checks", "All our checks", "", True),
        ("import re, os", "import re, os, json", "", True),
        ("0.5", "0.75", "", True),
        ("0.25", "0.125", "", True),
        ('short("a")', 'short("abc")', "", True),
        ('"http"', '"https"', "cites", True),
        ("not in outputs", "not in outputs.lower()", "polite", True),
        ("MOST = 10", "MOST = 100", "short panel", True),
        ('"x"', '"xy"', "short panel", True),
        ("str.isascii", "str.isprintable", "short polite cites panel", True),
        ("'fool'", "'oaf'", "polite", True),
        ("# shared", "# ours", "", False),
        ("OTHER = 1", "OTHER = 22", "", False),
    ],
)
def test_an_edit_changes_only_the_scorers_that_it_can_affect(write, before, after, changed, reloads):
    for name, code in FILES.items():
        write(name, code)
    old_sources, old = versions()
    [name] = [name for name, code in FILES.items() if before in code]
    write(name, FILES[name].replace(before, after))
    sources, new = versions()
    assert {name for name in old if old[name] != new[name]} == set(changed.split())
    assert (sources != old_sources) == reloads


@pytest.mark.parametrize(
    "code",
    [
        "scorer(lambda: 1234, name='inline').register()",
        "def helper(): return 1234\n@scorer\ndef dynamic(): return globals()['helper']()",
        "TABLE = []\n@TABLE.append\ndef rule(): return 1234\n@scorer\ndef by_table(): return TABLE[0]()",
        "@scorer\ndef deep(): return 1234" + " + 1" * 600,
    ],
    ids=["in no variable", "by name", "in a table", "deeply nested"],
)
def test_code_that_is_hard_to_follow_counts_as_the_scorers(write, code):
    write("checks.py", code)
    _, old = versions()
    write("checks.py", code.replace("1234", "12345"))
    assert versions()[1] != old
