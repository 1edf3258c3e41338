"""Real vLLM's engine, on a GPU. This package runs in vLLM's own environment."""
