import os

import msgspec
import pytest

import tracegrade
from tracegrade import ConfigError, PIIDetection, ResponseLength, ScorerSamplingConfig
from tracegrade.loading import load, load_scorers
from tracegrade.paths import data_dir
from tracegrade.registry.spec import Source, read_sources

TWO = """
    @scorer
    def words(outputs): return len(outputs.split())

    @scorer(name="chars")
    def count_chars(outputs): return len(outputs)
"""


def rates(spec):
    return {live.scorer.name: live.rate for live in load(read_sources(spec, data_dir()))}


@pytest.mark.parametrize(
    "spec",
    [
        "pii_detection@0.2,checks.py:words@0.5,checks.py:chars",
        " PIIDetection @ .2 , ./checks.py:words@50%,\n checks.py:count_chars\n",
        "PII-Detection@0.20\nchecks.py:words@0.5\nchecks.py:chars@1",
    ],
)
def test_a_list_names_built_ins_and_scorers_of_files(write, spec):
    write("checks.py", TWO)
    assert rates(spec) == {"pii_detection": 0.2, "words": 0.5, "chars": 1}
    assert not data_dir().exists()


def test_a_whole_file_gives_what_its_top_level_defines(write):
    write("team@2/helpers.py", "@scorer\ndef helper(outputs): return 41")
    code = """
        from dataclasses import dataclass
        from helpers import helper

        @dataclass
        class Note:
            text: "str"

        class Long(Scorer):
            def __call__(self, *, outputs): return helper(outputs) + 1

        first = alias = Long(name="first")
        others = [Long(name="second"), first]
        _private = Long(name="private")
        registered = first.register()

        if __name__ == "__main__":
            raise SystemExit("ran as a script")
    """
    write("team@2/json.py", code)
    found = load_scorers("team@2/json.py@0.3")
    assert {scorer.name: scorer(outputs="") for scorer in found} == {"first": 42, "second": 42}


def test_a_file_that_starts_scorers_runs_exactly_those_and_stores_nothing(write):
    starts = """
    only_errors = ScorerSamplingConfig(0.2, "status = 'ERROR'")
    started = words.register(name="length", experiment_id="shop").start(sampling_config=only_errors)
    started.update(sampling_config=ScorerSamplingConfig(sample_rate=0.4))
    count_chars.register().start(sampling_config=only_errors).stop()
    """
    write("checks.py", TWO + starts)
    [live] = load(read_sources("checks.py@0.9", data_dir()))
    assert (live.scorer.name, live.rate, live.filter_string, live.service) == (
        "length",
        0.4,
        "status = 'ERROR'",
        "shop",
    )
    assert not data_dir().exists()


def test_the_list_wins_over_the_registry_and_stopped_scorers_do_not_run():
    PIIDetection().register().start(sampling_config=ScorerSamplingConfig(0.1))
    ResponseLength(max_length=9).register().start(sampling_config=ScorerSamplingConfig(0.3))
    PIIDetection().register(name="never started")
    assert rates("pii_detection@0.5") == {"pii_detection": 0.5, "response_length": 0.3}
    versions = [live.version for live in load(read_sources("pii_detection", data_dir()))]
    assert versions == [tracegrade.__version__, "1"]


def test_a_source_outlives_a_broken_edit(write):
    file = write("checks.py", TWO)
    good = read_sources("checks.py:words", None)
    assert good == read_sources("checks.py:words", None)
    file.write_text("def broken(:")
    assert good != read_sources("checks.py:words", None)
    sent = msgspec.msgpack.decode(msgspec.msgpack.encode(good), type=list[Source])
    assert set(sent) == set(good)
    assert load(sent)[0].scorer(outputs="a b") == 2


def test_neighbours_of_one_name_in_two_folders_do_not_mix(write):
    for folder in ("a", "b"):
        write(f"{folder}/limits.py", f"WHO = {folder!r}")
        write(f"{folder}/checks.py", f"import limits\n@scorer\ndef {folder}(): return limits.WHO")
    assert [scorer() for scorer in load_scorers("a/checks.py,b/checks.py")] == ["a", "b"]


def test_a_file_saved_on_windows_is_the_same_version(write):
    file = write("checks.py", TWO + "# Grüße")
    plain = read_sources("checks.py", None)
    file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    assert read_sources("checks.py", None) == plain


@pytest.mark.parametrize(
    ("spec", "code", "cause"),
    [
        ("safety@1.5", "", r"'safety@1.5' must be a number from 0 to 1"),
        ("safety@", "", "from 0 to 1"),
        ("safety,,fluency", "", "empty entry"),
        ("@0.5", "", "names no scorer"),
        ("nowhere.py", "", "nowhere.py does not exist"),
        ("saftey", "", "Did you mean 'safety'.*pii_detection"),
        ("regex_match", "", r"needs arguments \(.*pattern.*RegexMatch\(...\)"),
        ("response_length", "", "needs arguments.*min_length"),
        ("safety", "", "'safety' cannot run.*TRACEGRADE_JUDGE_MODEL"),
        ("pii_detection,PIIDetection@0.5", "", "Two scorers are named 'pii_detection'"),
        ("checks.py", "def broken(:", r"checks.py: line 2: SyntaxError"),
        ("checks.py", "\nimport no_such_package", r"checks.py: line 3: ModuleNotFoundError"),
        ("checks.py", "import json\njson.loads('{')", r"checks.py: line 3: JSONDecodeError"),
        ("checks.py", "raise SystemExit(0)", "line 2: it exits"),
        ("checks.py", "@scorer\ndef f(answer): ...", "line 2: Scorer 'f' requires the parameter 'answer'"),
        ("checks.py", "Scorer(name='x', timeout=-1)", "line 2: Scorer: timeout: Input should be greater"),
        ("checks.py", "def plain(outputs): ...", "has no scorer"),
        ("checks.py:plain", "def plain(outputs): ...", "Put @scorer on it"),
        ("checks.py:word", TWO, "Did you mean 'words'.*chars, words"),
        ("checks.py,checks.py:words", TWO, "Two scorers are named 'words'"),
    ],
)
def test_a_mistake_is_one_clear_error(write, spec, code, cause):
    write("checks.py", code)
    with pytest.raises(ConfigError, match=cause):
        load_scorers(spec)


def test_a_failing_source_can_be_reported_and_left_out(write):
    write("checks.py", "1 / 0")
    reported = []
    found = load(read_sources("checks.py,pii_detection", None), lambda source, error: reported.append(source.path))
    assert [live.scorer.name for live in found] == ["pii_detection"]
    assert reported == [os.path.abspath("checks.py")]


def test_reading_imports_no_scorer_and_loading_code_imports_no_judge(write, python):
    write("checks.py", TWO)
    PIIDetection().register().start(sampling_config=ScorerSamplingConfig(0.1))
    program = (
        "import sys; from tracegrade.paths import data_dir; from tracegrade.registry.spec import read_sources;"
        "sources = read_sources('checks.py', data_dir()); print(len(sources), 'pydantic' in sys.modules);"
        "from tracegrade.loading import load; print(len(load(sources[:1])), 'tracegrade.judges' in sys.modules)"
    )
    assert python("-c", program) == "2 False\n2 False\n"
