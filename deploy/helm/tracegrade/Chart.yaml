apiVersion: v2
name: tracegrade
description: An OpenTelemetry collector that grades LLM applications in production.
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
