"""OTLP out: a `Delivery` for each signal, with batching and retries around a transport."""
