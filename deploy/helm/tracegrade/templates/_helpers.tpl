{{- define "tracegrade.name" -}}
{{- contains "tracegrade" .Release.Name | ternary .Release.Name (printf "%s-tracegrade" .Release.Name) | trunc 50 | trimSuffix "-" -}}
{{- end }}

{{- define "tracegrade.selector" -}}
app.kubernetes.io/name: tracegrade
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "tracegrade.labels" -}}
{{ include "tracegrade.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* A value as a variable's text. `toString` would write 2000000 as 2e+06. */}}
{{- define "tracegrade.text" -}}
{{- kindIs "string" . | ternary . (kindIs "slice" . | ternary (join "," .) (toJson .)) -}}
{{- end }}

{{/* The variables that follow from the chart's own values. An empty one is not set. */}}
{{- define "tracegrade.ownEnv" -}}
OTEL_EXPORTER_OTLP_ENDPOINT: {{ .Values.backend | quote }}
TRACEGRADE_GRPC_ADDRESS: 0.0.0.0:4317
TRACEGRADE_HTTP_ADDRESS: 0.0.0.0:4318
TRACEGRADE_DATA_DIR: /var/lib/tracegrade/data
TRACEGRADE_SCORERS: {{ include "tracegrade.text" .Values.scorers | quote }}
TRACEGRADE_KAFKA_BROKERS: {{ include "tracegrade.text" .Values.kafka.brokers | quote }}
TRACEGRADE_ROLE: {{ if .Values.kafka.brokers }}{{ .Values.role }}{{ end }}
{{- if .Values.tls.secret }}
TRACEGRADE_TLS_CERTIFICATE: /etc/tls/tls.crt
TRACEGRADE_TLS_KEY: /etc/tls/tls.key
{{- end }}
{{- if .Values.tls.mutual }}
TRACEGRADE_TLS_CLIENT_CA: /etc/tls/ca.crt
{{- end }}
{{- if .Values.kafka.tls.secret }}
TRACEGRADE_KAFKA_TLS_CA: /etc/kafka-tls/ca.crt
{{- end }}
{{- if .Values.kafka.tls.mutual }}
TRACEGRADE_KAFKA_TLS_CERTIFICATE: /etc/kafka-tls/tls.crt
TRACEGRADE_KAFKA_TLS_KEY: /etc/kafka-tls/tls.key
{{- end }}
{{- end }}
