global:
  scrape_interval: 15s
  evaluation_interval: 30s

rule_files: [alerts.yaml]

scrape_configs:
  - job_name: tracegrade # TracegradeDown looks for this name
    # With TRACEGRADE_AUTH_TOKEN set:
    # authorization: {credentials_file: /run/secrets/tracegrade-token}
    dns_sd_configs:
      # One target for each replica.
      - {names: [tracegrade], type: A, port: 4318, refresh_interval: 10s}
