image:
  repository: tracegrade # build deploy/Dockerfile, push it to your registry, and name it here
  tag: "" # the chart's appVersion
  pullPolicy: IfNotPresent
  pullSecrets: []

# Required: the OTLP endpoint that gets the scored spans, such as http://jaeger:4317.
backend: ""

# Each entry as in TRACEGRADE_SCORERS, such as [pii_detection, safety@0.2, checks.py].
scorers: []
# File names and their code. An edit is picked up without a restart.
#   --set-file 'scorerFiles.checks\.py=checks.py'
scorerFiles: {}

# Any other variable. The collector sizes itself by the node's cores, not by the pod's limits, so these fit `resources`.
env:
  TRACEGRADE_LOG_FORMAT: json
  TRACEGRADE_WORKERS: 2
  TRACEGRADE_WORKER_MEMORY_MB: 512
  # The pods share one backend. Its outage must not take them all out of the Service while their journals have room.
  TRACEGRADE_STUCK_SECONDS: 0
# Variables that the chart keeps in a Secret, such as OPENAI_API_KEY, TRACEGRADE_AUTH_TOKEN,
# TRACEGRADE_ALERT_WEBHOOK, TRACEGRADE_KAFKA_SASL_PASSWORD or OTEL_EXPORTER_OTLP_HEADERS.
secrets: {}
# Or the name of your own Secret with such keys.
existingSecret: ""

tls:
  secret: "" # a Secret with tls.crt and tls.key turns on TLS for both listeners
  mutual: false # senders need a certificate signed by that Secret's ca.crt

replicas: 1 # more need Kafka
role: all # with Kafka, install the chart twice to run `receive` and `score` replicas apart

kafka:
  brokers: [] # such as [kafka-0.kafka:9092]; the other TRACEGRADE_KAFKA_ variables go in `env` and `secrets`
  tls:
    secret: "" # a Secret with the brokers' ca.crt
    mutual: false # and with our tls.crt and tls.key

# Scales on consumer lag. Needs Kafka, KEDA, and a Prometheus that scrapes the pods (see `monitoring`).
autoscaling:
  enabled: false
  prometheus: "" # such as http://prometheus-operated.monitoring:9090
  minReplicas: 2
  maxReplicas: 6 # replicas beyond the topic's partitions score nothing
  lagPerReplica: 10000 # unread records

# One volume for each replica. It must hold TRACEGRADE_JOURNAL_MB, _PARKED_MB, _SESSIONS_MB and _RESULTS_MB,
# 7.25 GiB by default.
persistence:
  size: 10Gi
  storageClass: ""

disruptionBudget:
  maxUnavailable: 1

service:
  type: ClusterIP
  annotations: {}

# For the Prometheus Operator.
monitoring:
  podMonitor: false
  labels: {} # what your Prometheus selects monitors and rules by
  tokenInExistingSecret: false # scrape with the TRACEGRADE_AUTH_TOKEN of `existingSecret`
  tlsConfig: {} # the PodMonitor's, when `tls.secret` is set
  rules: "" # --set-file monitoring.rules=deploy/prometheus/alerts.yaml

resources:
  requests: {cpu: 500m, memory: 1Gi}
  limits: {memory: 3Gi}

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch # else every mount opens the data directory to the group
  seccompProfile: {type: RuntimeDefault}

serviceAccountName: ""
podAnnotations: {}
nodeSelector: {}
tolerations: []
affinity: {}
extraVolumes: []
extraVolumeMounts: []
