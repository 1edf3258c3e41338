"""The compressed-tensors format of llm-compressor, transformers and vLLM."""
