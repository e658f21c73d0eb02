"""Traces in forms other than OTLP's own: backends' exports, and what `Trace.to_dict` writes."""
