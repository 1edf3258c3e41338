"""Real vLLM's load, on a CPU. This package runs in vLLM's own environment, and imports no Weighbridge.

The config, the choice of methods and kernels, the model classes and `load_weights` are vLLM's own.
What follows the load (repacking for a kernel, and the forward pass) needs a GPU and is not run.
"""

import os

# Before any import: vLLM otherwise reports usage, and finds its address by connecting to an outside one.
os.environ.update(
    VLLM_HOST_IP="127.0.0.1",
    VLLM_LOOPBACK_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    NCCL_SOCKET_IFNAME="lo",
    VLLM_NO_USAGE_STATS="1",
    DO_NOT_TRACK="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_OFFLINE="1",
    CUDA_VISIBLE_DEVICES="",
    TORCHDYNAMO_DISABLE="1",
    VLLM_PLUGINS="",
    VLLM_USE_DEEP_GEMM="0",
    VLLM_ALLOW_LONG_MAX_MODEL_LEN="1",
    VLLM_DISABLE_SHARED_EXPERTS_STREAM="1",
)
os.environ.setdefault("VLLM_LOGGING_LEVEL", "CRITICAL")
os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
