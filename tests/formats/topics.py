"""Copies a deployment's Kafka topics and committed offsets to a file, and from it to topics of another name."""

import contextlib
import json

PARTITIONS = 2
_SUFFIXES = ("", ".logs", ".metrics", ".tracegrade.state", ".tracegrade.turns", ".tracegrade.parked")


def dump(broker, topic, group, file):
    from confluent_kafka import Consumer, TopicPartition

    copied = {}
    with contextlib.closing(Consumer(broker.config(group_id=group))) as consumer:
        for suffix in _SUFFIXES:
            name = topic + suffix
            numbers = consumer.list_topics(name, 30).topics[name].partitions
            commits = consumer.committed([TopicPartition(name, number) for number in numbers], 30)
            copied[suffix] = {
                "partitions": len(numbers),
                "commits": [[each.partition, each.offset, each.metadata] for each in commits if each.offset >= 0],
                "records": [
                    {
                        "partition": message.partition(),
                        "key": (message.key() or b"").decode() or None,
                        "headers": {header: value.decode() for header, value in message.headers() or ()},
                        "value": message.value().hex(),
                    }
                    for message in broker.read(name)
                ],
            }
    file.write_text(json.dumps(copied, indent=1) + "\n")


def restore(broker, topic, group, file):
    """The records get the offsets that they had, and the time of now."""
    from confluent_kafka import Consumer, TopicPartition

    commits = []
    for suffix, stored in json.loads(file.read_text()).items():
        name, policy = topic + suffix, "compact" if suffix.endswith("parked") else "delete"
        broker.create(name, stored["partitions"], {"message.timestamp.type": "LogAppendTime", "cleanup.policy": policy})
        broker.write(name, [record | {"value": bytes.fromhex(record["value"])} for record in stored["records"]])
        commits += [TopicPartition(name, number, offset, note or "") for number, offset, note in stored["commits"]]
    with contextlib.closing(Consumer(broker.config(group_id=group))) as consumer:
        consumer.commit(offsets=commits, asynchronous=False)
