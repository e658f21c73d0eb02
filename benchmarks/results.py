"""The figures of every run, by cell and subject. A file of them can be built up over several commands."""

import json
import os
import platform
import statistics
from pathlib import Path
from typing import Any

import psutil


class Results:
    def __init__(self, file: Path | None) -> None:
        self._file = file
        stored = json.loads(file.read_text()) if file and file.exists() else {}
        self.cells: dict[str, dict[str, list[dict[str, Any]]]] = stored.get("cells", {})
        self.machine: str = stored.get("machine", _machine())
        self._measured: set[tuple[str, str]] = set()

    def add(self, cell: str, subject: str, figures: dict[str, Any]) -> None:
        """Runs from an earlier command are replaced, so that a median never mixes two versions of the code."""
        subjects = self.cells.setdefault(cell, {})
        if (cell, subject) not in self._measured:
            self._measured.add((cell, subject))
            subjects[subject] = []
        subjects[subject].append(figures)
        self.machine = _machine()
        if self._file:
            self._file.write_text(json.dumps({"machine": self.machine, "cells": self.cells}, indent=1) + "\n")

    def values(self, cell: str, subject: str, figure: str) -> list[float]:
        return [run[figure] for run in self.cells.get(cell, {}).get(subject, ()) if figure in run]

    def median(self, cell: str, subject: str, figure: str) -> float | None:
        values = self.values(cell, subject, figure)
        return statistics.median(values) if values else None


def _machine() -> str:
    memory = psutil.virtual_memory().total / 2**30
    system = f"{platform.system()} {platform.machine()}"
    return f"{system}, {os.cpu_count()} cores, {memory:.0f} GiB, Python {platform.python_version()}"
