# Two copies of 654 GB of experts on sixteen 141 GB GPUs, on two nodes or more.
# Needs a ReadWriteMany claim named models, and the Prometheus operator.
model: deepseek-ai/DeepSeek-V3
shards: 16
copies: 2
shard:
  maxPerNode: 8
cache:
  volume:
    persistentVolumeClaim: {claimName: models}
serviceMonitor:
  enabled: true
