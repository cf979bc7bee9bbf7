{{- $redis := .Values.faultTolerance.redis }}
{{- if and .Values.faultTolerance.enabled (not $redis.address) }}
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-redis
  labels:
    {{- include "moeserve.labels" . | nindent 4 }}
spec:
  selector:
    {{- include "moeserve.component" (list . "redis") | nindent 4 }}
  ports:
    - {name: redis, port: 6379}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ .Release.Name }}-redis
  labels:
    {{- include "moeserve.labels" . | nindent 4 }}
spec:
  serviceName: {{ .Release.Name }}-redis
  selector:
    matchLabels:
      {{- include "moeserve.component" (list . "redis") | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "moeserve.component" (list . "redis") | nindent 8 }}
    spec:
      {{- include "moeserve.pod" (list . $redis) | nindent 6 }}
      automountServiceAccountToken: false
      containers:
        - name: redis
          image: {{ $redis.image | quote }}
          command: [redis-server, --dir, /data, --appendonly, "yes", --requirepass, $(REDISCLI_AUTH)]
          env:
            - name: REDISCLI_AUTH
              {{- include "moeserve.fromAuthSecret" (list . "redis-password") | nindent 14 }}
          ports:
            - {name: redis, containerPort: 6379}
          readinessProbe:
            exec: {command: [sh, -c, "redis-cli ping | grep -q PONG"]}
            periodSeconds: 2
          resources: {{ toJson $redis.resources }}
          securityContext: {{ toJson .Values.securityContext }}
          volumeMounts:
            - {name: data, mountPath: /data}
  {{- if not $redis.persistence.enabled }}
      volumes:
        - {name: data, emptyDir: {}}
  {{- else }}
  persistentVolumeClaimRetentionPolicy: {whenDeleted: Delete}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: {{ $redis.persistence.size | quote }}}
        {{- with $redis.persistence.storageClassName }}
        storageClassName: {{ quote . }}
        {{- end }}
  {{- end }}
{{- end }}
