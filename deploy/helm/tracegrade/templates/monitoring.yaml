{{- $name := include "tracegrade.name" . }}
{{- $monitoring := .Values.monitoring }}
{{- if $monitoring.podMonitor }}
---
# Not a ServiceMonitor, whose `service` label would displace the one that names the scored app.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ $name }}
  labels:
    {{- include "tracegrade.labels" . | nindent 4 }}
    {{- with $monitoring.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels: {{- include "tracegrade.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: otlp-http
      {{- if .Values.tls.secret }}
      scheme: https
      tlsConfig: {{ toJson $monitoring.tlsConfig }}
      {{- end }}
      {{- if or $monitoring.tokenInExistingSecret .Values.secrets.TRACEGRADE_AUTH_TOKEN }}
      authorization:
        credentials:
          name: {{ $monitoring.tokenInExistingSecret | ternary .Values.existingSecret (printf "%s-env" $name) | quote }}
          key: TRACEGRADE_AUTH_TOKEN
      {{- end }}
{{- end }}
{{- with $monitoring.rules }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $name }}
  labels:
    {{- include "tracegrade.labels" $ | nindent 4 }}
    {{- with $monitoring.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec: {{- . | nindent 2 }}
{{- end }}
