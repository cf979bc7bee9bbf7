# Two copies of 426 GB of experts on sixteen 80 GB GPUs, on two nodes or more.
# Needs a ReadWriteMany claim named models, and the Prometheus operator.
model: MiniMaxAI/MiniMax-M3-MXFP8
shards: 16
copies: 2
shard:
  maxPerNode: 8
cache:
  volume:
    persistentVolumeClaim: {claimName: models}
serviceMonitor:
  enabled: true
