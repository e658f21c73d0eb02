"""Runs the Python examples of README.md and of every page in docs/, and follows their links.

A page's ```python blocks run in order, as one script in a process of its own. It starts in an empty folder that has
a copy of examples/, with its own data directory and the scripted provider, whose judges pass everything.

- A ```text block right after a block, with only blank lines between, is what that block prints. `...` in it stands
  for any text, and runs of white space count as one.
- A block whose first line is a file name, such as `# checks.py`, is also saved as that file.
- A fence of another language whose info string ends in a file name, such as ```csv questions.csv, is only saved.
- `<!-- not run: why -->` on the line above a block leaves it out. It must still compile.
- `<!-- setup`, lines of code, `-->` is a block that runs but that readers do not see.
- `<!-- needs: jaeger -->` anywhere gives the page a real Jaeger: TRACEGRADE_JAEGER_URL is its UI, and
  JAEGER_OTLP_ENDPOINT takes spans.
"""

import ast
import os
import re
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from tests.support.provider import Provider

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(
    r"^<!-- setup\n(?P<setup>.*?)^-->"
    r"|(?P<not_run><!-- not run: [^\n]+-->\s*)?"
    r"^(?P<indent> *)```(?P<info>[^\n]*)\n(?P<code>.*?)^(?P=indent)```\n"
    r"(?:\s*```text\n(?P<shown>.*?)^ *```\n)?",
    re.MULTILINE | re.DOTALL,
)
END_OF_BLOCK = "\x1e"


def run_page(text, folder, environment):
    """Run a page's examples, and fail where one raises or prints something other than what the page shows."""
    script, expected = [], []
    for block in BLOCK.finditer(text):
        code, info = textwrap.dedent(block["setup"] or block["code"]), (block["info"] or "python").split()
        line = text.count("\n", 0, block.start("setup" if block["setup"] else "code"))
        if block["setup"] is None and not block["info"]:
            continue
        if info[0] != "python":
            if re.fullmatch(r"[\w-]+\.\w+", info[-1]):
                (folder / info[-1]).write_text(code, encoding="utf-8")
            continue
        ast.parse(code)
        if block["not_run"]:
            continue
        if named := re.match(r"# ([\w-]+\.py)\n", code):
            (folder / named[1]).write_text(code, encoding="utf-8")
        # Each line keeps its number, so that a traceback points into the page.
        script += [""] * (line - len(script)) + code.splitlines() + [f"print({END_OF_BLOCK!r})"]
        expected.append((line, block["shown"]))
    (folder / "page.py").write_text("\n".join(script), encoding="utf-8")
    done = subprocess.run(
        [sys.executable, "page.py"], cwd=folder, env=environment, capture_output=True, encoding="utf-8", timeout=150
    )
    assert done.returncode == 0, done.stderr
    for (line, shown), printed in zip(expected, done.stdout.split(END_OF_BLOCK)[:-1], strict=True):
        if shown is not None:
            pattern = ".*".join(re.escape(" ".join(part.split())) for part in shown.split("..."))
            assert re.fullmatch(pattern, " ".join(printed.split())), f"line {line} prints:\n{printed}\nnot:\n{shown}"


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text(encoding="utf-8")], ids=lambda page: page.name
)
def test_examples_run_and_print_what_the_page_shows(page, tmp_path, request):
    text = page.read_text(encoding="utf-8")
    shutil.copytree(ROOT / "examples", tmp_path / "examples", ignore=shutil.ignore_patterns("node_modules", ".*"))
    environment = os.environ | {"PYTHONUTF8": "1"}
    if "<!-- needs: jaeger -->" in text:
        jaeger = request.getfixturevalue("jaeger")
        environment |= {"TRACEGRADE_JAEGER_URL": jaeger.query_url, "JAEGER_OTLP_ENDPOINT": jaeger.http_url}
    with Provider() as provider:
        run_page(text, tmp_path, environment | provider.env())


@pytest.mark.parametrize("page", ["```python\nprint(1 + 1)\n```\n\n```text\n3\n```\n", "```python\n1 / 0\n```\n"])
def test_a_wrong_example_is_caught(page, tmp_path):
    with pytest.raises(AssertionError):
        run_page(page, tmp_path, os.environ)


def prose(page):
    return re.sub(r"^ *```.*?^ *```|<!--.*?-->", "", page.read_text(encoding="utf-8"), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    """The anchors that GitHub gives a page's headings."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    return [link for link in re.findall(r"\]\(([^)\s]+)\)", prose(page)) if "://" not in link]


def leads_somewhere(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


def test_links_lead_to_a_file_and_a_heading():
    pages = [*PAGES, ROOT / "CHANGELOG.md", *ROOT.glob("examples/*/README.md")]
    assert [f"{page.name}: {link}" for page in pages for link in links(page) if not leads_somewhere(link, page)] == []


def test_a_broken_link_is_caught(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# A `title`, here\n```\n# code\n```\n[a](#a-title-here) [b](#code) [c](gone.md)", encoding="utf-8")
    assert [leads_somewhere(link, page) for link in links(page)] == [True, False, False]


def test_pages_that_the_source_names_exist():
    sources = [*ROOT.glob("scorers/**/*.py"), *ROOT.glob("collector/**/*.py")]
    named = {name for path in sources for name in re.findall(r"docs/[\w-]+\.md", path.read_text(encoding="utf-8"))}
    assert named
    assert [name for name in named if not (ROOT / name).exists()] == []


def test_the_index_lists_every_page():
    index = ROOT / "docs/README.md"
    assert {page.name for page in PAGES} - {index.name} - set(links(index)) == set()
