"""A scorer that cannot run costs only itself, and whoever started it is told why."""

import json
import sqlite3
from contextlib import closing

import pytest

from tests.collector.scoring.test_live_scorers import CONSTANT, run_script, scored, value_now
from tests.support.provider import MODEL
from tests.support.servers import wait_until
from tracegrade import PIIDetection, ResponseLength, Safety, ScorerSamplingConfig, delete_scorer

ALWAYS = ScorerSamplingConfig(1)
HANGS = "import pathlib, time; pathlib.Path('hanging').touch(); time.sleep(1000)\n"


def listed(collector):
    return {each["name"]: each for each in json.loads(collector.run("scorers", "list", "--json").stdout)}


def start_from_modules(collector, *names):
    """Each scorer is stored by reference to a module of its own. Gives the modules' files."""
    (folder := collector.folder / "elsewhere").mkdir()
    for name in names:
        (folder / f"{name}.py").write_text(CONSTANT.format(1).replace("constant", name))
    start = "from {0} import {0}; {0}.register().start(sampling_config=ScorerSamplingConfig(1))\n"
    run_script(collector, "".join(map(start.format, names)))
    return [folder / f"{name}.py" for name in names]


def test_no_registered_scorer_stops_start_up_or_the_others(serve, backend, provider, tmp_path):
    terms = {"budget": "$5/day", "prices": "openai:/other=1/2"}
    collector = serve(backend, start=False, environment=provider.env(), scorers="pii_detection@0.99999", **terms)
    crashes, changed = start_from_modules(collector, "crashes", "changed")
    crashes.write_text("import os; os._exit(3)")
    changed.write_text("def changed(answer): return 1")
    Safety().register().start(sampling_config=ALWAYS)
    damage = {
        "payload": "UPDATE versions SET payload = x'c1'",
        "text": "UPDATE versions SET payload = CAST(x'ff' AS TEXT)",
        "rate": "UPDATE scorers SET rate = 'often'",
        "filter": "UPDATE scorers SET filter_string = 'status ='",
    }
    for name in *damage, "pii_detection", "sound":
        PIIDetection().register(name=name).start(sampling_config=ALWAYS)
    with closing(sqlite3.connect(tmp_path / "data" / "registry.db")) as db, db:
        for name, statement in damage.items():
            db.execute(f"{statement} WHERE name = ?", [name])

    assert scored(collector.start(), backend).keys() == {"pii_detection", "sound"}
    found = listed(collector)
    assert {name: each["status"] for name, each in found.items()} == {
        **dict.fromkeys([*damage, "crashes", "changed", "safety"], "FAILED"),
        "pii_detection": "SHADOWED",
        "sound": "STARTED",
    }
    assert all("damaged" in found[name]["problem"] for name in damage)
    assert collector.stop() == 0
    assert f"{MODEL} has no price" in collector.run("scorers", "list").stdout
    for name in damage:
        delete_scorer(name=name, version="all")


def test_start_says_what_the_running_collector_made_of_the_scorer(serve, backend, provider, caplog):
    terms = {"budget": "$5/day", "prices": "openai:/other=1/2"}
    collector = serve(backend, environment=provider.env(), code="pii = PIIDetection()", **terms)
    Safety().register().start(sampling_config=ALWAYS)
    assert "FAILED" in caplog.text and f"{MODEL} has no price" in caplog.text
    said = collector.run("scorers", "start", "pii_detection")
    assert "TRACEGRADE_SCORERS has a scorer of the same name" in said.stderr and "Started" not in said.stdout

    caplog.clear()
    ResponseLength(max_length=5).register().start(sampling_config=ALWAYS)
    assert not caplog.text
    assert scored(collector, backend).keys() == {"pii_detection", "response_length"}


def test_a_damaged_registry_costs_only_the_registered_scorers(serve, backend, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "registry.db").write_bytes(b"Not a database. " * 100)
    collector = serve(backend, code=CONSTANT.format(1))
    assert "No registered scorer runs" in collector.log
    (tmp_path / "checks.py").write_text(CONSTANT.format(2))
    wait_until(lambda: value_now(collector, backend) == 2)


def test_a_file_that_hangs_on_import_holds_up_neither_the_registry_nor_its_correction(serve, backend, tmp_path):
    collector = serve(backend, code=CONSTANT.format(1))
    (tmp_path / "checks.py").write_text(HANGS)
    wait_until((tmp_path / "hanging").exists)
    PIIDetection().register().start(sampling_config=ALWAYS)
    wait_until(lambda: scored(collector, backend).keys() == {"constant", "pii_detection"})
    (tmp_path / "checks.py").write_text(CONSTANT.format(2))
    wait_until(lambda: value_now(collector, backend) == 2)


@pytest.fixture
def impatient(tmp_path):
    """The environment of a collector whose first try at a registered scorer is short."""
    (folder := tmp_path / "site").mkdir()
    (folder / "sitecustomize.py").write_text(
        "import sys\n"
        "if 'serve' in sys.orig_argv:\n"
        "    from tracegrade_collector.scoring import active\n"
        "    active._FIRST_TRY_SECONDS = 2\n"
    )
    return {"PYTHONPATH": str(folder)}


def test_a_registered_scorer_that_is_slow_to_load_joins_later(serve, backend, impatient, tmp_path):
    collector = serve(backend, start=False, environment=impatient)
    slow, _ = start_from_modules(collector, "slow", "sound")
    slow.write_text("import os, time\nwhile not os.path.exists('go'): time.sleep(0.02)\n" + slow.read_text())
    collector.start()
    assert "slow" not in scored(collector, backend)
    (tmp_path / "go").touch()
    wait_until(lambda: scored(collector, backend).keys() == {"slow", "sound"})
