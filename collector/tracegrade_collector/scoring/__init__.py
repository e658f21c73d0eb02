"""Gets traces and sessions scored: which scorers, at what rate, within what budget, and what came of it."""
