# A small trained model on any cluster, without GPUs or volumes.
model: ibm-granite/granite-3.1-1b-a400m-instruct
device: cpu
shards: 2
routers: 1
shard:
  resources:
    requests: {cpu: 1, memory: 4Gi}
    limits: {memory: 8Gi}
router:
  resources:
    requests: {cpu: 500m, memory: 1Gi}
    limits: {memory: 4Gi}
head:
  resources:
    requests: {cpu: 500m, memory: 2Gi}
    limits: {memory: 4Gi}
faultTolerance:
  redis:
    persistence: {enabled: false}
