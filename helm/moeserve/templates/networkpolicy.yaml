{{- if .Values.networkPolicy.enabled }}
{{- $ports := include "moeserve.ports" . | fromYaml }}
{{- $peers := .Values.networkPolicy }}
{{- $frontendPorts := dict
  "router" (list (dict "port" $ports.router))
  "shard" (list (dict "port" $ports.shard "endPort" (add $ports.shard 63)))
}}
{{- if .Values.serveProxy.enabled }}
  {{- $_ := set $frontendPorts "router" (append $frontendPorts.router (dict "port" $ports.serveProxy)) }}
{{- end }}
{{- range $role := list "head" "router" "shard" "redis" }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $.Release.Name }}-{{ $role }}
  labels:
    {{- include "moeserve.labels" $ | nindent 4 }}
spec:
  podSelector:
    matchLabels:
      {{- include "moeserve.component" (list $ $role) | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    # Ray's own ports run code, so they are open only within the pool.
    - from:
        - podSelector:
            matchLabels:
              {{- include "moeserve.labels" $ | nindent 14 }}
            matchExpressions:
              - key: app.kubernetes.io/component
                operator: In
                values: {{ eq $role "redis" | ternary "[head]" "[head, router, shard]" }}
    {{- /* Each list is tested first, because a rule with no peers admits everyone. */}}
    {{- if and (eq $role "head") $peers.operator }}
    - from: {{ toJson $peers.operator }}
      ports: [{port: 8265}]
    {{- end }}
    {{- with get $frontendPorts $role }}
    - from:
        - podSelector:
            matchLabels:
              {{- include "moeserve.labels" $ | nindent 14 }}
            matchExpressions:
              - {key: app.kubernetes.io/component, operator: In, values: [vllm, test]}
        {{- range $peers.frontends }}
        - {{ toJson . }}
        {{- end }}
      ports: {{ toJson . }}
    {{- end }}
    {{- if and (ne $role "redis") $peers.prometheus }}
    - from: {{ toJson $peers.prometheus }}
      ports:
        - port: {{ $ports.rayMetrics }}
        {{- with get $ports (print $role "Metrics") }}
        - port: {{ . }}
        {{- end }}
    {{- end }}
{{- end }}
{{- end }}
