# One node: a demo app sends to tracegrade, which scores its traces and forwards them to Jaeger.
#   docker compose -f deploy/compose.yaml up --build
# Ports are published on loopback only, since nothing here asks for a password.
name: tracegrade

services:
  tracegrade:
    build: &build {context: .., dockerfile: deploy/Dockerfile}
    environment:
      OTEL_EXPORTER_OTLP_ENDPOINT: http://jaeger:4317
      OTEL_EXPORTER_OTLP_PROTOCOL: grpc
      TRACEGRADE_SCORERS: ${TRACEGRADE_SCORERS:-checks.py}
      TRACEGRADE_METRIC_LABELS: service.version
      # Passed on if they are set where you run Compose.
      TRACEGRADE_JUDGE_MODEL:
      TRACEGRADE_BUDGET:
      TRACEGRADE_PRICES:
      TRACEGRADE_ALERT_WEBHOOK:
      OPENAI_API_KEY:
      ANTHROPIC_API_KEY:
    ports: ["127.0.0.1:4317:4317", "127.0.0.1:4318:4318"]
    volumes:
      - journal:/var/lib/tracegrade
      # A folder, since a mounted file goes stale when an editor replaces it.
      - ${SCORERS_DIR:-../collector/tracegrade_collector/demo}:/etc/tracegrade:ro
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    init: true
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:4318/readyz')"]
      interval: 5s
      start_period: 30s
    stop_grace_period: 30s # it forwards what it holds within 25 s
    restart: unless-stopped
    depends_on: [jaeger]

  demo:
    build: *build
    entrypoint: [python, -m, tracegrade_collector.demo.app]
    command: [--endpoint, "http://tracegrade:4318", --forever]
    init: true
    depends_on:
      tracegrade: {condition: service_healthy}

  jaeger:
    image: jaegertracing/jaeger:2.12.0
    command: [--config, /etc/jaeger/config.yaml]
    ports: ["127.0.0.1:16686:16686"]
    volumes: ["./jaeger.yaml:/etc/jaeger/config.yaml:ro"]
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.6.0
    command:
      - --config.file=/etc/prometheus/prometheus.yaml
      - --storage.tsdb.path=/prometheus
      - --web.listen-address=0.0.0.0:9090
      - --enable-feature=exemplar-storage
    ports: ["127.0.0.1:9090:9090"]
    volumes: ["./prometheus:/etc/prometheus:ro", "metrics:/prometheus"]
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/tracegrade.json
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana/datasource.yaml:/etc/grafana/provisioning/datasources/tracegrade.yaml:ro
      - ./grafana/provider.yaml:/etc/grafana/provisioning/dashboards/tracegrade.yaml:ro
      - ./grafana/dashboard.json:/etc/grafana/dashboards/tracegrade.json:ro
    restart: unless-stopped

volumes:
  journal:
  metrics:
