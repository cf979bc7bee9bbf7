{{/* What values.schema.json cannot say, because it relates several values. */}}
{{- define "moeserve.checks" -}}
{{- $shards := int .Values.shards }}
{{- $tp := int .Values.tp }}
{{- $copies := int .Values.copies }}
{{- if not .Values.model }}
  {{- fail "model is missing: use --set model=NAME, a Hugging Face name or a folder under /cache" }}
{{- end }}
{{- if regexMatch "^([.~]|https?://)" .Values.model }}
  {{- fail (printf "the pods cannot open model=%s: give a Hugging Face name, or a folder under /cache" .Values.model) }}
{{- end }}
{{- if not (regexMatch "^[a-z][-a-z0-9]{0,46}$" .Release.Name) }}
  {{- fail (printf "KubeRay cannot use the release name %q: start with a letter, use no dots, and keep to 47 characters" .Release.Name) }}
{{- end }}
{{- if mod $shards $tp }}
  {{- fail (printf "tp=%d does not divide shards=%d" $tp $shards) }}
{{- end }}
{{- if lt $shards (mul $tp $copies) }}
  {{- fail (printf "copies=%d with tp=%d needs at least %d shards, not %d" $copies $tp (mul $tp $copies) $shards) }}
{{- end }}
{{- if and (gt $copies 1) (gt (mul .Values.shard.maxPerNode $copies) $shards) }}
  {{- fail (printf "shard.maxPerNode=%d would let copies share a node: with %d shards and %d copies, use at most %d" (int .Values.shard.maxPerNode) $shards $copies (div $shards $copies)) }}
{{- end }}
{{- if and .Values.faultTolerance.redis.address (not .Values.auth.existingSecret) }}
  {{- fail "faultTolerance.redis.address needs that server's password, as redis-password in auth.existingSecret" }}
{{- end }}
{{- range $role := list "head" "router" "shard" }}
  {{- $pod := get $.Values $role }}
  {{- $limit := include "moeserve.bytes" $pod.resources.limits.memory | int64 }}
  {{- $store := include "moeserve.bytes" $pod.objectStore | int64 }}
  {{- if lt $store 78643200 }}
    {{- fail (printf "%s.objectStore=%v is below Ray's minimum of 75Mi" $role $pod.objectStore) }}
  {{- end }}
  {{- if gt (add $store 1073741824) $limit }}
    {{- fail (printf "%s.objectStore=%v does not fit in %s.resources.limits.memory=%v: it counts against the limit, and the processes need at least 1Gi beside it" $role $pod.objectStore $role $pod.resources.limits.memory) }}
  {{- end }}
  {{- /* Kubernetes would say so only to KubeRay, when that creates the pod. */}}
  {{- range $name, $request := $pod.resources.requests }}
    {{- $most := get $pod.resources.limits $name }}
    {{- if and $most (gt (include "moeserve.quantity" $request | float64) (include "moeserve.quantity" $most | float64)) }}
      {{- fail (printf "%s.resources.requests.%s=%v is above its limit of %v: lower it too" $role $name $request $most) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- end }}
