# Two copies of 227 GB of experts on eight 80 GB GPUs, on two nodes or more.
# Needs a ReadWriteMany claim named models, and the Prometheus operator.
model: Qwen/Qwen3-235B-A22B-FP8
shards: 8
copies: 2
shard:
  maxPerNode: 4
cache:
  volume:
    persistentVolumeClaim: {claimName: models}
serviceMonitor:
  enabled: true
