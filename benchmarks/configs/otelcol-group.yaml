# On top of otelcol.yaml: group by trace, for as long as tracegrade settles in the same cell.
processors:
  groupbytrace: {wait_duration: 500ms}
  batch: {send_batch_size: 1024, send_batch_max_size: 1536}
service:
  pipelines:
    traces: {processors: [groupbytrace, batch]}
