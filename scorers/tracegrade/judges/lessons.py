"""What a judge has learned from human labels, and how that goes into its prompts."""

import heapq
import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from tracegrade.judges.prompts.layout import Block, Question, bullets
from tracegrade.text import compact

NEAREST = 5
EXCERPT_CHARS = 1200


@dataclass(frozen=True)
class Example:
    """A record, and the label that people gave it."""

    excerpt: str
    label: Any
    rationale: str | None = None

    def __str__(self) -> str:
        reason = f"\nTheir reason: {self.rationale}" if self.rationale else ""
        return f"{self.excerpt}\nThe reviewers' result: {compact(self.label)}{reason}"


@dataclass(frozen=True)
class Lessons:
    """The rules and the labelled examples that an aligned judge adds to its prompts."""

    rules: tuple[str, ...] = ()
    examples: tuple[Example, ...] = ()

    def apply(self, question: Question) -> Question:
        """Examples follow the record, so that it stays a prefix that other judges share."""
        task, blocks = question.task, list(question.blocks)
        if self.rules:
            task += f"\n\nHuman reviewers apply this task as follows. Follow them:\n{bullets(self.rules)}"
        if self.examples:
            words = _words(excerpt(question))
            nearest = heapq.nlargest(NEAREST, self.examples, key=lambda one: _overlap(words, _words(one.excerpt)))
            blocks += [Block(f"labelled example {n}", str(example)) for n, example in enumerate(nearest, 1)]
            task += "\n\nThe labelled examples show how they graded other records. Grade only the record before them."
        return question._replace(blocks=blocks, task=task)


@dataclass(frozen=True)
class AlignmentReport:
    """Agreement with the human labels, on rows that the judge did not learn from."""

    before: float
    after: float  # of the judge that was returned
    candidate: float  # of the tuned judge, which is returned only if it did no worse
    held_out: int
    learned_from: int

    @property
    def kept_original(self) -> bool:
        return self.candidate < self.before

    def __str__(self) -> str:
        summary = (
            f"Agreement with the labels on {self.held_out} held-out traces: {self.before:.0%} before, "
            f"{self.candidate:.0%} after learning from {self.learned_from} others."
        )
        return f"{summary} That is worse, so the judge is unchanged." if self.kept_original else summary


def excerpt(question: Question) -> str:
    blocks = question.blocks[:8]
    half = EXCERPT_CHARS // max(len(blocks), 1) // 2
    return "\n".join(
        f"{label}: {text if len(text) <= 2 * half else f'{text[:half]} […] {text[-half:]}'}" for label, text in blocks
    )


@lru_cache(maxsize=2048)
def _words(text: str) -> frozenset[str]:
    # Scripts that are written without spaces count by the character.
    return frozenset(re.findall(r"[^\W\u0e00-\u9fff]+|\w", text.casefold()))


def _overlap(ours: frozenset[str], theirs: frozenset[str]) -> float:
    common = len(ours & theirs)
    return common / (len(ours) + len(theirs) - common or 1)
