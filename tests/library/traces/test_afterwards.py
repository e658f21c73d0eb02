"""Work that follows the reply is not the answer, and an answer that follows its handler still is."""

import pytest

from tests.library.traces.building import Node, llm, plain, step

Q, A = "When does the shop open?", "The shop opens at nine."
SERVER, CLIENT = 2, 3


def instructed(instruction, reply, times):
    return llm([{"role": "system", "content": instruction}, {"role": "user", "content": Q}], reply, times=times)


@pytest.mark.parametrize("kind", [SERVER, 1])
@pytest.mark.parametrize("times", [(110, 200), (99, 200)])
def test_a_task_that_outlives_the_request_is_set_aside(kind, times):
    late = [
        instructed("Note what the customer likes.", "Likes early hours.", times),
        step("RETRIEVER", Q, ["An old memory."], times=(201, 210)),
        step("TOOL", {"note": "early"}, "saved", name="save", times=(211, 220)),
    ]
    trace = plain(llm(Q, A, times=(10, 90)), *late, kind=kind, times=(0, 100)).trace()
    assert (trace.question, trace.answer, trace.documents, trace.tool_calls) == (Q, A, [], [])


def test_the_last_part_of_the_response_marks_the_reply_where_the_request_stays_open():
    sent = Node({}, name="POST /chat http send", times=(91, 92))
    late = instructed("Note what the customer likes.", "Likes early hours.", (95, 190))
    assert plain(llm(Q, A, times=(10, 90)), sent, late, kind=SERVER, times=(0, 200)).trace().answer == A


def test_a_short_or_cached_reply_is_kept_too():
    title = instructed("Summarize this in three words.", "Shop opening hours", (110, 200))
    assert plain(llm(Q, "Nine", times=(10, 90)), title, kind=SERVER, times=(0, 100)).trace().answer == "Nine"
    assert plain(step("CHAIN", Q, A, times=(10, 90)), title, kind=SERVER, times=(0, 100)).trace().answer == A


def test_a_title_is_not_the_answer_even_before_the_reply():
    title = instructed("Write a short title for this conversation.", "Shop hours", (50, 90))
    assert plain(llm(Q, A, times=(10, 40)), title, times=(0, 100)).trace().answer == A
    asked = "Give this chat a title."
    assert plain(llm(f"Route this: {asked}", "other"), llm(asked, "Shop hours")).trace().answer == "Shop hours"


@pytest.mark.parametrize(
    ("before", "options"),
    [
        ([], {"kind": SERVER}),
        ([llm(f"Route this: {Q}", "hours", times=(10, 90))], {"kind": SERVER}),
        ([llm(Q, [("1", "hours", {})], times=(10, 90))], {"kind": SERVER}),
        ([llm(f"Rewrite: {Q}", "shop opening hours", times=(10, 90))], {}),
        ([llm(f"Rewrite: {Q}", "shop opening hours", times=(10, 90))], {"kind": SERVER}),
    ],
)
def test_an_answer_may_come_after_the_handler_has_returned(before, options):
    assert plain(*before, llm(Q, A, times=(110, 200)), times=(0, 100), **options).trace().answer == A


def test_an_accepted_job_and_another_machines_clock_do_not_make_work_late():
    plan, answer = llm(Q, "I will look it up.", times=(10, 40)), llm(Q, A, times=(110, 200))
    assert Node({"http.response.status_code": 202}, plan, answer, kind=SERVER, times=(0, 100)).trace().answer == A
    assert plain(plan, plain(answer, kind=CLIENT, times=(50, 90)), kind=SERVER, times=(0, 100)).trace().answer == A
