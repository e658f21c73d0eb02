import json
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import pytest
from click.testing import CliRunner

from tests.support.provider import Provider
from tracegrade import (
    ConfigError,
    ConversationalSafety,
    Correctness,
    Guidelines,
    PIIDetection,
    ResponseLength,
    Safety,
    ScorerSamplingConfig,
    Trace,
    delete_scorer,
    get_all_scorers,
    get_scorer,
    list_scorers,
    make_judge,
    make_scorer_ensemble,
    scorer,
)
from tracegrade.filters import applies
from tracegrade.loading import load
from tracegrade.paths import data_dir
from tracegrade.registry.spec import read_sources
from tracegrade_collector.cli import main
from tracegrade_collector.store.disk.data_dir import exclusive

HALF = ScorerSamplingConfig(sample_rate=0.5)
START = ".register().start(sampling_config=ScorerSamplingConfig(sample_rate=1))"


def state(one):
    return one.status, one.sample_rate, one.filter_string, one.scorer_version


def live_results():
    """What a collector's worker makes of the registry."""
    found = load(read_sources("", data_dir()))
    return {live.scorer.name: (live.version, live.scorer.run(outputs="a b c")) for live in found}


def cli(*arguments, status=0):
    result = CliRunner().invoke(main, ["scorers", *arguments])
    assert result.exit_code == status, result.output
    return result.output


def test_register_start_update_and_stop():
    original = PIIDetection()
    registered = original.register(name="pii")
    started = registered.start(sampling_config=HALF)
    filtered = started.update(sampling_config=ScorerSamplingConfig(filter_string="status = 'OK'"))
    assert state(get_scorer(name="pii")) == state(filtered) == ("STARTED", 0.5, "status = 'OK'", 1)
    assert (original.name, state(original)) == ("pii_detection", ("UNREGISTERED", None, None, None))
    assert (registered.name, state(registered)) == ("pii", ("STOPPED", 0, None, 1))
    assert state(original.stop(name="pii")) == ("STOPPED", 0, "status = 'OK'", 1)
    assert state(filtered.start(sampling_config=ScorerSamplingConfig(1, ""))) == ("STARTED", 1, None, 1)


def test_the_latest_version_runs_and_numbers_are_not_reused():
    ResponseLength(max_length=1).register().start(sampling_config=HALF)
    assert state(ResponseLength(max_length=2).register()) == ("STARTED", 0.5, None, 2)
    assert get_scorer(name="response_length", version=1).max_length == 1
    assert [one.max_length for one in list_scorers()] == [2]
    delete_scorer(name="response_length", version=2)
    assert live_results()["response_length"][0] == "1"
    assert ResponseLength(max_length=3).register().scorer_version == 3
    delete_scorer(name="response_length", version="all")
    assert (list_scorers(), live_results()) == ([], {})


def test_experiment_id_limits_a_scorer_to_a_service():
    PIIDetection().register(experiment_id="shop").start(sampling_config=HALF)
    [live] = load(read_sources("", data_dir()))
    traces = [Trace.from_values("q", "a", service=name) for name in ("shop", "bank")]
    assert [applies(live.filter_string, live.service, trace) for trace in traces] == [True, False]
    assert [len(list_scorers(experiment_id=name)) for name in ("shop", "bank", None)] == [1, 0, 1]
    with pytest.raises(ConfigError, match="already registered for the service 'shop'"):
        PIIDetection().register(experiment_id="bank")


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        (lambda one: Safety().start(sampling_config=HALF), r"No scorer named 'safety'.*register\(\)"),
        (lambda one: one.start(sampling_config=ScorerSamplingConfig()), "above 0"),
        (lambda one: one.start(sampling_config=ScorerSamplingConfig(1.5)), "0 to 1, not 1.5"),
        (lambda one: one.update(sampling_config=ScorerSamplingConfig(float("nan"))), "0 to 1"),
        (lambda one: one.start(sampling_config=ScorerSamplingConfig(1, "status == OK")), "position 11"),
        (lambda one: one.start(sampling_config=0.5), "ScorerSamplingConfig"),
        (lambda one: one.register(name=" "), "Give a name"),
        (lambda one: get_scorer(name="pii_detecton"), "Did you mean 'pii_detection'"),
        (lambda one: get_scorer(name=one.name, version=7), "no version 7"),
        (lambda one: delete_scorer(name=one.name), 'version="all"'),
    ],
)
def test_a_mistake_changes_nothing(mistake, cause):
    with pytest.raises(ConfigError, match=cause):
        mistake(PIIDetection().register())
    assert list(map(state, list_scorers())) == [("STOPPED", 0, None, 1)]


def test_every_kind_of_judge_comes_back_and_scores(monkeypatch):
    judges = [
        *get_all_scorers(),
        Guidelines(guidelines=["Be brief."], inference_params={"max_tokens": 50}),
        make_judge("tone", "Rate {{ outputs }}", feedback_value_type=Literal["warm", "cold"]),
        make_scorer_ensemble(name="both", scorers=[Safety(), PIIDetection()], ensemble_fn="agg_all"),
    ]
    with Provider() as provider:
        provider.use(monkeypatch)
        judges[-2](outputs="used before it is registered")
        for judge in judges:
            judge.register()
            assert get_scorer(name=judge.name).model_dump() == judge.model_dump()
        assert get_scorer(name="tone")(outputs="Hello").value == "warm"
        assert get_scorer(name="both")(outputs="Hello").value is True
    assert get_scorer(name=ConversationalSafety().name).is_session_level_scorer


