"""A small RAG app and its scorers, for `tracegrade demo`. Neither needs a model or a key."""

SERVICE = "demo-shop"
RELEASES = ("1.0", "2.0")
