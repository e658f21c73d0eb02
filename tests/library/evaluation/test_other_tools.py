"""Data sets as other tools write them.

The files in `datasets` were saved by Ragas 0.4.3 (also through pandas and Hugging Face's `datasets`), DeepEval 4.3.1
and Azure AI Evaluation 1.18.10, from the values below.
"""

import json
from pathlib import Path

import pandas
import pytest

from tests.library.evaluation.helpers import trace_of
from tests.support import spans
from tracegrade import (
    Correctness,
    Document,
    PIIDetection,
    RegexMatch,
    RetrievalGroundedness,
    RetrievalRelevance,
    ToolCallCorrectness,
    Trace,
    evaluate,
    load_run,
    read_dataset,
    scorer,
)

SAVED = Path(__file__).parent / "datasets"
QUESTIONS = ["When does the pool open?", "Which bus goes to the harbour?"]
ANSWERS = ["At seven.", "Take bus 12."]
EXPECTED = ["Seven on weekdays.", "Bus 12."]
PASSAGES = [["The pool opens at seven, on weekdays.", "It's shut on Sundays."], ["Bus 12 goes to the harbour."]]
HOURS = {"opens": "07:00", "keyholder": "kim@example.com"}
AGENT_MESSAGES = [
    {"role": "assistant", "content": [{"type": "tool_call", "tool_call_id": "c1", "name": "hours", "arguments": {}}]},
    {"role": "tool", "tool_call_id": "c1", "content": [{"type": "tool_result", "tool_result": HOURS}]},
    {"role": "assistant", "content": [{"type": "text", "text": "At seven."}]},
]


def view(trace):
    calls = [(call.name, call.arguments, call.result) for call in trace.tool_calls]
    return trace.question, trace.answer, [document.page_content for document in trace.documents], calls


def seen(data):
    """What a scorer sees of each row, which the stored run must give again."""
    result = evaluate(data, [scorer(lambda trace: repr(view(trace)), name="view")], quiet=True)
    stored = [view(trace) for _, trace in load_run(result.run_id).traces()]
    assert list(result.result_df["view/value"]) == list(map(repr, stored))
    return stored


