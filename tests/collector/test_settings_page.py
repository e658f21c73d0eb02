import re
from pathlib import Path

from docs.generate_settings import PAGE, page
from tracegrade_collector.settings import Settings

ROOT = Path(__file__).parents[2]


def test_the_settings_page_is_current():
    assert PAGE.read_text(encoding="utf-8") == page(), "run `python docs/generate_settings.py`"


def test_every_variable_that_code_or_docs_name_is_a_setting():
    """The collector refuses one that it does not know, so a shell that has it set could not start one."""
    files = [
        ROOT / "README.md",
        *ROOT.glob("docs/*.md"),
        *ROOT.glob("scorers/**/*.py"),
        *ROOT.glob("collector/**/*.py"),
    ]
    named = {
        name for file in files for name in re.findall(r"TRACEGRADE_([A-Z_]*[A-Z])\b", file.read_text(encoding="utf-8"))
    }
    assert named <= {name.upper() for name in Settings.model_fields}
