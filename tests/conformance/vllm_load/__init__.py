"""Real vLLM's load, on a CPU. This package runs in vLLM's own environment, and imports no Weighbridge.

The config, the choice of methods and kernels, the model classes and `load_weights` are vLLM's own.
What follows the load (repacking for a kernel, and the forward pass) needs a GPU and is not run.
"""

import os

from tests.conformance.workers import stay_local

stay_local()
os.environ.update(
    VLLM_PLUGINS="",
    VLLM_USE_DEEP_GEMM="0",
    VLLM_ALLOW_LONG_MAX_MODEL_LEN="1",
    VLLM_DISABLE_SHARED_EXPERTS_STREAM="1",
)
os.environ.setdefault("VLLM_LOGGING_LEVEL", "CRITICAL")
