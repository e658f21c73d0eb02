"""OTLP in: gRPC and HTTP in front of one `Intake`."""
