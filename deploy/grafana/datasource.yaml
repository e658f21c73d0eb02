apiVersion: 1
datasources:
  - name: Prometheus
    type: prometheus
    url: http://prometheus:9090
    access: proxy
    isDefault: true
    jsonData:
      exemplarTraceIdDestinations:
        # The browser opens this. $$ keeps Grafana from reading it as an environment variable.
        - {name: trace_id, url: "http://localhost:16686/trace/$${__value.raw}", urlDisplayLabel: Open in Jaeger}
