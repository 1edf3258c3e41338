"""The checkpoint format of the Humming kernels, for vLLM and SGLang."""
