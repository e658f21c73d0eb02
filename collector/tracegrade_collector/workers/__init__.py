"""Users' code runs in worker processes that can be killed, never in the collector's own.

Every task goes first to the *batch workers*, which decide which scorers apply and run the quick ones. Each other scorer
has a *line* of calls in one of a fixed set of groups of *isolated workers*, chosen by how its calls behave. So the
number of processes does not grow with the scorers, and one that misbehaves is kept apart from those that do not.
"""
