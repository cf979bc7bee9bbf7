# A Hugging Face name, or a folder under /cache. Required.
model: ""
# Pin a commit in production: a pool that starts later would otherwise get newer weights.
revision: ""
quant: auto
# One pod and one GPU each. `shards` and `routers` change in place; any other change to the pool
# starts a second pool and switches to it.
shards: 1
routers: 2
tp: 1
copies: 1
# cuda or cpu. There is no fallback from one to the other.
device: cuda
# Further settings of `moeserve serve`, by their Python names.
settings:
  # Seconds that a shard may wait for its pod: a node may have to start and pull the image.
  placement_timeout: 1800
  # Seconds that shards wait for a controller, which has to start again after the head pod.
  linger: 600

# Deletes the pool's pods and keeps everything else, for an upgrade without spare GPUs.
suspend: false

image:
  repository: moeserve
  tag: ""  # default: the chart's appVersion
  pullPolicy: IfNotPresent
  pullSecrets: []
  rayVersion: 2.61.0  # as in the image

# Mounted at /cache in every pod, for models and compiled kernels. Any volume source, such as
# {persistentVolumeClaim: {claimName: models}} (ReadWriteMany). Default: an emptyDir for each pod.
cache:
  volume: {}

huggingface:
  token: ""
  existingSecret: ""  # key: token

# Helm generates these once and keeps them across upgrades. Argo CD cannot: give it existing ones.
auth:
  existingSecret: ""  # keys: token, admin-token, redis-password
tls:
  existingSecret: ""  # keys: tls.crt, tls.key, ca.crt; valid for the DNS name moeserve
  extraDnsNames: []

service:
  type: ClusterIP
  port: 50051
  annotations: {}

# Ray Serve's own gRPC proxy, on port 9000 of the Service. It is slower, and has no TLS.
serveProxy:
  enabled: false

shard:
  resources:
    requests: {cpu: 4, memory: 16Gi}
    limits: {memory: 32Gi}
  # Ray's object store carries no tokens and no weights, so it can be small.
  objectStore: 256Mi
  gpuResource: nvidia.com/gpu
  runtimeClassName: ""
  # With copies > 1, the most shards on one Kubernetes node. Default: tp.
  maxPerNode: 0
  # The resource of an RDMA device plugin, such as rdma/ib. Each shard gets one.
  rdmaResource: ""
  nodeSelector: {}
  tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
  affinity: {}
  annotations: {}

router:
  resources:
    requests: {cpu: 2, memory: 4Gi}
    limits: {memory: 8Gi}
  objectStore: 256Mi
  nodeSelector: {}
  tolerations: []
  affinity: {}
  annotations: {}

head:
  resources:
    requests: {cpu: 1, memory: 4Gi}
    limits: {memory: 8Gi}
  objectStore: 256Mi
  nodeSelector: {}
  tolerations: []
  affinity: {}
  annotations: {}

# For every Ray pod.
env: []

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 1000
  runAsGroup: 1000
  fsGroup: 1000
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
securityContext:
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}

# Keeps Ray's state in Redis, so that shards and routers outlive the head pod.
faultTolerance:
  enabled: true
  redis:
    address: ""  # HOST:PORT of your own, with its password in auth.existingSecret
    image: redis:7.4
    resources:
      requests: {cpu: 100m, memory: 256Mi}
      limits: {memory: 1Gi}
    persistence:
      enabled: true
      size: 1Gi
      storageClassName: ""

disruptionBudget:
  enabled: true

# Lists of NetworkPolicy peers.
networkPolicy:
  enabled: true
  frontends:
    - podSelector:
        matchLabels: {moeserve/frontend: "true"}
  prometheus:
    - namespaceSelector: {}
      podSelector:
        matchLabels: {app.kubernetes.io/name: prometheus}
  operator:
    - namespaceSelector: {}
      podSelector:
        matchLabels: {app.kubernetes.io/component: kuberay-operator}

serviceMonitor:
  enabled: false
  interval: 15s
  labels: {}

# An OpenAI-compatible server that takes its experts from the pool, at NAME-vllm:8000.
vllm:
  enabled: false
  image:
    repository: moeserve-vllm
    tag: ""
  replicas: 1
  gpus: 1
  args: []
  env: []
  resources:
    requests: {cpu: 4, memory: 16Gi}
    limits: {memory: 64Gi}
  nodeSelector: {}
  tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
  affinity: {}
  annotations: {}
