apiVersion: 1
providers:
  - {name: tracegrade, type: file, options: {path: /etc/grafana/dashboards}}
