# The Go Collector as a durable relay: it acknowledges what is in its file-backed queue.
# The tuned figure adds --feature-gates=pdata.useProtoPooling, GOGC=off and GOMEMLIMIT=400MiB.
receivers:
  otlp:
    protocols:
      grpc: {endpoint: "127.0.0.1:${env:GRPC_PORT}"}
      http: {endpoint: "127.0.0.1:${env:HTTP_PORT}"}
exporters:
  otlp_grpc:
    endpoint: "127.0.0.1:${env:BACKEND_PORT}"
    tls: {insecure: true}
    compression: none
    sending_queue: {storage: file_storage}
extensions:
  file_storage: {directory: "${env:DATA_DIR}/queue", create_directory: true, fsync: true}
service:
  extensions: [file_storage]
  pipelines:
    traces: {receivers: [otlp], exporters: [otlp_grpc]}
  telemetry:
    metrics: {level: none}