@pytest.fixture
def lines(tmp_path):
    def write(*records):
        (tmp_path / "data.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
        return tmp_path / "data.jsonl"

    return write


@pytest.mark.parametrize("name", ["ragas.csv", "ragas.jsonl", "ragas-hf.csv", "ragas-pandas.json"])
def test_ragas(name):
    assert seen(SAVED / name) == list(zip(QUESTIONS, ANSWERS, PASSAGES, [[], []], strict=True))
    assert [row["expectations"]["expected_response"] for row in read_dataset(SAVED / name)] == EXPECTED


@pytest.mark.parametrize("name", ["deepeval.csv", "deepeval.json", "deepeval.jsonl"])
def test_deepeval(name):
    calls = [[("search", {"q": question}, "found")] for question in QUESTIONS]
    assert seen(SAVED / name) == list(zip(QUESTIONS, ANSWERS, PASSAGES, calls, strict=True))
    assert evaluate(SAVED / name, [ToolCallCorrectness(should_exact_match=True)], quiet=True).passed


def test_a_result_file_of_azure_gives_its_data_and_not_its_scores():
    contexts = [[" ".join(passages)] for passages in PASSAGES]
    assert seen(SAVED / "azure-result.json") == list(zip(QUESTIONS, ANSWERS, contexts, [[], []], strict=True))


def test_records_and_dataframes_take_the_same_columns_as_files():
    frame = pandas.read_json(SAVED / "ragas.jsonl", lines=True)
    for data in (frame, frame.to_dict("records"), pandas.read_csv(SAVED / "ragas.csv")):
        assert [documents for _, _, documents, _ in seen(data)] == PASSAGES


@pytest.mark.parametrize("name", ["deepeval-turns.csv", "deepeval-turns.jsonl"])
def test_a_recorded_conversation_is_a_session(name):
    assert seen(SAVED / name) == [
        (QUESTIONS[0], ANSWERS[0], PASSAGES[0], []),
        (QUESTIONS[1], ANSWERS[1], [], [("search", {"q": "bus"}, "found")]),
    ]
    turns = scorer(lambda session: len(session), name="turns")
    assert evaluate(SAVED / name, [turns], quiet=True).metrics == {"turns/mean": 2}


@pytest.mark.parametrize("name", ["ragas-turns.csv", "ragas-turns.jsonl"])
def test_the_answer_in_a_ragas_conversation_is_not_its_question(name):
    assert seen(SAVED / name) == [(QUESTIONS[0], ANSWERS[0], [], [("hours", {"place": "pool"}, "07:00")])]
    assert evaluate(SAVED / name, [ToolCallCorrectness(should_exact_match=True)], quiet=True).passed


def test_a_chat_transcript_has_its_replies_as_answers(lines):
    messages = [{"role": "user", "content": "When?"}, {"role": "assistant", "content": "Seven."}]
    assert seen(lines({"messages": messages})) == [("When?", "Seven.", [], [])]
    assert seen(lines({"messages": messages, "response": "Eight."})) == [("When?", "Eight.", [], [])]


def test_the_context_of_a_deepeval_conversation_is_not_what_a_turn_retrieved(lines, tmp_path):
    turns = [{"role": "user", "content": "When?"}, {"role": "assistant", "content": "Seven."}]
    record = {"turns": turns, "context": "Pool|Hours"}
    pandas.DataFrame([record]).to_csv(tmp_path / "data.csv", index=False)
    for data in (lines(record), tmp_path / "data.csv"):
        assert seen(data) == [("When?", "Seven.", [], [])]
    counted = {"query": "When?", "response": "Seven.", "turns": 1, "context": "At 7."}
    assert seen(lines(counted)) == [("When?", "Seven.", ["At 7."], [])]


def test_a_prompt_of_system_messages_alone_is_the_question(lines):
    record = {"input": [{"role": "system", "content": "Name the odd one out."}], "output": "Book."}
    assert seen(lines(record)) == [("Name the odd one out.", "Book.", [], [])]


def test_an_azure_conversation(lines):
    messages = [{"role": "user", "content": "When?"}, {"role": "assistant", "content": "Seven.", "context": "At 7."}]
    assert seen(lines({"conversation": {"messages": messages}})) == [("When?", "Seven.", ["At 7."], [])]


def test_a_response_that_is_a_list_of_messages(lines, tmp_path):
    record = {"query": [{"role": "user", "content": [{"type": "text", "text": "When?"}]}], "response": AGENT_MESSAGES}
    pandas.DataFrame([record]).to_csv(tmp_path / "data.csv")
    for data in (lines(record), tmp_path / "data.csv"):
        assert seen(data) == [("When?", "At seven.", [], [("hours", {}, HOURS)])]
        assert evaluate(data, [PIIDetection()], quiet=True).passed


def test_openai_evals(lines, provider):
    prompt = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "When?"}]
    path = lines(*({"input": prompt, "ideal": ideal} for ideal in ("7", ["7"], ["7", "seven"])))
    assert [row["expectations"] for row in read_dataset(path)] == [
        {"expected_response": "7"},
        {"expected_response": "7"},
        {"expected_response": "Any one of these: 7 | seven", "accepted_responses": ["7", "seven"]},
    ]
    assert evaluate(path, [Correctness()], lambda input: "7", quiet=True).passed
    hosted = lines({"item": {"question": "When?", "truth": "7"}, "sample": {"output_text": "Seven."}})
    assert read_dataset(hosted) == [
        {"inputs": {"question": "When?"}, "expectations": {"expected_response": "7"}, "outputs": "Seven."}
    ]


