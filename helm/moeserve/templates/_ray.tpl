{{/* The part of a KubeRay group that head, routers and shards share. Takes (list $ ROLE).
Nothing in it may depend on `shards` or `routers`, or scaling would start a second pool. */}}
{{- define "moeserve.rayGroup" -}}
{{- $ := first . }}
{{- $role := last . }}
{{- $pod := get $.Values $role }}
{{- $ports := include "moeserve.ports" $ | fromYaml }}
{{- $store := include "moeserve.bytes" $pod.objectStore }}
{{- $resources := deepCopy $pod.resources }}
{{- $security := deepCopy $.Values.securityContext }}
{{- if and (eq $role "shard") (eq $.Values.device "cuda") }}
  {{- $_ := set $resources.limits $pod.gpuResource 1 }}
{{- end }}
{{- with $pod.rdmaResource }}
  {{- $_ := set $resources.limits . 1 }}
  {{- $security = merge $security (dict "capabilities" (dict "add" (list "IPC_LOCK"))) }}
{{- end -}}
rayStartParams:
  object-store-memory: {{ $store | quote }}
template:
  metadata:
    labels:
      {{- include "moeserve.component" . | nindent 6 }}
    annotations:
      # KubeRay answers a changed pod with a new cluster, and switches once that one serves.
      moeserve/settings: {{ print (include "moeserve.settings" $) $.Values.serveProxy.enabled | sha256sum | quote }}
      {{- with $pod.annotations }}
      {{- toYaml . | nindent 6 }}
      {{- end }}
  spec:
    {{- include "moeserve.pod" (list $ $pod) | nindent 4 }}
    {{- if ne $role "head" }}
    automountServiceAccountToken: false
    topologySpreadConstraints:
      - topologyKey: kubernetes.io/hostname
        labelSelector:
          matchLabels:
            {{- include "moeserve.component" . | nindent 12 }}
        matchLabelKeys: [ray.io/cluster]
        {{- if and (eq $role "shard") (gt (int $.Values.copies) 1) }}
        # With fewer nodes than minDomains, maxSkew is a plain limit on the pods of one node.
        minDomains: 100000
        maxSkew: {{ $pod.maxPerNode | default $.Values.tp | int }}
        whenUnsatisfiable: DoNotSchedule
        {{- else }}
        maxSkew: 1
        whenUnsatisfiable: ScheduleAnyway
        {{- end }}
    {{- end }}
    containers:
      - name: ray
        {{- include "moeserve.image" (list $ $.Values.image) | nindent 8 }}
        resources: {{ toJson $resources }}
        securityContext: {{ toJson $security }}
        env:
          {{- include "moeserve.clientEnv" $ | nindent 10 }}
          - name: MOESERVE_ADMIN_TOKEN
            {{- include "moeserve.fromAuthSecret" (list $ "admin-token") | nindent 12 }}
          {{- include "moeserve.modelEnv" $ | nindent 10 }}
          - name: NODE_NAME
            valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
          # Copies go to different machines, and to Ray each pod looks like one.
          - {name: RAY_OVERRIDE_LABELS, value: '{"moeserve/machine": "$(NODE_NAME)"}'}
          # Ray's default would end a healthy pool soon after its head.
          - {name: RAY_gcs_rpc_server_reconnect_timeout_s, value: {{ eq $role "head" | ternary "60" "3600" | quote }}}
          # Ray would run shards and routers at a lower priority than its own agents.
          - {name: RAY_worker_niceness, value: "0"}
          - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
          # Ray would otherwise report that reporting is off.
          - {name: RAY_USAGE_STATS_REPORT_URL, value: ""}
          {{- with $.Values.env }}
          {{- toYaml . | nindent 10 }}
          {{- end }}
        ports:
          - {name: metrics, containerPort: {{ $ports.rayMetrics }}}
          {{- if eq $role "head" }}
          - {name: gcs-server, containerPort: 6379}
          - {name: dashboard, containerPort: 8265}
          {{- else }}
          - {name: {{ $role }}, containerPort: {{ get $ports $role }}}
          - {name: pool-metrics, containerPort: {{ get $ports (print $role "Metrics") }}}
          {{- end }}
        # These two ask Ray, not the pool, so no load is too slow for them.
        startupProbe:
          httpGet: {path: /api/healthz, port: 52365}
          periodSeconds: 5
          timeoutSeconds: 5
          failureThreshold: 120
        livenessProbe:
          httpGet: {path: /api/healthz, port: 52365}
          periodSeconds: 10
          timeoutSeconds: 10
          failureThreshold: 12
        readinessProbe:
          {{- if eq $role "head" }}
          httpGet: {path: /api/healthz, port: 52365}
          {{- else }}
          # A router is ready while every expert is covered, and a shard once it serves.
          httpGet: {path: /ready, port: pool-metrics}
          {{- end }}
          periodSeconds: 5
          timeoutSeconds: 5
          failureThreshold: 2
        {{- if eq $role "router" }}
        lifecycle:
          preStop:  # until the Service has stopped sending connections here
            exec: {command: [sleep, "10"]}
        {{- end }}
        volumeMounts:
          - {name: shm, mountPath: /dev/shm}
          - {name: cache, mountPath: /cache}
          - {name: tls, mountPath: /etc/moeserve, readOnly: true}
    volumes:
      - name: shm
        emptyDir:
          medium: Memory
          # Ray uses at most 95% of it, and falls back to disk if its store does not fit.
          sizeLimit: {{ add (mulf $store 1.06 | int64) 67108864 | quote }}
      - {{ include "moeserve.cacheVolume" $ | indent 8 | trim }}
      - name: tls
        secret: {secretName: {{ include "moeserve.tlsSecret" $ | quote }}}
{{- end }}
