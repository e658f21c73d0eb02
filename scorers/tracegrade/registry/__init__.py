"""Which scorers run live: those that `TRACEGRADE_SCORERS` names, and those registered in the data directory.

Reading the list runs no scorer, so what it takes to load one is imported only when that is asked for.
"""

from tracegrade.registry.lifecycle import delete_scorer, get_scorer, list_scorers

__all__ = ["delete_scorer", "get_scorer", "list_scorers"]
