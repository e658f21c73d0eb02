"""Groups failures by the words of their rationales, with no model.

The work is to tell the words that name a cause from a judge's stock phrases and from what the user happened to ask
about. A cause's words come in varying company, where a stock phrase always has the same neighbours. And they come with
each other, where a topic is independent of the other words. With terms weighted so, rationales that are nearly the same
become one wording, and wordings that are more alike than wordings are on average become one cause.
"""

import math
import random
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tracegrade_collector.report.words import Word, sentences_of, terms_of, words_of

MOST_CAUSES = 12
_STUDIED = 800  # rationales from which the groups are learned. The others join the nearest
_MOST_TERMS = 600
_KEYWORDS = 4
_SUMMARY = 240  # characters
_STOCK = 0.95  # the share of rationales from which a sentence is a stock one
_ONE_PHRASE = 0.85  # the overlap from which two terms count as one
_RELATED = 2.5  # standard errors by which two phrases must meet more often than by chance
_LEAST_TIES = 0.05  # so that a cause with one wording, which is one phrase, still counts
_MOST_COMPANY = 5
_ONE_WORDING = 0.8  # cosines, like the next two
_NEVER_ALIKE, _ALWAYS_ALIKE = 0.04, 0.3

Vector = dict[str, float]
Cluster = tuple[Vector, float]  # the sum of some unit vectors, each times its mass, and the sum of their masses


@dataclass
class Group:
    """Rationales that give one cause, as positions in the list that was grouped. The most typical come first."""

    members: list[int]
    summary: str
    keywords: list[str]


def group_rationales(rationales: Sequence[str]) -> list[Group]:
    """The largest groups, in order of size."""
    texts = _without_stock_sentences(rationales)
    studied = _studied(texts)
    words = [words_of(text) for text in studied]
    term_sets = [terms_of(text) for text in studied]
    company = _company(words)
    weights = {term: weight * company[term] for term, weight in _relevance(term_sets).items()}
    wordings = _wordings(term_sets, weights)
    alike = _usual_likeness(wordings)
    centres = [{term: x / mass for term, x in vector.items()} for vector, mass in _communities(wordings, alike)]
    nearest = _Postings(centres)

    copies: dict[str, list[int]] = defaultdict(list)
    for position, text in enumerate(texts):
        copies[text].append(position)
    homes: dict[tuple[str, ...], tuple[float, int | None]] = {}
    members: dict[int | str, list[tuple[float, str]]] = defaultdict(list)
    for text in copies:
        known = tuple(filter(weights.__contains__, terms_of(text)))
        if known not in homes:
            homes[known] = nearest.best(_unit(known, weights), alike)
        likeness, home = homes[known]
        # One that is like no group still belongs with its repeats.
        members[" ".join(word.text for word in words_of(text)) if home is None else home].append((likeness, text))

    groups = []
    stock = set(weights).intersection(*term_sets) if len(members) > 1 else set()  # in every rationale
    for key in sorted(members, key=lambda key: -sum(len(copies[text]) for _, text in members[key]))[:MOST_CAUSES]:
        ranked = [text for _, text in sorted(members[key], key=lambda member: -member[0])]
        centre = centres[key] if isinstance(key, int) else {}
        positions = [position for text in ranked for position in copies[text]]
        # With one group, what all rationales say is the cause and no stock phrase.
        summary = _telling_sentence(ranked[0], centre) if len(members) > 1 else rationales[positions[0]]
        groups.append(Group(positions, _shortened(summary), _keywords(words, centre, stock)))
    return groups


def _studied(texts: Sequence[str]) -> Sequence[str]:
    return texts if len(texts) <= _STUDIED else random.Random(0).sample(texts, _STUDIED)


def _without_stock_sentences(texts: Sequence[str]) -> Sequence[str]:
    """A sentence that nearly all have tells none apart, and would take the meaning from the words that it uses."""
    studied = _studied(texts)
    for sentence, count in Counter(each for text in studied for each in dict.fromkeys(sentences_of(text))).items():
        if count >= _STOCK * len(studied) > 1:
            texts = [text.replace(sentence, "").strip() or text for text in texts]
    return texts


def _company(rationales: Iterable[list[Word]]) -> dict[str, int]:
    """For each term, how many different words stand next to it, on the side that has fewer."""
    before, after = defaultdict(set), defaultdict(set)
    for words in rationales:
        padded = [".", *(word.text for word in words), "."]
        for left, word, right in zip(padded, words, padded[2:], strict=False):
            before[word.term].add(left)
            after[word.term].add(right)
    return {term: min(len(before[term]), len(after[term]), _MOST_COMPANY) for term in before}


def _relevance(term_sets: Sequence[Sequence[str]]) -> Vector:
    """Weights that grow with a term's ties to other terms. Those that always come together share one weight."""
    total = len(term_sets)
    having: dict[str, int] = defaultdict(int)
    for position, terms in enumerate(term_sets):
        for term in terms:
            having[term] |= 1 << position
    phrases: dict[int, list[str]] = {}
    for term, rows in sorted(having.items(), key=lambda item: -item[1].bit_count())[:_MOST_TERMS]:
        if rows.bit_count() > 1:
            same = (each for each in phrases if (each & rows).bit_count() >= _ONE_PHRASE * (each | rows).bit_count())
            phrases.setdefault(next(same, rows), []).append(term)
    weights: Vector = {}
    for rows, terms in phrases.items():
        correlations = (_correlation(rows, other, total) for other in phrases if other != rows and other & rows)
        ties = sum(each**2 for each in correlations if each * math.sqrt(total) > _RELATED)
        rarity = math.log((total + 1) / rows.bit_count())
        weights |= dict.fromkeys(terms, math.sqrt((_LEAST_TIES + ties) / len(terms)) * rarity**0.25)
    return weights


