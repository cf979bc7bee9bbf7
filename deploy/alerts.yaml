# Prometheus alert rules. One pool is one (namespace, job).
groups:
  - name: moeserve
    rules:
      - alert: MoeserveExpertsUncovered
        expr: max by (namespace, job) (moeserve_router_uncovered_experts) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.job }}: no shard serves {{ $value }} experts"
          description: Requests for them wait, then fail. `moeserve status` shows which shard is down.

      - alert: MoeserveNoRouter
        expr: >-
          max by (namespace, job) (max_over_time(moeserve_router_in_flight_limit[1h]))
          unless max by (namespace, job) (moeserve_router_in_flight_limit)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.job }}: no router reports"
          description: The pool had one in the last hour. New frontends cannot connect.

      - alert: MoeserveShardDown
        expr: min by (namespace, job, shard) (moeserve_router_shard_up) == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }}: shard {{ $labels.shard }} is down"
          description: Its experts have one copy fewer. It may have no GPU to go to, or fail to load.

      - alert: MoeserveRequestsFailing
        expr: >-
          sum by (namespace, job) (rate(moeserve_router_requests_total{
            code=~"UNAVAILABLE|DEADLINE_EXCEEDED|RESOURCE_EXHAUSTED|INTERNAL"}[5m]))
          / sum by (namespace, job) (rate(moeserve_router_requests_total[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.job }}: {{ $value | humanizePercentage }} of routed requests fail"
          description: Callers' own mistakes are not counted, and neither is the direct route.

      - alert: MoeserveFrequentFailovers
        expr: >-
          sum by (namespace, job) (rate(moeserve_router_failovers_total{cause=~"lost|silent"}[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }}: routers keep losing shards"
          description: A shard is crashing or pausing again and again, or the network drops packets.

      - alert: MoeserveShardOverloaded
        expr: rate(moeserve_shard_dropped_total{cause="overloaded"}[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }}: the shard at {{ $labels.instance }} refuses requests"
          description: Its queue is full. Try `moeserve rebalance`, or add shards.

      - alert: MoeserveGpuMemoryLow
        expr: >-
          moeserve_shard_memory_bytes{use="device_used"}
          / ignoring (use) moeserve_shard_memory_bytes{use="device_total"} > 0.995
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }}: the GPU of {{ $labels.instance }} is full"
          description: A shard takes its memory at the start, so look for another process on that GPU.

      - alert: MoeserveCompilingWhileServing
        expr: increase(moeserve_shard_compiles_after_ready_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }}: the shard at {{ $labels.instance }} compiled a kernel"
          description: Requests waited for it. Warming should cover every kernel, so please report this.
