# On top of otelcol.yaml: the default queue, which a crash empties.
exporters:
  otlp_grpc:
    sending_queue: {storage: null}
