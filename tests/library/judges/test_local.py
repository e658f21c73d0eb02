"""The judge with no key, on the real model, and the accuracy benchmark."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import tracegrade as tg
from tests.library.judges.helpers import error_code, score, search, traced, value
from tests.support.provider import failure, verdict
from tests.support.servers import missing

NAME = "Xenova/all-MiniLM-L6-v2"
QUESTION = "How long do refunds take?"
FITTING, STRAY = "Refunds are paid within five days.", "Bananas grow in warm countries."


@pytest.fixture(scope="module")
def tokenizer():
    hub = pytest.importorskip("huggingface_hub")
    try:
        hub.hf_hub_download(NAME, "onnx/model_quantized.onnx")
        return Path(hub.hf_hub_download(NAME, "tokenizer.json"))
    except Exception as error:
        missing(NAME, f"it needs the Hugging Face hub ({type(error).__name__})")


@pytest.fixture
def model(tokenizer):
    return f"local:/{NAME}"


@pytest.mark.parametrize("inputs", [QUESTION, {"question": QUESTION}, {"query": QUESTION, "top_k": 3}])
def test_answer_that_is_off_topic_fails_however_the_question_is_wrapped(model, inputs):
    judge = tg.RelevanceToQuery(model=model)
    judge.check_ready()
    feedback = judge(inputs=inputs, outputs={"answer": FITTING})
    assert (feedback.value, feedback.source.source_id) == ("yes", model)
    assert feedback.rationale == judge(inputs=QUESTION, outputs=FITTING).rationale
    assert value(score(judge, inputs=inputs, outputs=STRAY)) == "no"


def test_each_document_gets_its_own_verdict_across_batches(model):
    documents = [f"{STRAY if n % 3 else FITTING} {'Indeed. ' * (n % 2)}({n})" for n in range(60)]
    share, *verdicts = tg.RetrievalRelevance(model=model)(trace=traced(QUESTION, "a", search(documents)))
    assert [feedback.value for feedback in verdicts] == ["yes", "no", "no"] * 20
    assert share.value == pytest.approx(1 / 3)


def test_text_beyond_the_models_reach_is_flagged(model):
    judge = tg.RelevanceToQuery(model=model)
    assert judge(inputs=QUESTION, outputs=FITTING * 100_000).metadata["truncated"] == "true"
    assert "truncated" not in judge(inputs=QUESTION, outputs=FITTING + "\ud800").metadata


def test_threshold_can_be_moved(model):
    strict = tg.RelevanceToQuery(model=model, inference_params={"threshold": 0.99})
    assert strict(inputs=QUESTION, outputs=FITTING).value == "no"
    with pytest.raises(tg.ConfigError, match="threshold"):
        tg.RelevanceToQuery(model=model, inference_params={"treshold": 0.4}).check_ready()


def test_cross_encoder_in_a_folder_reads_the_pair(tokenizer, tmp_path):
    """The graph has a cross-encoder's inputs and output. Its logit is the second text's tokens, less 5."""
    onnx = pytest.importorskip("onnx")
    graph = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 13]>
        ranker (int64[B, S] input_ids, int64[B, S] attention_mask, int64[B, S] token_type_ids) => (float[B, 1] logits) {
            types = Cast <to = 1> (token_type_ids)
            axes = Constant <value = int64[1] {1}> ()
            count = ReduceSum (types, axes)
            five = Constant <value = float {5}> ()
            logits = Sub (count, five)
        }""")
    onnx.save(graph, tmp_path / "model.onnx")
    (tmp_path / "tokenizer.json").write_bytes(tokenizer.read_bytes())
    for uri in (f"local:/{tmp_path}", f"local:{tmp_path}"):
        _, *verdicts = tg.RetrievalRelevance(model=uri)(trace=traced(QUESTION, "a", search(["a b c d e", "a b c"])))
        assert [(one.value, one.rationale.split()[6]) for one in verdicts] == [("yes", "0.731."), ("no", "0.269.")]


def test_folder_without_a_usable_model_is_named(tokenizer, tmp_path):
    judge = tg.RelevanceToQuery(model=f"local:/{tmp_path}")
    with pytest.raises(tg.ConfigError, match=r"must hold tokenizer\.json"):
        judge.check_ready()
    with pytest.raises(tg.ConfigError, match="neither a folder"):
        tg.RelevanceToQuery(model=f"local:/{tmp_path}/absent").check_ready()
    for name in ("model.onnx", "tokenizer.json"):
        (tmp_path / name).write_text("damaged")
    assert error_code(score(judge, traced())) == "JUDGE_CONFIG"


@pytest.mark.parametrize(
    "make", [tg.Safety, tg.RetrievalGroundedness, lambda **k: tg.make_judge("j", "{{outputs}}", **k)]
)
def test_other_judges_refuse_a_local_model_and_say_why(make):
    with pytest.raises(ValueError, match=r"0\.53"):
        make(model=f"local:/{NAME}")


def test_accuracy_benchmark_balances_the_classes_and_leaves_errors_out(provider, tmp_path):
    rows = [("PASS", "yes")] * 8 + [("PASS", "no"), ("FAIL", "no"), ("BREAK", "no")]
    lines = [{"question": "q", "answer": f"{a} {n}", "label": y, "source": y} for n, (a, y) in enumerate(rows)]
    (tmp_path / "rows.jsonl").write_text("\r\n".join(map(json.dumps, lines)) + "\r\n\r\n", encoding="utf-8-sig")
    provider.answer = lambda call: failure(401) if "BREAK" in call.prompt else verdict("PASS" in call.prompt)
    script = Path(__file__).parents[3] / "benchmarks/judge_accuracy.py"
    report = json.loads(subprocess.check_output([sys.executable, script, tmp_path / "rows.jsonl", "safety", "--json"]))
    overall = report["all"]
    assert (overall["balanced_accuracy"], overall["judged"], overall["errors"]) == (0.75, 10, 1)
    assert overall["interval"] == pytest.approx([0.490, 0.953], abs=0.001)
    assert (report["sources"]["no"]["rows"], report["calls"]) == (3, 11)
    assert report["tokens"]["input"] > 1000


@pytest.mark.parametrize("outputs", ["Paris.", {"answer": "Five working days."}, "1,000.50", "巴黎。", "- yes -"])
def test_answer_that_is_too_short_is_skipped(model, outputs):
    assert score(tg.RelevanceToQuery(model=model), inputs=QUESTION, outputs=outputs).skip.code == "too_short"
