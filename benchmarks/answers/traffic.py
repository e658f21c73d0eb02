"""A shop assistant's results, in which release 2.0 is worse for enterprise customers who ask about billing."""

import random
import time
import tomllib

from benchmarks.answers.causes import WORDINGS, worded
from tracegrade_collector.results import Row, Score, Verdict

DAYS = 6
_VALUES = {
    "customer.tier": ["free", "free", "pro", "enterprise"],
    "region": ["eu", "us", "apac", "latam"],
    "channel": ["web", "ios", "android"],
    "locale": [f"locale-{n}" for n in range(30)],
    "host.name": [f"pod-{n}" for n in range(40)],
    "tags.experiment": ["a", "b"],
    "tags.page": [f"page-{n}" for n in range(12)],
}


def shop_rows(count, seed=0):
    """Ten attributes and three scorers that fail about 5% each, and a category. No two rationales are alike."""
    rng = random.Random(seed)
    english = tomllib.loads(WORDINGS.read_text(encoding="utf-8"))["english"]
    rare_words = ["".join(rng.choices("abcdefghilmnoprstu", k=rng.randint(4, 9))) for _ in range(60_000)]
    start = time.time() - DAYS * 86_400

    def score(name, chance, causes):
        if rng.random() >= chance:
            return Score(name, Verdict.PASSED, number=1)
        rationale = worded(rng, english, rng.choice(english["causes"][rng.choice(causes)]), boilerplate=4)
        about = f"Order {rng.getrandbits(40)} about {' '.join(rng.choices(rare_words, k=5))}"
        return Score(name, Verdict.FAILED, rationale=f"{about}: {rationale}", number=0)

    for position in range(count):
        is_new = position > count / 2 and rng.random() < 0.7
        attributes = {key: rng.choice(values) for key, values in _VALUES.items()}
        attributes |= {"service.name": "shop", "service.version": "2.0" if is_new else "1.0"}
        attributes["model"] = "small-2" if is_new else "large-1"
        topic = rng.choice(["billing", "billing", "shipping", "returns", "account"])
        is_hit = is_new and topic == "billing" and attributes["customer.tier"] == "enterprise"
        is_slow = attributes["region"] == "apac" and attributes["channel"] == "ios"
        usual = ["citation", "citation", "price", "arithmetic"]
        scores = [
            score("grounded", 0.6 if is_hit else 0.03, ["refund"] if is_hit else usual),
            score("complete", 0.25 if is_slow else 0.03, ["timeout"] if is_slow else ["truncated", "refusal"]),
            score("polite", 0.05, ["tone", "tone", "language", "leak"]),
            Score("topic", Verdict.NEUTRAL, category=topic),
        ]
        yield Row(rng.randbytes(16), start + DAYS * 86_400 * position / count, attributes, scores)
