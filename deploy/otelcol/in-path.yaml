# apps -> Collector -> tracegrade -> backend
# The queue is on disk and retries never end, so tracegrade can be redeployed without a gap.
receivers:
  otlp:
    protocols:
      grpc: {endpoint: "0.0.0.0:4317"}
      http: {endpoint: "0.0.0.0:4318"}

exporters:
  otlp_grpc/tracegrade:
    endpoint: dns:///tracegrade:4317
    balancer_name: round_robin # over every address of that name
    tls: {insecure: true}
    # headers: {authorization: "Bearer ${env:TRACEGRADE_AUTH_TOKEN}"}
    compression: none
    timeout: 30s
    retry_on_failure: {initial_interval: 1s, max_interval: 10s, max_elapsed_time: 0s}
    sending_queue:
      storage: file_storage
      sizer: bytes
      queue_size: 2147483648 # when it is full, apps get a retryable refusal

extensions:
  file_storage: {directory: /var/lib/otelcol/queue, create_directory: true, fsync: true}

service:
  extensions: [file_storage]
  pipelines:
    # No batch processor: it would acknowledge spans that are only in memory.
    traces: {receivers: [otlp], exporters: [otlp_grpc/tracegrade]}
    # Some libraries put prompts and answers in log records.
    logs: {receivers: [otlp], exporters: [otlp_grpc/tracegrade]}
