{{- if not .Values.auth.existingSecret }}
{{- $name := include "moeserve.authSecret" . }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace $name).data | default dict }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels:
    {{- include "moeserve.labels" . | nindent 4 }}
data:
  {{- range list "token" "admin-token" "redis-password" }}
  {{ . }}: {{ get $kept . | default (randAlphaNum 43 | b64enc) }}
  {{- end }}
{{- end }}

{{- if not .Values.tls.existingSecret }}
{{- $name := include "moeserve.tlsSecret" . }}
{{- $service := printf "%s.%s" .Release.Name .Release.Namespace }}
{{- $hosts := list "moeserve" "localhost" .Release.Name $service (print $service ".svc") (print $service ".svc.cluster.local") }}
{{- $hosts = concat $hosts .Values.tls.extraDnsNames | uniq }}
{{- $kept := lookup "v1" "Secret" .Release.Namespace $name }}
{{- if and $kept (ne (dig "metadata" "annotations" "moeserve/hosts" "" $kept) (join "," $hosts)) }}
  {{- fail (printf "tls.extraDnsNames changed, but the certificate is kept across upgrades: delete the secret %s to get a new one, then restart the pool and its frontends" $name) }}
{{- end }}
---
apiVersion: v1
kind: Secret
type: kubernetes.io/tls
metadata:
  name: {{ $name }}
  labels:
    {{- include "moeserve.labels" . | nindent 4 }}
  annotations:
    moeserve/hosts: {{ join "," $hosts | quote }}
data:
  {{- if $kept }}
  {{- toYaml $kept.data | nindent 2 }}
  {{- else }}
  {{- $ca := genCA "moeserve-ca" 3650 }}
  {{- $certificate := genSignedCert "moeserve" nil $hosts 3650 $ca }}
  ca.crt: {{ b64enc $ca.Cert }}
  tls.crt: {{ b64enc $certificate.Cert }}
  tls.key: {{ b64enc $certificate.Key }}
  {{- end }}
{{- end }}

{{- with .Values.huggingface.token }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ $.Release.Name }}-huggingface
  labels:
    {{- include "moeserve.labels" $ | nindent 4 }}
data:
  token: {{ trim . | b64enc }}
{{- end }}
