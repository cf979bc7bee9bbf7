{{/* Pods listen below the ephemeral range, from which Ray draws ports at random. */}}
{{- define "moeserve.ports" -}}
router: 7051
routerMetrics: 7090
shard: 7100
shardMetrics: 7200
serveProxy: 9000
rayMetrics: 8080
{{- end }}

{{/* Not app.kubernetes.io/name: the head Service that KubeRay makes selects its own value. */}}
{{- define "moeserve.labels" -}}
app.kubernetes.io/part-of: moeserve
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* Takes (list $ COMPONENT). */}}
{{- define "moeserve.component" -}}
{{ include "moeserve.labels" (first .) }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/* Takes (list $ IMAGE_VALUES). */}}
{{- define "moeserve.image" -}}
{{- $image := last . -}}
image: {{ printf "%s:%s" $image.repository ($image.tag | default (first .).Chart.AppVersion) | quote }}
imagePullPolicy: {{ (first .).Values.image.pullPolicy }}
{{- end }}

{{- define "moeserve.authSecret" -}}
{{ .Values.auth.existingSecret | default (print .Release.Name "-auth") }}
{{- end }}

{{- define "moeserve.tlsSecret" -}}
{{ .Values.tls.existingSecret | default (print .Release.Name "-tls") }}
{{- end }}

{{- define "moeserve.address" -}}
{{ .Release.Name }}.{{ .Release.Namespace }}.svc:{{ .Values.service.port }}
{{- end }}

{{/* Takes (list $ KEY). */}}
{{- define "moeserve.fromAuthSecret" -}}
valueFrom:
  secretKeyRef: {name: {{ include "moeserve.authSecret" (first .) | quote }}, key: {{ last . }}}
{{- end }}

{{/* What any pod needs in order to call the pool. */}}
{{- define "moeserve.clientEnv" -}}
- name: MOESERVE_TOKEN
  {{- include "moeserve.fromAuthSecret" (list . "token") | nindent 2 }}
- {name: MOESERVE_TLS_CA, value: /etc/moeserve/ca.crt}
# All pods share one certificate, which cannot list their addresses.
- {name: MOESERVE_TLS_NAME, value: moeserve}
{{- end }}

{{/* The certificate authority alone: a frontend never gets the pool's key. */}}
{{- define "moeserve.caVolume" -}}
name: tls
secret:
  secretName: {{ include "moeserve.tlsSecret" . | quote }}
  items: [{key: ca.crt, path: ca.crt}]
{{- end }}

{{- define "moeserve.modelEnv" -}}
- {name: HF_HOME, value: /cache/huggingface}
- {name: TRITON_CACHE_DIR, value: /cache/triton}
{{- with .Values.huggingface }}
{{- if or .token .existingSecret }}
- name: HF_TOKEN
  valueFrom:
    secretKeyRef:
      name: {{ .existingSecret | default (print $.Release.Name "-huggingface") | quote }}
      key: token
{{- end }}
{{- end }}
{{- end }}

{{- define "moeserve.cacheVolume" -}}
name: cache
{{ .Values.cache.volume | default (dict "emptyDir" dict) | toYaml }}
{{- end }}

{{/* The fields that all pods share. Takes (list $ POD_VALUES). */}}
{{- define "moeserve.pod" -}}
{{- $values := (first .).Values -}}
# A Service named moeserve would otherwise put variables such as MOESERVE_PORT in every pod.
enableServiceLinks: false
securityContext: {{ toJson $values.podSecurityContext }}
{{- with $values.image.pullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
{{- range $key, $value := pick (last .) "nodeSelector" "tolerations" "affinity" "runtimeClassName" }}
{{- with $value }}
{{ $key }}: {{ toJson . }}
{{- end }}
{{- end }}
{{- end }}

{{/* A Kubernetes quantity as a plain number: of bytes, or of cores. */}}
{{- define "moeserve.quantity" -}}
{{- $units := dict "m" 1e-3 "" 1 "k" 1e3 "M" 1e6 "G" 1e9 "T" 1e12 "Ki" 1024 "Mi" 1048576 "Gi" 1073741824 "Ti" 1099511627776 -}}
{{- $unit := regexFind "[A-Za-z]*$" (toString .) -}}
{{ mulf (toString . | trimSuffix $unit | float64) (get $units $unit) }}
{{- end }}

{{- define "moeserve.bytes" -}}
{{ include "moeserve.quantity" . | float64 | int64 }}
{{- end }}