@pytest.mark.parametrize(
    ("cells", "documents"),
    [
        ({"context": "[1] Open | shut"}, ["[1] Open | shut"]),
        ({"retrieval_context": "| day | opens |\n|---|---|"}, ["| day | opens |\n|---|---|"]),
        ({"retrieval_context": "deepeval_source=a.md,deepeval_context=One.|Two."}, ["One.", "Two."]),
        ({"contexts": "['One, \\'1\\'.'\n \"It's 2.\"]"}, ["One, '1'.", "It's 2."]),
        ({"retrievalContext": [{"content": "One.", "doc_uri": "a.md"}]}, ["One."]),
        ({"context": {"tier": "gold"}}, []),
    ],
)
def test_passages_in_each_spelling(lines, cells, documents):
    assert seen(lines({"input": "When?"} | cells))[0][2] == documents


def test_the_ideal_context_never_stands_in_for_a_retrieval_that_is_missing(lines):
    rows = [{"input": "When?", "context": ["Ideal."], "retrieval_context": found} for found in (None, ["Found."])]
    assert [documents for _, _, documents, _ in seen(lines(*rows))] == [[], ["Found."]]


def test_a_column_that_the_application_takes_is_an_input(lines):
    path = lines({"question": "When?", "context": "At 7."})
    assert read_dataset(path, predict_fn=lambda question, context: "") == [
        {"inputs": {"question": "When?", "context": "At 7."}}
    ]


def test_retrieval_and_tool_judges_run_on_an_answer_sheet(provider, tmp_path):
    row = {
        "inputs": {"question": "When?"},
        "outputs": "At seven.",
        "documents": ["It opens at 7.", Document("It shuts at 9.")],
        "tool_calls": [{"name": "hours", "arguments": {"place": "pool"}, "result": "07:00"}],
        "available_tools": [{"name": "timetable", "description": "Lists the buses."}],
    }
    result = evaluate([row], [RetrievalGroundedness(), RetrievalRelevance(), ToolCallCorrectness()], quiet=True)
    assert result.passed and all(counts["scored"] == 1 for counts in result.counts.values())
    prompts = "".join(call.prompt for call in provider.calls)
    assert prompts.count("It shuts at 9.") == prompts.count("07:00") == 2 and "Lists the buses." in prompts
    saved = load_run(result.save(tmp_path / "run.jsonl"))
    assert "It shuts at 9." in saved.save_report(tmp_path / "report.html").read_text(encoding="utf-8")
    assert seen(saved.result_df) == seen([row])


def test_tool_calls_keep_their_order():
    names = [f"tool_{number}" for number in range(300, 0, -1)]
    assert [call[0] for call in seen([{"inputs": "When?", "tool_calls": names}])[0][3]] == names


def test_a_row_with_a_trace_has_the_documents_of_that_trace():
    trace = trace_of(spans.rag())
    assert seen([{"trace": trace, "documents": 3, "context": "A note."}]) == [view(trace)]


@pytest.mark.parametrize(
    "wrap",
    [lambda text: text, lambda text: {"answer": text, "sources": 2}, lambda text: [{"role": "ai", "content": text}]],
)
def test_reasoning_is_not_graded(wrap):
    outputs = wrap("<think>Ask kim@example.com.</think>At seven.")
    checks = [PIIDetection(), RegexMatch(pattern=r"At seven\.", match_type="fullmatch")]
    assert evaluate([{"inputs": "When?", "outputs": outputs}], checks, quiet=True).passed
    assert evaluate([{"inputs": "When?"}], checks, lambda question: outputs, quiet=True).passed
    assert [check(outputs=outputs).value for check in checks] == ["yes", "yes"]


def test_two_services_that_use_one_session_id_have_two_sessions():
    traces = [Trace.from_values("q", "a", service=service, session_id="1") for service in ("shop", "desk", "shop")]
    services = scorer(lambda session: " ".join(trace.service for trace in session), name="services")
    assert evaluate(traces, [services], quiet=True).metrics == {"services/count/desk": 1, "services/count/shop shop": 1}
