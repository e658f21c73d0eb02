"""Judges as JSON files."""

import json
from typing import Literal

import pytest

import tracegrade as tg
from tests.support.provider import KEY, Provider, verdict
from tracegrade.loading import load
from tracegrade.registry.spec import read_sources


@pytest.fixture
def provider(monkeypatch):
    with Provider() as provider:
        yield provider.use(monkeypatch)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "tone@2.json"


TYPES = [str, bool, int | None, Literal["b", "a"], Literal[1, 2] | None, list[str], dict[str, float | None]]


@pytest.mark.parametrize(
    "judge",
    [
        *(tg.make_judge("j", "Ist {{ answer }} höflich?", feedback_value_type=kind) for kind in TYPES),
        *tg.get_all_scorers(),
        tg.Guidelines(guidelines=["a"], model="openai:/m", inference_params={"max_tokens": 9}, aggregations=[]),
        tg.Safety(on_spans="span.name = 'a'", timeout=0, base_url="http://127.0.0.1:1/v1"),
    ],
    ids=lambda judge: judge.name,
)
def test_a_judge_comes_back_as_it_was(judge, file):
    tg.save_judge(judge, file)
    assert tg.load_judge(file) == judge


def test_an_aligned_judge_sends_the_same_prompt_after_loading(provider, file):
    provider.answer = lambda call: verdict(False) if "labelled example" in call.prompt else None
    traces = [tg.Trace.from_values({"question": f"q{n}"}, f"answer {n}") for n in range(20)]
    for trace in traces:
        trace.info.assessments = [tg.Feedback("j", False, source=tg.AssessmentSource("HUMAN"), rationale="Curt.")]
    aligned = tg.make_judge("j", "Is {{ answer }} kind?", feedback_value_type=bool).align(traces)
    tg.save_judge(aligned, file)
    loaded = tg.load_judge(file)
    assert loaded.lessons.examples and (loaded.lessons, loaded.alignment) == (aligned.lessons, aligned.alignment)
    assert tg.preview(loaded, trace=traces[0]) == tg.preview(aligned, trace=traces[0])


def test_a_scorer_list_can_name_the_file_as_an_editor_saves_it(provider, file):
    tg.save_judge(tg.Safety(name="tone"), file)
    file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    for entry, rate in ((f"{file}@0.25", 0.25), (f"{file}:tone", 1)):
        [live] = load(read_sources(entry, None))
        assert (live.scorer, live.rate) == (tg.Safety(name="tone"), rate)
    with pytest.raises(tg.ConfigError, match="Its judge is 'tone'"):
        load(read_sources(f"{file}:other", None))


def test_headers_are_left_out_and_can_be_given_again(file):
    judge = tg.Safety(extra_headers={"X-Team": "blue"})
    with pytest.warns(UserWarning, match="extra_headers"):
        tg.save_judge(judge, file)
    assert "blue" not in file.read_text()
    assert tg.load_judge(file, extra_headers={"X-Team": "blue"}) == judge


@pytest.mark.parametrize(
    ("judge", "cause"),
    [
        (tg.Guidelines(guidelines=[f"Never say {KEY}"]), "`guidelines` holds the value of"),
        (tg.Safety(inference_params={"api_key": "f8Kq2mZx91LpTb7Yw3Nd"}), "holds a key in 'api_key'"),
        (tg.Safety(inference_params={"extra_headers": {"X-Team": "blue"}}), "holds headers"),
        (tg.Safety(pass_if=bool), "`pass_if` holds code"),
        (tg.scorer(lambda outputs: 1), "Keep this one in a Python file"),
    ],
)
def test_keys_and_code_are_refused(provider, file, judge, cause):
    with pytest.raises(tg.ConfigError, match=cause) as refused:
        tg.save_judge(judge, file)
    assert not file.exists() and KEY not in str(refused.value)


@pytest.mark.parametrize(
    ("document", "cause"),
    [
        ("{", "line 1"),
        ([], "not what save_judge writes"),
        ({"tracegrade_judge": 2}, "Upgrade"),
        ({"tracegrade_judge": 1, "kind": "Safty"}, "Safety"),
        ({"tracegrade_judge": 1, "kind": "Safety", "modle": "a"}, "modle"),
        ({"tracegrade_judge": 1, "kind": "make_judge", "feedback_value_type": "eval"}, "feedback_value_type"),
    ],
)
def test_a_wrong_file_is_named_with_the_cause(file, document, cause):
    file.write_text(document if isinstance(document, str) else json.dumps(document))
    with pytest.raises(tg.ConfigError, match=f"tone@2.json: .*{cause}"):
        tg.load_judge(file)