def test_a_scripts_scorers_outlive_the_script(write, python):
    write("app/limits.py", "EXTRA = 10")
    code = f"""
        import functools, re
        WORD = re.compile(r"\\w+")

        @functools.cache
        def count(text): return 1 + count(text[word.end():]) if (word := WORD.search(text)) else 0

        @scorer(pass_if=lambda value: value > 1)
        async def words(outputs):
            import limits
            return count(outputs) + limits.EXTRA

        class Longer(Scorer):
            name: str = "longer"
            than: int
            def __call__(self, *, outputs): return count(outputs) > self.than

        words{START}
        Longer(than=2){START}
    """
    script = write("app/start.py", code)
    python(script)
    script.unlink()
    assert live_results() == {"longer": ("1", True), "words": ("1", 13)}
    assert "return count(outputs) + limits.EXTRA" in json.loads(cli("list", "--json"))[1]["definition"]


def test_a_modules_scorer_is_imported_from_its_folder_and_a_new_version_takes_effect(write, python):
    code = """
        import threading
        LOCK = threading.Lock()  # cannot be pickled

        @scorer
        def answer():
            with LOCK:
                return {}
    """
    script = write("app/start.py", f"from shop_checks.rules import answer\nanswer{START}")
    for version in (1, 2):
        module = write("app/shop_checks/rules.py", code.format(version * 10))
        python("-B", script)
        assert live_results() == {"answer": (str(version), version * 10)}
    module.unlink()
    with pytest.raises(ConfigError, match=r"answer \(registered, version 2\).*shop_checks.*register it again"):
        live_results()
    assert "Deleted" in cli("delete", "answer")


def test_a_module_that_registers_on_import_does_not_do_so_in_the_collector(write, python):
    write("self_starting.py", f"@scorer\ndef one(): return 1\none{START}")
    python("-c", "import self_starting")
    assert live_results() == live_results() == {"one": ("1", 1)}


def test_a_scorer_that_would_carry_a_key_is_refused(monkeypatch):
    monkeypatch.setenv("VENDOR_API_KEY", from_environment := "0f1e2d3c4b5a")
    issued, lock = "sk-" + "Zx81kQp0Lm27VbN45tRw9Y", threading.Lock()
    for carrier, cause in [
        (scorer(lambda: issued), "a key"),
        (scorer(lambda: f"Bearer {from_environment}"), "the value of VENDOR_API_KEY"),
        (Safety(extra_headers={"x-api-key": "plain words"}), "a key in 'x-api-key'"),
        (scorer(lambda: "postgres://me:pa55word@db.example"), "a key"),
    ]:
        with pytest.raises(ConfigError, match=f"would store {cause}. Read it from the environment") as caught:
            carrier.register()
        assert issued not in str(caught.value) and from_environment not in str(caught.value)
    with pytest.raises(ConfigError, match="inside the scorer"):
        scorer(lambda: lock.locked()).register()
    assert not data_dir().exists()

    @scorer
    def reads_it_when_called():
        import os

        api_key = os.environ["VENDOR_API_KEY"]
        return len(api_key)

    assert reads_it_when_called.register()() == 12
    leaks = {"api_key": r"sk-\w{20}"}
    assert scorer(lambda: leaks["api_key"], name="looks_for_keys").register().scorer_version == 1


def test_start_says_when_nothing_will_come_of_it(caplog):
    Safety().register().start(sampling_config=HALF)
    assert f"no collector is using {data_dir()}" in caplog.text
    caplog.clear()
    with exclusive(data_dir()):
        Safety().start(sampling_config=HALF)
        assert caplog.text == ""
        Correctness().register().start(sampling_config=HALF)
        make_judge("same", "Is {{ outputs }} like {{ expectations }}?").register().start(sampling_config=HALF)
    assert caplog.text.count("will skip live traces") == 2


def test_registrations_at_the_same_time_get_distinct_versions():
    with ThreadPoolExecutor(8) as pool:
        versions = pool.map(lambda _: PIIDetection().register().scorer_version, range(16))
    assert sorted(versions) == list(range(1, 17))


def test_a_registry_from_a_later_release_is_refused():
    PIIDetection().register()
    sqlite3.connect(data_dir() / "registry.db").execute("PRAGMA user_version = 99").connection.close()
    with pytest.raises(ConfigError, match="format version 99"):
        list_scorers()


def test_the_command_starts_lists_changes_stops_and_deletes(write):
    file = write("checks.py", "def count(text): return len(text)\n@scorer\ndef chars(outputs): return count(outputs)")
    assert "No scorer is registered" in cli("list")
    assert "Started chars (version 1) on 20% of traces." in cli("start", "checks.py:chars@0.2")
    file.unlink()
    assert live_results() == {"chars": ("1", 5)}
    cli("start", "Safety", "--rate", "5%", "--service", "shop")
    cli("start", "chars", "--filter", "name = '\x1b[31m'")
    cli("stop", "safety")
    assert [line.split() for line in cli("list").splitlines()[1:]] == [
        ["chars", "1", "STARTED", "0.2", "all", "name", "=", r"'\x1b[31m'"],
        ["safety", "1", "STOPPED", "0", "shop"],
    ]
    cli("delete", "chars")
    assert [one.name for one in list_scorers()] == ["safety"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["start", "safety", "--rate", "2"], "from 0 to 1"),
        (["start", "safety", "--filter", "nme = 'x'"], "position 1"),
        (["start", "saftey"], "Did you mean 'safety'"),
        (["stop", "safety"], "No scorer named"),
        (["delete", "safety", "--version", "x"], "a number or all"),
    ],
)
def test_a_wrong_command_registers_nothing(arguments, cause):
    assert cause in cli(*arguments, status=2)
    assert list_scorers() == []
