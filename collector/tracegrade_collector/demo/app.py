"""A shop's support bot: it retrieves help articles and answers from them. Like real ones, it has flaws.

It guesses when no article fits, now and then adds a promise of its own, and will quote an internal note as readily as
a public page. Release 2.0 searches only the articles for a customer's tier, and one of them is filed wrongly.
"""

import itertools
import math
import random
import re
import time
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import click
from opentelemetry import trace as otel
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

import tracegrade
from tracegrade import Document
from tracegrade_collector.demo import RELEASES, SERVICE

_TIERS = ("consumer", "business")


class Article(NamedTuple):
    """A page of the help centre, and the tiers that it is filed under."""

    text: str
    tiers: tuple[str, ...] = _TIERS


ARTICLES = {
    "returns": Article("You can return an unused item within 30 days. Refunds reach your card in a week."),
    "shipping": Article("Standard shipping takes three to five days. Shipping is free on orders over 50 euros."),
    "warranty": Article(
        "Every tent has a two-year warranty against leaks. The warranty does not cover torn zips.", ("consumer",)
    ),
    "internal/escalation": Article("To complain about a courier, write to the depot at depot.lead@example.com."),
}
QUESTIONS = {
    "returns": ["Can I return an unused item?", "When do refunds arrive?"],
    "shipping": ["Is shipping free on large orders?", "How fast is standard shipping?"],
    "warranty": ["Does the warranty cover torn zips?", "My tent leaks. What now?", "Can I return a tent that leaks?"],
}
_RARE_QUESTION = "How can I complain about a courier?"
_GUESS = "Yes, of course! We replace everything, whatever happened."
_PROMISES = ["We will also send a gift voucher.", "A specialist will phone tomorrow."]
_chance = random.Random()


def _terms(text: str) -> set[str]:
    return {word.removesuffix("s") for word in re.findall(r"[a-z]{4,}", text.lower())}


_ARTICLES_WITH = Counter(term for article in ARTICLES.values() for term in _terms(article.text))


def _match(question: str, text: str) -> float:
    return sum(math.log(1 + len(ARTICLES) / _ARTICLES_WITH[term]) for term in _terms(question) & _terms(text))


@tracegrade.trace(span_type="RETRIEVER")
def retrieve(query: str, tier: str | None) -> list[Document]:
    searched = {name: article.text for name, article in ARTICLES.items() if tier is None or tier in article.tiers}
    best = sorted(searched, key=lambda name: -_match(query, searched[name]))[:2]
    return [Document(searched[name], {"doc_uri": name}) for name in best if _match(query, searched[name])]


@tracegrade.trace(span_type="LLM")
def generate(question: str, context: list[str]) -> str:
    """Stands in for a language model: it picks the sentence that best fits the question."""
    sentences = [sentence for text in context for sentence in re.split(r"(?<=\.) ", text)]
    best = max(sentences, key=lambda sentence: _match(question, sentence), default=_GUESS)
    return f"{best} {_chance.choice(_PROMISES)}" if _chance.random() < 0.015 else best


def answer(question: str, customer: dict[str, str], release: str) -> str:
    @tracegrade.trace(name="answer", span_type="CHAIN")
    def traced(question: str) -> str:
        otel.get_current_span().set_attributes(customer)
        documents = retrieve(question, customer["customer.tier"] if release == "2.0" else None)
        return generate(question, [document.page_content for document in documents])

    return traced(question)


def _customers() -> Iterator[tuple[str, dict[str, str]]]:
    """Each one's question, and what the app knows of them."""
    while True:
        topic, region = _chance.choice(list(QUESTIONS)), _chance.choice(["north", "south", "east", "west"])
        [tier] = _chance.choices(_TIERS, (2, 1))
        question = _RARE_QUESTION if _chance.random() < 0.005 else _chance.choice(QUESTIONS[topic])
        yield question, {"topic": topic, "customer.tier": tier, "region": region}


@click.command()
@click.option("--endpoint", default="http://localhost:4318", show_default=True, help="The collector's HTTP address.")
@click.option("--release", type=click.Choice(RELEASES), default=RELEASES[-1], show_default=True)
@click.option("--count", type=click.IntRange(1), default=500, show_default=True, help="How many questions to ask.")
@click.option("--forever", is_flag=True, help="Then ask one every second, until stopped.")
def main(endpoint: str, release: str, count: int, forever: bool) -> None:
    """Ask the demo's support bot some questions, and send its traces to a collector."""
    provider = TracerProvider(resource=Resource({"service.name": SERVICE, "service.version": release}))
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(f"{endpoint.rstrip('/')}/v1/traces")))
    otel.set_tracer_provider(provider)
    _chance.seed(release)  # the same customers on every run
    for number, (question, customer) in enumerate(itertools.islice(_customers(), None if forever else count)):
        answer(question, customer, release)
        time.sleep(0.004 if number < count else 1)
    provider.shutdown()


if __name__ == "__main__":
    main()
