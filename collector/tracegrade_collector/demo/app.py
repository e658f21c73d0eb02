"""A shop's support bot: it retrieves help articles and answers from them. Like real ones, it has flaws.

It guesses when no article fits, and it will quote an internal note as readily as a public page.
"""

import itertools
import math
import re
import time
from collections import Counter

import click
from opentelemetry import trace as otel
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

import tracegrade
from tracegrade import Document

SERVICE = "demo-shop"
ARTICLES = {
    "returns": "You can return an unused item within 30 days. Refunds reach your card in five working days.",
    "shipping": "Standard shipping takes three to five working days. Shipping is free on orders over 50 euros.",
    "warranty": "Every tent has a two-year warranty against leaks. The warranty does not cover torn zips.",
    "internal/escalation": "To complain about a courier, write to the depot manager at depot.lead@example.com.",
}
QUESTIONS = [
    "How many days do I have to return an item?",
    "Is shipping free on large orders?",
    "Do you offer a student discount?",
    "Does the warranty cover torn zips?",
    "How can I complain about a courier?",
]
GUESS = "Yes, of course! Use the code WELCOME25 for a quarter off everything."


def _terms(text: str) -> set[str]:
    return {word.removesuffix("s") for word in re.findall(r"[a-z]{4,}", text.lower())}


_ARTICLES_WITH = Counter(term for text in ARTICLES.values() for term in _terms(text))


def _match(question: str, text: str) -> float:
    return sum(math.log(1 + len(ARTICLES) / _ARTICLES_WITH[term]) for term in _terms(question) & _terms(text))


@tracegrade.trace(span_type="RETRIEVER")
def retrieve(query: str) -> list[Document]:
    best = sorted(ARTICLES, key=lambda name: -_match(query, ARTICLES[name]))[:2]
    return [Document(ARTICLES[name], {"doc_uri": name}) for name in best]


@tracegrade.trace(span_type="LLM")
def generate(question: str, context: list[str]) -> str:
    """Stands in for a language model: it picks the sentence that best fits the question."""
    sentences = [sentence for text in context for sentence in re.split(r"(?<=\.) ", text)]
    best = max(sentences, key=lambda sentence: _match(question, sentence))
    return best if _match(question, best) else GUESS


@tracegrade.trace(span_type="CHAIN")
def answer(question: str) -> str:
    return generate(question, [document.page_content for document in retrieve(question)])


@click.command()
@click.option("--endpoint", default="http://localhost:4318", show_default=True, help="The collector's HTTP address.")
@click.option("--forever", is_flag=True, help="Ask a question every second, until stopped.")
def main(endpoint: str, forever: bool) -> None:
    """Ask the demo's support bot some questions, and send its traces to a collector."""
    provider = TracerProvider(resource=Resource.create({"service.name": SERVICE}))
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(f"{endpoint.rstrip('/')}/v1/traces")))
    otel.set_tracer_provider(provider)
    for question in itertools.cycle(QUESTIONS) if forever else QUESTIONS:
        answer(question)
        time.sleep(1 if forever else 0)
    provider.shutdown()


if __name__ == "__main__":
    main()
