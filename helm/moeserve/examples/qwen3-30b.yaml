# 29 GB of experts on one GPU of 48 GB or more, and vLLM on another.
model: Qwen/Qwen3-30B-A3B-FP8
shards: 1
vllm:
  enabled: true
