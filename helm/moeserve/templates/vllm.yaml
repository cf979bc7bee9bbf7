{{- if .Values.vllm.enabled }}
{{- $vllm := .Values.vllm }}
{{- $resources := deepCopy $vllm.resources }}
{{- $_ := set $resources.limits .Values.shard.gpuResource $vllm.gpus }}
{{- $args := list .Values.model "--port=8000" (printf "--tensor-parallel-size=%d" (int $vllm.gpus)) }}
{{- with .Values.revision }}
  {{- $args = append $args (print "--revision=" .) }}
{{- end }}
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-vllm
  labels:
    {{- include "moeserve.labels" . | nindent 4 }}
spec:
  selector:
    {{- include "moeserve.component" (list . "vllm") | nindent 4 }}
  ports:
    - {name: http, port: 8000}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}-vllm
  labels:
    {{- include "moeserve.labels" . | nindent 4 }}
spec:
  replicas: {{ int $vllm.replicas }}
  selector:
    matchLabels:
      {{- include "moeserve.component" (list . "vllm") | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "moeserve.component" (list . "vllm") | nindent 8 }}
      annotations:
        # A frontend refuses any weights but those it first met, so new ones need a new frontend.
        moeserve/quant: {{ .Values.quant }}
        {{- with $vllm.annotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      {{- include "moeserve.pod" (list . (merge (pick .Values.shard "runtimeClassName") $vllm)) | nindent 6 }}
      automountServiceAccountToken: false
      containers:
        - name: vllm
          {{- include "moeserve.image" (list . $vllm.image) | nindent 10 }}
          command: [vllm, serve]
          # Kubernetes expands $(NAME) in arguments, and reads $$ as $.
          args: {{ concat $args $vllm.args | toJson | replace "$" "$$" }}
          env:
            - {name: MOESERVE_ADDRESS, value: {{ include "moeserve.address" . | quote }}}
            {{- include "moeserve.clientEnv" . | nindent 12 }}
            {{- include "moeserve.modelEnv" . | nindent 12 }}
            {{- with $vllm.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: http, containerPort: 8000}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            failureThreshold: 720
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 10
          readinessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 10
          resources: {{ toJson $resources }}
          securityContext: {{ toJson .Values.securityContext }}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
            - {name: cache, mountPath: /cache}
            - {name: tls, mountPath: /etc/moeserve, readOnly: true}
      volumes:
        - {name: shm, emptyDir: {medium: Memory}}
        - {{ include "moeserve.cacheVolume" . | indent 10 | trim }}
        - {{ include "moeserve.caVolume" . | indent 10 | trim }}
{{- end }}
