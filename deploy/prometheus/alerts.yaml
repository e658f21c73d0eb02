# docs/metrics.md explains each alert. Ages are written as minutes * 60.
groups:
  - name: tracegrade-quality
    rules:
      # The collector runs the test. `without` keeps the labels of TRACEGRADE_METRIC_LABELS, which name the version or
      # model at fault, and makes one alert of a Kafka group's replicas.
      - alert: TracegradeQualityDropped
        expr: max without (instance, pod) (tracegrade_quality_dropped) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.service }} fails {{ $labels.scorer }} more often than it did"
          description: Run `tracegrade report` to see for whom and why, or open an exemplar of tracegrade_results_total.

      - record: tracegrade:attempts:recent
        # tracegrade_errors_total also counts the calls that rules and suspects chose.
        expr: |
          sum by (job, namespace, scorer) (
            increase(tracegrade_results_total{verdict!="skip"}[15m])
            or increase(tracegrade_targeted_results_total{verdict!="skip"}[15m])
          )
      - alert: TracegradeJudgeFailing
        expr: |
          (sum by (job, namespace, scorer) (increase(tracegrade_errors_total{reason=~"JUDGE_.*"}[15m])) >= 5)
          / tracegrade:attempts:recent > 0.1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The judge {{ $labels.scorer }} gets no verdict on {{ $value | humanizePercentage }} of its traces"
          description: tracegrade_errors_total has the reason. Check the provider's status, the key and the quota.
      - alert: TracegradeScorerFailing
        expr: |
          (sum by (job, namespace, scorer) (increase(tracegrade_errors_total{reason!~"JUDGE_.*"}[15m])) >= 5)
          / tracegrade:attempts:recent > 0.1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The scorer {{ $labels.scorer }} breaks on {{ $value | humanizePercentage }} of its traces"
          description: It raises, crashes or times out. The root span's tracegrade.error attribute has the cause.

  - name: tracegrade-pipeline
    rules:
      - alert: TracegradeDown
        expr: up{job="tracegrade"} == 0 or absent(up{job="tracegrade"})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Prometheus cannot scrape tracegrade {{ $labels.instance }}"
          description: It is down, or the scrape lacks the bearer token or the client certificate.
      - alert: TracegradeExportFailing
        expr: |
          rate(tracegrade_export_failures_total{signal="traces"}[5m]) > 0
          unless rate(tracegrade_exported_total[5m]) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The backend takes no spans from {{ $labels.instance }}"
          description: They wait in the journal until it is full. The log names the cause.
      # Also for what fails no export: a backend that hangs, or a collector that has stopped reading its journal.
      - alert: TracegradeForwardingStuck
        expr: 2 * 60 < tracegrade_forwarding_stuck_seconds
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has forwarded no span for {{ $value | humanizeDuration }}"
          description: Spans wait in the journal. /readyz and the log say whether the backend or the collector is at fault.
      # Not increase(): damage is mostly found at start-up, before the first scrape.
      - alert: TracegradeDamageFound
        expr: tracegrade_damaged_total > 0 unless tracegrade_damaged_total == tracegrade_damaged_total offset 1h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} found damaged data in its {{ $labels.store }} store"
          description: It went on without that data. The log says what was lost and where it is. Check the disk.
      - alert: TracegradeBacklogGrowing
        expr: tracegrade_journal_lag_seconds > 2 * 60 and deriv(tracegrade_journal_lag_seconds[10m]) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is {{ $value | humanizeDuration }} behind, and falling further"
          description: Spans arrive faster than they leave. Check the backend first, then the collector's CPU.
      - alert: TracegradeJournalNearlyFull
        expr: tracegrade_journal_bytes / (tracegrade_journal_capacity_bytes > 0) > 0.7
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The journal of {{ $labels.instance }} is {{ $value | humanizePercentage }} full"
          description: Once it is full, senders are refused. Fix the backend, or raise TRACEGRADE_JOURNAL_MB.
      - alert: TracegradeRefusingRequests
        expr: rate(tracegrade_refused_requests_total{reason!~"not_found|wrong_method|origin_not_allowed"}[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps refusing requests as {{ $labels.reason }}"
          description: Senders retry only on unavailable, and not for long. The reply and the log name the cause.
      - alert: TracegradeSpansParked
        expr: tracegrade_parked_bytes > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps {{ $value | humanize1024 }}B that the backend refused for good"
          description: The log names the cause. Fix it, then run `tracegrade resend` with the collector's variables.
      - alert: TracegradeScoreWritesFailing
        expr: sum without (outcome) (rate(tracegrade_score_writes_total{outcome=~"failed|refused|no_room"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps failing to write scores to TRACEGRADE_SCORE_API"
          description: They are still on their spans. The log names the cause.
      - alert: TracegradeShedding
        expr: |
          max_over_time(tracegrade_shedding[5m]) > 0
          or sum without (scorer, reason) (rate(tracegrade_skips_total{reason="overloaded"}[5m])) > 0
          or sum without (reason) (rate(tracegrade_traces_closed_total{reason="overloaded"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} forwards traces unscored, to keep spans moving"
          description: Lower the sample rates, or raise TRACEGRADE_WORKERS or TRACEGRADE_MEMORY_MB.
      - alert: TracegradeKafkaLagNearRetention
        expr: tracegrade_oldest_span_age_seconds / (tracegrade_kafka_retention_seconds > 0) > 0.5
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Spans on {{ $labels.instance }} have waited {{ $value | humanizePercentage }} of Kafka's retention"
          description: Kafka deletes them at 100%. Raise the topic's retention.ms now, then fix the cause of the lag.
