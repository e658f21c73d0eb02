"""OTLP out: a queue for each signal, with batching and retries around a transport."""
