{{- $name := include "tracegrade.name" . }}
{{- $scheme := .Values.tls.secret | empty | ternary "HTTP" "HTTPS" }}
# A StatefulSet with Kafka too: each replica's volume keeps what it has spent of the budget, and its cached verdicts.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
  labels: {{- include "tracegrade.labels" . | nindent 4 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  serviceName: {{ $name }}-headless
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- include "tracegrade.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "tracegrade.labels" . | nindent 8 }}
      annotations:
        checksum/secrets: {{ toJson .Values.secrets | sha256sum | quote }}
        {{- with .Values.podAnnotations }}{{ toYaml . | nindent 8 }}{{ end }}
    spec:
      # 5 s for the Service to forget the pod, then up to 25 s to forward what it holds.
      terminationGracePeriodSeconds: 40
      enableServiceLinks: false
      automountServiceAccountToken: false
      {{- with .Values.serviceAccountName }}
      serviceAccountName: {{ . | quote }}
      {{- end }}
      securityContext: {{ toJson .Values.podSecurityContext }}
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      affinity: {{ toJson .Values.affinity }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "tracegrade.selector" . | nindent 14 }}
      containers:
        - name: tracegrade
          image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          workingDir: /etc/tracegrade
          ports:
            - {name: otlp-grpc, containerPort: 4317}
            - {name: otlp-http, containerPort: 4318}
          env:
            {{- range $variables := list (include "tracegrade.ownEnv" . | fromYaml) .Values.env }}
            {{- range $variable, $value := $variables }}
            {{- if not (has (include "tracegrade.text" $value) (list "" "null")) }}
            - name: {{ $variable }}
              value: {{ include "tracegrade.text" $value | quote }}
            {{- end }}
            {{- end }}
            {{- end }}
          {{- if or .Values.secrets .Values.existingSecret }}
          envFrom:
            {{- if .Values.secrets }}
            - secretRef: {name: {{ $name }}-env}
            {{- end }}
            {{- with .Values.existingSecret }}
            - secretRef: {name: {{ . | quote }}}
            {{- end }}
          {{- end }}
          startupProbe:
            httpGet: {path: /healthz, port: otlp-http, scheme: {{ $scheme }}}
            periodSeconds: 2
            failureThreshold: 150
          # Not /readyz: a full journal is no reason for a restart.
          livenessProbe:
            httpGet: {path: /healthz, port: otlp-http, scheme: {{ $scheme }}}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: otlp-http, scheme: {{ $scheme }}}
            periodSeconds: 5
            timeoutSeconds: 5
          lifecycle:
            preStop:
              exec: {command: [sleep, "5"]}
          resources: {{ toJson .Values.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /var/lib/tracegrade}
            - {name: scorers, mountPath: /etc/tracegrade, readOnly: true}
            - {name: tmp, mountPath: /tmp}
            {{- if .Values.tls.secret }}
            - {name: tls, mountPath: /etc/tls, readOnly: true}
            {{- end }}
            {{- if .Values.kafka.tls.secret }}
            - {name: kafka-tls, mountPath: /etc/kafka-tls, readOnly: true}
            {{- end }}
            {{- with .Values.extraVolumeMounts }}{{ toYaml . | nindent 12 }}{{ end }}
      volumes:
        - {name: scorers, configMap: {name: {{ $name }}-scorers}}
        - {name: tmp, emptyDir: {}}
        {{- with .Values.tls.secret }}
        - {name: tls, secret: {secretName: {{ . | quote }}}}
        {{- end }}
        {{- with .Values.kafka.tls.secret }}
        - {name: kafka-tls, secret: {secretName: {{ . | quote }}}}
        {{- end }}
        {{- with .Values.extraVolumes }}{{ toYaml . | nindent 8 }}{{ end }}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.persistence.storageClass }}
        storageClassName: {{ . | quote }}
        {{- end }}
        resources:
          requests: {storage: {{ .Values.persistence.size | quote }}}
