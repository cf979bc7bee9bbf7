{{- if .Values.serviceMonitor.enabled }}
{{- range $role := list "router" "shard" }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $.Release.Name }}-{{ $role }}-metrics
  labels:
    {{- include "moeserve.component" (list $ "metrics") | nindent 4 }}
spec:
  clusterIP: None
  # The metrics of a pool that is not ready matter most.
  publishNotReadyAddresses: true
  selector:
    {{- include "moeserve.component" (list $ $role) | nindent 4 }}
  ports:
    - name: pool-metrics
      port: {{ get (include "moeserve.ports" $ | fromYaml) (print $role "Metrics") }}
{{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ .Release.Name | quote }}
  labels:
    {{- include "moeserve.labels" . | fromYaml | merge (dict) .Values.serviceMonitor.labels | toYaml | nindent 4 }}
spec:
  # The dashboard and the alerts tell pools apart by namespace and job.
  jobLabel: app.kubernetes.io/instance
  selector:
    matchLabels:
      {{- include "moeserve.component" (list . "metrics") | nindent 6 }}
  endpoints:
    - {port: pool-metrics, interval: {{ .Values.serviceMonitor.interval | quote }}}
{{- end }}
