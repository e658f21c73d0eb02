"""Offline evaluation: `evaluate()`, stored runs, comparison and reports."""

__all__: list[str] = []
