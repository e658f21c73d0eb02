{{- if .Values.secrets }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "tracegrade.name" . }}-env
  labels: {{- include "tracegrade.labels" . | nindent 4 }}
data:
  {{- range $variable, $value := .Values.secrets }}
  {{ $variable }}: {{ include "tracegrade.text" $value | b64enc | quote }}
  {{- end }}
{{- end }}
