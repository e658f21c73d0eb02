"""How right and how fast `tracegrade report` is. Run each module as `python -m benchmarks.answers.NAME`."""
