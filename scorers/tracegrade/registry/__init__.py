"""Which scorers run live: those that `TRACEGRADE_SCORERS` names, and those registered in the data directory.

The collector's main process imports this package and runs no scorer, so pydantic and the built-ins are
imported only where a scorer is loaded.
"""

from tracegrade.registry.lifecycle import delete_scorer, get_scorer, list_scorers

__all__ = ["delete_scorer", "get_scorer", "list_scorers"]
