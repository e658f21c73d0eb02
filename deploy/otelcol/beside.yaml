# apps -> Collector -> backend, with a copy to tracegrade, which sends the backend only its results.
# Run tracegrade with TRACEGRADE_FORWARD=scores, or the backend gets every span twice.
receivers:
  otlp:
    protocols:
      grpc: {endpoint: "0.0.0.0:4317"}
      http: {endpoint: "0.0.0.0:4318"}

processors:
  # This keeps tracegrade's troubles from the apps. Without it, a full queue would be reported to them,
  # they would send again, and the backend would get repeats.
  batch/tracegrade: {send_batch_size: 512, send_batch_max_size: 512}

exporters:
  otlp_grpc/backend: # the exporter that you already have
    endpoint: jaeger:4317
    tls: {insecure: true}
  otlp_grpc/tracegrade:
    endpoint: dns:///tracegrade:4317
    balancer_name: round_robin
    tls: {insecure: true}
    # headers: {authorization: "Bearer ${env:TRACEGRADE_AUTH_TOKEN}"}
    compression: none
    timeout: 30s
    retry_on_failure: {initial_interval: 1s, max_interval: 10s}
    sending_queue:
      sizer: bytes
      queue_size: 134217728 # when it is full, copies are dropped and those traces get no score

service:
  pipelines:
    traces: {receivers: [otlp], exporters: [otlp_grpc/backend]}
    traces/tracegrade: {receivers: [otlp], processors: [batch/tracegrade], exporters: [otlp_grpc/tracegrade]}
    # Some libraries put prompts and answers in log records.
    logs/tracegrade: {receivers: [otlp], processors: [batch/tracegrade], exporters: [otlp_grpc/tracegrade]}
