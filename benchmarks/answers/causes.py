"""Whether rationales are grouped by their causes.

    python -m benchmarks.answers.causes [--runs 100] [--wordings FILE] [--agentrx FOLDER]

A run succeeds if its causes are the largest groups, each at least 80% pure and with at least half of its cause.
FOLDER is `data/ground_truth` of github.com/microsoft/AgentRx (MIT), whose authors wrote the reasons and categories.
"""

import argparse
import json
import random
import re
import tomllib
from collections import Counter
from math import comb
from pathlib import Path

from tracegrade_collector.report.causes import group_rationales

WORDINGS = Path(__file__).with_name("wordings.toml")
SETTINGS = {
    "plain": {},
    "few failures": {"sizes": (14, 12, 10)},
    "thousands": {"sizes": (1500, 900, 600)},
    "one dominates": {"sizes": (240, 40, 20)},
    "three wordings": {"wordings": 3},
    "15% other causes": {"others": 0.15},
    "fixed boilerplate": {"boilerplate": 1},
    "varied boilerplate": {"boilerplate": 4},
    "a topic in each": {"topical": True},
    "all at once": {"sizes": (150, 70, 40), "others": 0.1, "boilerplate": 4, "topical": True},
    "one cause": {"sizes": (100,)},
    "two causes": {"sizes": (80, 50)},
    "six causes": {"sizes": (90, 70, 60, 50, 40, 30)},
}


def rationales(rng, language, sizes=(65, 50, 35), wordings=None, others=0.0, boilerplate=0, topical=False):
    """Pairs of a cause and a text. The cause of a stray failure is None."""
    drawn = [(None, rng.choice(language["others"])) for _ in range(round(others * sum(sizes)))]
    for cause, size in zip(rng.sample(sorted(language["causes"]), len(sizes)), sizes, strict=True):
        known = language["causes"][cause]
        used = rng.sample(known, min(wordings or len(known), len(known)))
        drawn += [(cause, text) for text in rng.choices(used, [rng.uniform(1, 3) for _ in used], k=size)]
    rng.shuffle(drawn)
    return [(cause, worded(rng, language, text + " ({t})" * topical, boilerplate)) for cause, text in drawn]


def worded(rng, language, text, boilerplate=0):
    """The text between some of so many stock phrases, with its slots filled."""
    slots = {
        "t": lambda: rng.choice(language["topics"]),
        "n": lambda: str(rng.randrange(2, 500)),
        "id": lambda: f"ord-{rng.getrandbits(32):08x}",
    }
    if boilerplate:
        opener, closer = (rng.choice(language[part][:boilerplate]) for part in ("openers", "closers"))
        text = f"{opener} {text} {closer}"
    return re.sub(r"\{(\w+)\}", lambda slot: slots[slot[1]](), text)


def is_recovered(pairs):
    causes = [cause for cause, _ in pairs]
    sizes = Counter(filter(None, causes))
    found = set()
    for group in group_rationales([text for _, text in pairs])[: len(sizes)]:
        [(cause, count)] = Counter(causes[member] for member in group.members).most_common(1)
        if cause and count >= 0.8 * len(group.members) and count >= sizes[cause] / 2:
            found.add(cause)
    return len(found) == len(sizes)


def simulate(file, runs):
    languages = tomllib.loads(file.read_text(encoding="utf-8"))
    print(f"{'':20}", *(f"{name:>10}" for name in languages))
    for name, setting in SETTINGS.items():
        cells = []
        for language in languages.values():
            if len(setting.get("sizes", ())) > len(language["causes"]):
                cells.append("-")
                continue
            wins = sum(is_recovered(rationales(random.Random(seed), language, **setting)) for seed in range(runs))
            cells.append(f"{wins / runs:.0%}")
        print(f"{name:20}", *(f"{cell:>10}" for cell in cells))


def agreement(labels, groups):
    """Purity and the adjusted Rand index. A text in no group is a group of its own for the index alone."""
    cells = [Counter(labels[member] for member in group) for group in groups]
    both = sum(comb(n, 2) for cell in cells for n in cell.values())
    ours, theirs = sum(comb(len(group), 2) for group in groups), sum(comb(n, 2) for n in Counter(labels).values())
    chance = ours * theirs / comb(len(labels), 2)
    purity = sum(max(cell.values()) for cell in cells) / sum(map(len, groups))
    return purity, (both - chance) / ((ours + theirs) / 2 - chance)


def agentrx(folder):
    runs = [
        run
        for name in ("tau_ground_truth.json", "magentic_one_ground_truth.json")
        for run in json.loads((folder / name).read_text(encoding="utf-8"))
    ]
    failures = [
        each for run in runs for each in run["failures"] if each["failure_id"] == run["root_cause"]["failure_id"]
    ]
    # The two files spell some categories differently, and the first words tell them apart.
    labels = [" ".join(re.findall("[a-z]+", each["failure_category"].lower())[:2]) for each in failures]
    labels = [label if label.startswith("intent") else label.split()[0] for label in labels]
    print(f"AgentRx: {len(labels)} root causes, {Counter(labels).most_common()}")
    for field in ("step_reason", "category_reason"):
        groups = [group.members for group in group_rationales([each[field] for each in failures])]
        purity, rand = agreement(labels, groups)
        rng = random.Random(0)
        chance = sum(agreement(rng.sample(labels, len(labels)), groups)[0] for _ in range(200)) / 200
        print(
            f"{field}: {len(groups)} groups hold {sum(map(len, groups))}; purity {purity:.2f} "
            f"({chance:.2f} with shuffled categories), adjusted Rand index {rand:.2f}"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=int, default=100)
    parser.add_argument("--wordings", type=Path, default=WORDINGS)
    parser.add_argument("--agentrx", type=Path)
    arguments = parser.parse_args()
    agentrx(arguments.agentrx) if arguments.agentrx else simulate(arguments.wordings, arguments.runs)
