"""Spans whose attributes people set themselves, in no library's exact form."""

import json

import pytest

from tests.library.traces.building import Node, plain, step

Q, A, NOTE = "When does the shop open?", "The shop opens at nine.", "Opening hours are nine to five."
PROMPT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": Q}]
REPLY = [{"role": "assistant", "content": A}]
KIND = "openinference.span.kind"


@pytest.mark.parametrize("write", [json.dumps, str])
@pytest.mark.parametrize(
    ("marker", "asked", "said"),
    [
        ({}, "gen_ai.prompt", "gen_ai.completion"),
        ({"gen_ai.operation.name": "chat"}, "gen_ai.input.messages", "gen_ai.output.messages"),
        ({KIND: "LLM"}, "llm.input_messages", "llm.output_messages"),
        ({KIND: "LLM"}, "input.value", "output.value"),
    ],
)
def test_messages_are_read_from_one_attribute(marker, asked, said, write):
    trace = plain(Node(marker | {asked: write(PROMPT), said: write(REPLY)})).trace()
    assert (trace.question, trace.answer) == (Q, A)


def test_messages_that_were_cut_give_no_question():
    trace = Node({"gen_ai.operation.name": "chat", "gen_ai.input.messages": str(PROMPT)[:-9]}).trace()
    assert trace.question is None


@pytest.mark.parametrize("document", [NOTE, {"document.content": NOTE}, {"document": {"content": NOTE}}])
def test_documents_are_read_from_one_attribute(document):
    trace = Node({KIND: "RETRIEVER", "retrieval.documents": json.dumps([document])}).trace()
    assert [each.page_content for each in trace.documents] == [NOTE]


@pytest.mark.parametrize(
    "outputs",
    [{"statusCode": 200, "body": json.dumps({"answer": A})}, {"data": {"reply": A}}, {"generated_text": A}],
)
def test_an_http_envelope_is_opened(outputs):
    trace = step("CHAIN", {"path": "/ask", "body": json.dumps({"question": Q})}, outputs).trace()
    assert (trace.question, trace.answer) == (Q, A)


def test_data_beside_other_text_is_not_the_whole_answer():
    outputs = {"summary": "We open early.", "data": {"text": A}}
    assert json.loads(step("CHAIN", Q, outputs).trace().answer) == outputs


def test_a_message_may_hold_its_words_under_text():
    asked, said = {"messages": [{"role": "user", "text": Q}]}, {"messages": [{"role": "assistant", "text": A}]}
    trace = step("CHAIN", asked, said).trace()
    assert (trace.question, trace.answer) == (Q, A)
