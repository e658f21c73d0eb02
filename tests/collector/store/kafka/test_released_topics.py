"""A replica takes over the topics and the offsets that an earlier release left."""

from tests.collector.scorer_files import judge_calls
from tests.formats import topics
from tests.formats.samples import each_release
from tests.formats.write import CODE, FINISHED, PARKED, UNSENT
from tests.support.servers import wait_until
from tests.support.spans import assessments, attributes, rag


@each_release
def test_spans_logs_verdicts_turns_and_what_is_parked(release, replicas, backend):
    topics.restore(replicas.broker, replicas.topic, replicas.group, release / "kafka.json")
    replica = replicas.new(backend, code=CODE, session_idle_seconds=1).start()
    replica.send(rag(trace_id=FINISHED, span_id=FINISHED[:8])[:1])
    wait_until(lambda: "story" in assessments(*backend.trace(UNSENT)) and backend.logs, what=replicas.logs)
    assert assessments(*backend.trace(UNSENT)).keys() == {"quick", "judge", "story"}
    assert [attributes(each)["eval.story"] for each in backend.trace(UNSENT) if "story" in assessments(each)] == [
        "one two"
    ]
    assert [record.body.string_value for record in backend.logs] == ["unsent"]
    assert not judge_calls(replica.folder) and not backend.trace(FINISHED) and not backend.trace(PARKED)
    assert replica.run("resend").returncode == 0 and len(backend.trace(PARKED)) == 1
