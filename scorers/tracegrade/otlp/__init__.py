"""OTLP as bytes: split, join and convert requests without building objects for their content."""
