"""Replays the fuzzers' seeds, and every input that has found a fault. It needs no atheris."""

from pathlib import Path

import pytest

from tests.fuzz.targets import SEEDS, TARGETS

FINDINGS = sorted(Path(__file__).with_name("findings").glob("*/*"))


@pytest.mark.parametrize("name", TARGETS)
def test_a_target_takes_its_seeds(name):
    for seed in SEEDS[TARGETS[name]]:
        TARGETS[name](seed)


@pytest.mark.parametrize("file", FINDINGS, ids=lambda file: f"{file.parent.name}/{file.name}")
def test_a_fault_that_fuzzing_found_stays_fixed(file):
    TARGETS[file.parent.name](file.read_bytes())
