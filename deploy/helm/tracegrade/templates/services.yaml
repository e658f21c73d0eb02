{{- $name := include "tracegrade.name" . }}
{{- $headless := dict "name" (printf "%s-headless" $name) "type" "ClusterIP" "clusterIP" "None" }}
{{- $services := list $headless }}
{{- if ne .Values.role "score" }}
{{- $services = append $services (merge (dict "name" $name) .Values.service) }}
{{- end }}
{{- range $services }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ .name }}
  labels: {{- include "tracegrade.labels" $ | nindent 4 }}
  {{- with .annotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  type: {{ .type }}
  {{- with .clusterIP }}
  clusterIP: {{ . }}
  {{- end }}
  selector:
    {{- include "tracegrade.selector" $ | nindent 4 }}
    {{- if not $.Values.kafka.brokers }}
    # Even after `kubectl scale`, one pod sees every span of a trace.
    statefulset.kubernetes.io/pod-name: {{ $name }}-0
    {{- end }}
  ports:
    - {name: otlp-grpc, port: 4317, targetPort: otlp-grpc{{ if not $.Values.tls.secret }}, appProtocol: grpc{{ end }}}
    - {name: otlp-http, port: 4318, targetPort: otlp-http}
{{- end }}
