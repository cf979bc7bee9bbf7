"""A whole model in vLLM with the pool, beside stock vLLM."""
