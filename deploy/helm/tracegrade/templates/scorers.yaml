apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "tracegrade.name" . }}-scorers
  labels: {{- include "tracegrade.labels" . | nindent 4 }}
data: {{- toYaml .Values.scorerFiles | nindent 2 }}
