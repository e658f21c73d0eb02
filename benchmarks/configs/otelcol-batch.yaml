# On top of otelcol.yaml, for requests of one span: batch after the queue, so that it stays durable.
exporters:
  otlp_grpc:
    sending_queue:
      queue_size: 100000
      batch: {sizer: items, min_size: "${env:BATCH}", flush_timeout: 200ms}
