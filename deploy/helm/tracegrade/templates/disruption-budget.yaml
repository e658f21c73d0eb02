apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "tracegrade.name" . }}
  labels: {{- include "tracegrade.labels" . | nindent 4 }}
spec:
  maxUnavailable: {{ .Values.disruptionBudget.maxUnavailable }}
  selector:
    matchLabels: {{- include "tracegrade.selector" . | nindent 6 }}
