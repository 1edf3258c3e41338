"""GPTQ checkpoints, as GPTQModel and AutoGPTQ write them."""
