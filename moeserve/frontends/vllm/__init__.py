"""The vLLM plugin: with `MOESERVE_ADDRESS` set, routed experts run in the pool."""
