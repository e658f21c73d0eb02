{{- /* Refuses values that would give wrong results, or a pod that cannot start. It renders nothing. */}}
{{- $values := .Values }}
{{- range $name, $_ := include "tracegrade.ownEnv" . | fromYaml }}
  {{- if or (hasKey $values.env $name) (hasKey $values.secrets $name) }}
    {{- fail (printf "The chart sets %s from its own values. Remove it from env and secrets, and see values.yaml." $name) }}
  {{- end }}
{{- end }}
{{- if not $values.kafka.brokers }}
  {{- if or (gt (int $values.replicas) 1) $values.autoscaling.enabled }}
    {{- fail "Several replicas need Kafka, since each would see half a trace. Set kafka.brokers, or run one replica without autoscaling." }}
  {{- end }}
  {{- if ne $values.role "all" }}
    {{- fail (printf "The role %s needs Kafka. Set kafka.brokers, or use the role all." $values.role) }}
  {{- end }}
{{- end }}
{{- if and (not $values.backend) (ne $values.role "receive") }}
  {{- fail "Set backend to the OTLP endpoint that gets the scored spans, such as http://jaeger:4317." }}
{{- end }}
{{- if $values.autoscaling.enabled }}
  {{- if eq $values.role "receive" }}
    {{- fail "Replicas that only receive have no consumer lag to scale on. Set replicas instead of autoscaling." }}
  {{- end }}
  {{- if not $values.autoscaling.prometheus }}
    {{- fail "Set autoscaling.prometheus to the address of the Prometheus that scrapes tracegrade." }}
  {{- end }}
{{- end }}
{{- range $name, $tls := dict "tls" $values.tls "kafka.tls" $values.kafka.tls }}
  {{- if and $tls.mutual (not $tls.secret) }}
    {{- fail (printf "%s.mutual needs %s.secret." $name $name) }}
  {{- end }}
{{- end }}
{{- if and $values.monitoring.tokenInExistingSecret (not $values.existingSecret) }}
  {{- fail "monitoring.tokenInExistingSecret needs existingSecret." }}
{{- end }}
