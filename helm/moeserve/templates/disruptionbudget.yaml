{{- if .Values.disruptionBudget.enabled }}
{{- range $role := list "router" "shard" }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $.Release.Name }}-{{ $role }}
  labels:
    {{- include "moeserve.labels" $ | nindent 4 }}
spec:
  # One pod at a time. maxUnavailable needs an owner with a scale, which a RayCluster lacks.
  minAvailable: {{ sub (get $.Values (print $role "s")) 1 }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "moeserve.component" (list $ $role) | nindent 6 }}
{{- end }}
{{- end }}
