"""The traces that benchmarks send. Each shape gives the spans of one trace as (name, attributes), root first."""

import json
import random
import re
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any

Shape = list[tuple[str, dict[str, Any]]]
MARK = b"\xa7\xf1\xc9\xe3\xb5\xd2"  # stands in every id, until a request is stamped
ORDINARY_ROOT = "GET /orders/:id"  # the name of the root of each trace that is not GenAI
MAIL_DOMAIN = "@mail.example.com"
# Drawn with repeats, so that words are as frequent as they are in English prose.
_WORDS = re.findall(r"(?<= )[a-z]{1,12},?(?= )", " ".join(topics.values()))


def _figure(rng: random.Random) -> str:
    number = rng.randrange(2, 10 ** rng.randint(1, 5))
    day = f"2026-{rng.randint(1, 12):02}-{rng.randint(1, 28):02}"
    return rng.choice([str(number), str(number), f"${number}.99", f"{number % 100}%", f"#{number + 10**5}", day])


def _personal(rng: random.Random) -> str:
    mail, phone = f"user{rng.randrange(10**4)}{MAIL_DOMAIN}", f"+1 415-555-01{rng.randrange(100):02}"
    return rng.choice([f"Write to {mail}.", f"Call {phone}.", "The card is 4111 1111 1111 1111."])


def prose(rng: random.Random, size: int) -> str:
    """About `size` characters. One sentence in three has a figure, and one in 500 personal data."""
    sentences, length = [], 0
    while length < size:
        words = rng.choices(_WORDS, k=rng.randint(6, 18))
        if rng.random() < 1 / 3:
            words.insert(rng.randrange(1, len(words)), _figure(rng))
        if rng.random() < 0.02:
            words.insert(1, rng.choice(["café", "–", "Zürich", '"as is"']))
        sentence = " ".join(words).capitalize().rstrip(",") + rng.choice([".", ".", ".", ".\n"])
        sentences.append(_personal(rng) if rng.random() < 0.002 else sentence)
        length += len(sentences[-1]) + 1
    return " ".join(sentences)


def _mlflow(kind: str, inputs: Any, outputs: Any, **more: Any) -> dict[str, str]:
    values = {"spanType": kind, "spanInputs": inputs, "spanOutputs": outputs} | more
    return {f"mlflow.{key}": json.dumps(value, ensure_ascii=False) for key, value in values.items()}


def _openinference(kind: str, inputs: str, outputs: str) -> dict[str, Any]:
    return {"openinference.span.kind": kind, "input.value": inputs, "output.value": outputs}


def _mlflow_chat(messages: list[dict[str, str]], answer: str) -> dict[str, str]:
    usage = {"input_tokens": 900, "output_tokens": len(answer) // 4, "total_tokens": 900 + len(answer) // 4}
    reply = {"choices": [{"index": 0, "message": {"role": "assistant", "content": answer}, "finish_reason": "stop"}]}
    return _mlflow("CHAT_MODEL", {"model": "gpt-4.1-mini", "messages": messages}, reply, **{"chat.tokenUsage": usage})


def rag(rng: random.Random) -> Shape:
    """Six spans and about 10 KB, in MLflow's dialect or in OpenInference's."""
    question, query, answer = prose(rng, 80), prose(rng, 50), prose(rng, rng.randint(250, 650))
    documents = {f"kb/{rng.randrange(10**6)}": prose(rng, rng.randint(520, 920)) for _ in range(4)}
    context = "Answer from these documents.\n" + "\n".join(documents.values())
    if rng.random() < 0.5:
        found = [{"page_content": text, "metadata": {"doc_uri": uri}} for uri, text in documents.items()]
        messages = [{"role": "system", "content": context}, {"role": "user", "content": question}]
        return [
            ("answer", _mlflow("CHAIN", {"question": question}, answer)),
            ("rewrite", _mlflow("PARSER", {"question": question}, query)),
            ("embed", _mlflow("EMBEDDING", {"input": query}, {"dimensions": 1536})),
            ("retrieve", _mlflow("RETRIEVER", {"query": query}, found)),
            ("generate", _mlflow_chat(messages, answer)),
            ("check", _mlflow("GUARDRAIL", {"text": answer}, "allowed")),
        ]
    retrieval: dict[str, Any] = {"openinference.span.kind": "RETRIEVER", "input.value": query}
    for number, (uri, text) in enumerate(documents.items()):
        fields = {"id": uri, "content": text, "score": rng.random()}
        retrieval |= {f"retrieval.documents.{number}.document.{key}": value for key, value in fields.items()}
    chat: dict[str, Any] = {"openinference.span.kind": "LLM", "llm.model_name": "gpt-4.1-mini"}
    chat |= {"llm.token_count.prompt": 900, "llm.token_count.completion": len(answer) // 4}
    for place, role, text in [
        ("input_messages.0", "system", context),
        ("input_messages.1", "user", question),
        ("output_messages.0", "assistant", answer),
    ]:
        chat |= {f"llm.{place}.message.role": role, f"llm.{place}.message.content": text}
    return [
        ("answer", _openinference("CHAIN", question, answer)),
        ("rewrite", _openinference("CHAIN", question, query)),
        ("embed", {"openinference.span.kind": "EMBEDDING", "embedding.embeddings.0.embedding.text": query}),
        ("retrieve", retrieval),
        ("generate", chat),
        ("check", _openinference("GUARDRAIL", answer, "allowed")),
    ]


def agent(rng: random.Random) -> Shape:
    """41 spans and about 1 MB: twenty steps, each of which sends the model the whole history."""
    question = prose(rng, 300)
    messages = [{"role": "system", "content": prose(rng, 3000)}, {"role": "user", "content": question}]
    spans: Shape = []
    for _ in range(20):
        thought, result = prose(rng, 300), prose(rng, 4000)
        spans.append(("think", _mlflow_chat(messages, thought)))
        spans.append(("search", _mlflow("TOOL", {"query": prose(rng, 50)}, result)))
        messages += [{"role": "assistant", "content": thought}, {"role": "tool", "content": result}]
    return [("agent", _mlflow("AGENT", {"question": question}, prose(rng, 600))), *spans]


def small(rng: random.Random) -> Shape:
    """Four spans of a web service, about 200 bytes each, with nothing of GenAI."""
    request = {"http.request.method": "GET", "url.path": f"/orders/{rng.randrange(10**7)}", "http.route": "/orders/:id"}
    query = {"db.system.name": "postgresql", "db.query.text": "SELECT * FROM orders WHERE id = $1", "server.port": 5432}
    return [
        (ORDINARY_ROOT, request | {"http.response.status_code": 200}),
        ("SELECT orders", query),
        ("GET", {"db.system.name": "redis", "db.query.text": f"GET cart:{rng.randrange(10**7)}", "server.port": 6379}),
        ("POST", {"http.request.method": "POST", "url.full": f"http://stock/items/{rng.randrange(10**5)}/reserve"}),
    ]


def mixed(rng: random.Random) -> Shape:
    """What a whole product sends: one trace in twenty is GenAI."""
    return rag(rng) if rng.random() < 0.05 else small(rng)


def turn(rng: random.Random) -> Shape:
    """One span of about 1 KB: the first turn of a session of its own."""
    session = f"{MARK.hex()}-{rng.randbytes(8).hex()}"
    return [("chat", _openinference("CHAIN", prose(rng, 150), prose(rng, 600)) | {"session.id": session})]


SHAPES: dict[str, Callable[[random.Random], Shape]] = {
    shape.__name__: shape for shape in (rag, small, mixed, agent, turn)
}
