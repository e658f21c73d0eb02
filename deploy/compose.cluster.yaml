# Three replicas on Kafka, behind a Collector that spreads requests over them. It goes on top of compose.yaml:
#   docker compose -f deploy/compose.yaml -f deploy/compose.cluster.yaml up --build
# One broker shows the shape. In production, use a Kafka that replicates.
services:
  tracegrade:
    deploy: {replicas: 3}
    environment:
      TRACEGRADE_KAFKA_BROKERS: kafka:9092
    ports: !reset []
    volumes:
      - /var/lib/tracegrade # unnamed, so that each replica gets its own
    depends_on:
      kafka: {condition: service_healthy}

  demo:
    command: [--endpoint, "http://gateway:4318", --forever]
    depends_on:
      gateway: {condition: service_started}

  gateway:
    image: otel/opentelemetry-collector-contrib:0.165.0
    command: [--config, /etc/otelcol/config.yaml]
    ports: ["127.0.0.1:4317:4317", "127.0.0.1:4318:4318"]
    volumes: ["./otelcol/in-path.yaml:/etc/otelcol/config.yaml:ro", "queue:/var/lib/otelcol"]
    restart: unless-stopped
    depends_on:
      queue-owner: {condition: service_completed_successfully}
      tracegrade: {condition: service_healthy}

  # A new volume belongs to root, and the Collector runs as 10001.
  queue-owner:
    image: busybox:1.37
    command: [chown, "10001", /var/lib/otelcol]
    volumes: ["queue:/var/lib/otelcol"]

  kafka:
    image: apache/kafka:4.1.0
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: PLAINTEXT://0.0.0.0:9092,CONTROLLER://kafka:9093
      KAFKA_ADVERTISED_LISTENERS: PLAINTEXT://kafka:9092
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@kafka:9093
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      KAFKA_LOG_RETENTION_HOURS: 24
      KAFKA_OFFSETS_TOPIC_NUM_PARTITIONS: 1
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
    volumes: ["kafka:/var/lib/kafka/data"]
    healthcheck:
      test: [CMD, /opt/kafka/bin/kafka-topics.sh, --bootstrap-server, "kafka:9092", --list]
      interval: 15s
      start_period: 60s
    restart: unless-stopped

volumes:
  kafka:
  queue:
