# The Go Collector as a durable relay.
receivers:
  otlp:
    protocols:
      grpc: {endpoint: "127.0.0.1:${env:GRPC_PORT}"}
processors:
  groupbytrace: {wait_duration: 500ms}
  batch: {send_batch_size: 1024, send_batch_max_size: 1536}
exporters:
  otlp_grpc:
    endpoint: "127.0.0.1:${env:BACKEND_PORT:-14317}"
    tls: {insecure: true}
    compression: none
    sending_queue: {storage: file_storage}
  kafka:
    brokers: ["127.0.0.1:${env:KAFKA_PORT:-19092}"]
    traces: {topic: tracegrade.spans}
    partition_traces_by_id: true
extensions:
  file_storage: {directory: "${env:QUEUE_DIR}", create_directory: true, fsync: true}
service:
  extensions: [file_storage]
  pipelines:
    traces: {receivers: [otlp], processors: [], exporters: [otlp_grpc]}
  telemetry:
    metrics: {level: none}