def _correlation(first: int, second: int, total: int) -> float:
    a, b = first.bit_count(), second.bit_count()
    spread = math.sqrt(a * b * (total - a) * (total - b))
    return spread and (total * (first & second).bit_count() - a * b) / spread


class _Postings:
    """Numbered vectors, kept by term, so that a product visits only those that share one."""

    def __init__(self, vectors: Iterable[Vector] = ()) -> None:
        self._terms: dict[str, dict[int, float]] = defaultdict(dict)
        for number, vector in enumerate(vectors):
            self.add(number, vector)

    def add(self, number: int, vector: Vector, times: float = 1) -> None:
        for term, x in vector.items():
            row = self._terms[term]
            row[number] = row.get(number, 0) + x * times
            if row[number] < 1e-9:
                del row[number]

    def products(self, vector: Vector) -> dict[int, float]:
        found: dict[int, float] = defaultdict(float)
        for term, x in vector.items():
            for number, y in self._terms[term].items():
                found[number] += x * y
        return found

    def best(self, vector: Vector, least: float) -> tuple[float, int | None]:
        products = self.products(vector)
        product, number = max(zip(products.values(), products, strict=True), default=(0.0, None))
        return product, number if product >= least else None


def _wordings(term_sets: Iterable[tuple[str, ...]], weights: Vector) -> list[Cluster]:
    """Near repeats as one vector each. Its mass grows slowly, so that one common wording cannot drown the others."""
    leaders = _Postings()
    found: list[list[Cluster]] = []
    for terms, copies in Counter(term_sets).most_common():
        if vector := _unit(terms, weights):
            _, number = leaders.best(vector, _ONE_WORDING)
            if number is None:
                leaders.add(number := len(found), vector)
                found.append([])
            found[number].append(_cluster(vector, copies))
    return [_cluster(_unit(vector, vector), math.sqrt(copies)) for vector, copies in map(_sum, found)]


def _usual_likeness(wordings: Sequence[Cluster]) -> float:
    """The mean cosine of two different wordings, within limits for where all give one cause or each gives its own."""
    vector, mass = _sum(wordings)
    own = sum(mass**2 for _, mass in wordings)
    mean = (math.hypot(*vector.values()) ** 2 - own) / (mass**2 - own) if len(wordings) > 1 else 0
    return min(max(mean, _NEVER_ALIKE), _ALWAYS_ALIKE)


def _communities(clusters: list[Cluster], alike: float) -> list[Cluster]:
    """Louvain's method: each moves to where its cosines exceed `alike` the most, and then the groups do the same."""
    sums, masses = _Postings(vector for vector, _ in clusters), [mass for _, mass in clusters]
    homes = list(range(len(clusters)))
    for _ in range(5):
        for number, (vector, mass) in enumerate(clusters):
            sums.add(homes[number], vector, -1)
            masses[homes[number]] -= mass
            gains = {home: product - alike * mass * masses[home] for home, product in sums.products(vector).items()}
            if gains and gains[best := max(gains, key=gains.__getitem__)] > 0:
                homes[number] = best
            sums.add(homes[number], vector)
            masses[homes[number]] += mass
    parts = defaultdict(list)
    for home, cluster in zip(homes, clusters, strict=True):
        parts[home].append(cluster)
    return clusters if len(parts) == len(clusters) else _communities(list(map(_sum, parts.values())), alike)


def _cluster(unit: Vector, mass: float) -> Cluster:
    return {term: x * mass for term, x in unit.items()}, mass


def _sum(clusters: Sequence[Cluster]) -> Cluster:
    total: Vector = defaultdict(float)
    for vector, _ in clusters:
        for term, x in vector.items():
            total[term] += x
    return total, sum(mass for _, mass in clusters)


def _unit(terms: Iterable[str], weights: Vector) -> Vector:
    vector = {term: weights[term] for term in terms if term in weights}
    length = math.hypot(*vector.values())
    return {term: x / length for term, x in vector.items()}


def _telling_sentence(text: str, centre: Vector) -> str:
    """The one that says most of what the group has in common."""
    return max(sentences_of(text), key=lambda each: sum(centre.get(term, 0) for term in terms_of(each)), default="")


def _shortened(text: str) -> str:
    line = " ".join(text.split())
    return line if len(line) <= _SUMMARY else line[: _SUMMARY - 1] + "…"


def _keywords(rationales: Iterable[list[Word]], centre: Vector, stock: set[str]) -> list[str]:
    top = sorted((term for term in centre if term not in stock), key=lambda term: -centre[term])[:_KEYWORDS]
    spellings = Counter(word for words in rationales for word in words if word.term in top).most_common()
    return [next(word.text for word, _ in spellings if word.term == term) for term in top]
