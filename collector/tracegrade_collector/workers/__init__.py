"""Users' code runs in worker processes that can be killed, never in the collector's own.

Every trace goes first to the *fast lane*, whose workers decide which scorers apply and run the quick ones in
batches. A scorer that waits (an async one, a judge, or one that is caught waiting) or misbehaves gets a *slow
lane*: a process of its own with many calls in flight. So it never queues ahead of fast scorers, and what it
breaks is its own.
"""
