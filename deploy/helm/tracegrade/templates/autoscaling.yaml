{{- if .Values.autoscaling.enabled }}
{{- $name := include "tracegrade.name" . }}
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: {{ $name }}
  labels: {{- include "tracegrade.labels" . | nindent 4 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: StatefulSet, name: {{ $name }}}
  minReplicaCount: {{ .Values.autoscaling.minReplicas }}
  maxReplicaCount: {{ .Values.autoscaling.maxReplicas }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        # Every change moves partitions, so shrink slowly.
        scaleDown:
          stabilizationWindowSeconds: 900
          policies: [{type: Pods, value: 1, periodSeconds: 300}]
  triggers:
    # Not KEDA's Kafka trigger: it counts from the committed offset, which stays behind every open trace,
    # so one long agent run would look like a backlog.
    - type: prometheus
      metadata:
        serverAddress: {{ .Values.autoscaling.prometheus | quote }}
        query: sum(tracegrade_kafka_lag_records{namespace="{{ .Release.Namespace }}",pod=~"{{ $name }}-[0-9]+"})
        threshold: {{ int .Values.autoscaling.lagPerReplica | quote }}
        ignoreNullValues: "false" # no data is not the same as no lag
{{- end }}
