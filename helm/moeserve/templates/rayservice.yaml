{{- include "moeserve.checks" . -}}
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: {{ .Release.Name | quote }}
  labels:
    {{- include "moeserve.labels" . | nindent 4 }}
spec:
  suspend: {{ .Values.suspend }}
  excludeHeadPodFromServeSvc: true
  serveConfigV2: |
    {{- include "moeserve.serveConfig" . | nindent 4 }}
  rayClusterConfig:
    rayVersion: {{ .Values.image.rayVersion | quote }}
    authOptions: {mode: token}
    {{- if .Values.faultTolerance.enabled }}
    gcsFaultToleranceOptions:
      redisAddress: {{ .Values.faultTolerance.redis.address | default (print .Release.Name "-redis:6379") | quote }}
      redisPassword:
        {{- include "moeserve.fromAuthSecret" (list . "redis-password") | nindent 8 }}
    {{- end }}
    # KubeRay reads `replicas` only when it creates a cluster. Later, pods follow the actors: the
    # autoscaler adds one for each shard or router that waits, and removes those left empty.
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      idleTimeoutSeconds: 300
      securityContext: {{ toJson .Values.securityContext }}
    headGroupSpec:
      serviceType: ClusterIP
      {{- include "moeserve.rayGroup" (list . "head") | nindent 6 }}
    workerGroupSpecs:
      {{- range $role := list "router" "shard" }}
      - groupName: {{ $role }}
        replicas: {{ get $.Values (print $role "s") | int }}
        minReplicas: 0
        maxReplicas: 1024
        resources: {moeserve-{{ $role }}: "1"}
        {{- include "moeserve.rayGroup" (list $ $role) | nindent 8 }}
      {{- end }}
