{{/* The settings that hold for a pool's whole life. */}}
{{- define "moeserve.settings" -}}
{{- $ports := include "moeserve.ports" . | fromYaml }}
{{- $own := pick .Values "model" "quant" "tp" "copies" "device" }}
{{- $own = merge $own (dict
  "host" "0.0.0.0"
  "port" $ports.router
  "metrics_port" $ports.routerMetrics
  "shard_port" $ports.shard
  "shard_metrics_port" $ports.shardMetrics
  "shard_resource" "moeserve-shard"
  "tls_cert" "/etc/moeserve/tls.crt"
  "tls_key" "/etc/moeserve/tls.key"
  "tls_ca" "/etc/moeserve/ca.crt"
) }}
{{- range $key, $_ := .Values.settings }}
  {{- if or (hasKey $own $key) (has $key (list "shards" "revision" "gpus_per_shard" "ray_address")) }}
    {{- fail (printf "settings.%s is set by the chart: remove it, and see values.yaml" $key) }}
  {{- end }}
{{- end }}
{{- with .Values.revision }}
  {{- $_ := set $own "revision" . }}
{{- end }}
{{- merge $own .Values.settings | toJson }}
{{- end }}

{{- define "moeserve.serveConfig" -}}
{{- if .Values.serveProxy.enabled -}}
proxy_location: EveryNode
http_options: {host: 127.0.0.1}
grpc_options:
  port: {{ (include "moeserve.ports" . | fromYaml).serveProxy }}
  grpc_servicer_functions: [moeserve.v1.experts_pb2_grpc.add_ExpertsServicer_to_server]
{{- else -}}
proxy_location: Disabled
{{- end }}
applications:
  - name: moeserve
    import_path: moeserve.cluster.application:build
    args: {{ include "moeserve.settings" . }}
    deployments:
      - name: Router
        num_replicas: {{ int .Values.routers }}
        user_config: {shards: {{ int .Values.shards }}}
        ray_actor_options:
          num_cpus: 0
          resources: {moeserve-router: 1}
{{- end }}
