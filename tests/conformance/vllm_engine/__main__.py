"""Runs the script that its arguments name, where vLLM's engine works without its compiled extension.

The serve check is given a shell script that calls this, as its --runtime-path. vLLM's config, loader,
post-processing, scheduler and attention are its own. Marlin, Machete, CUTLASS and FlashInfer are turned off,
so it goes on to the next kernel in its own order.
"""

import ipaddress
import os
import re
import runpy
import sys
from unittest.mock import MagicMock

import torch

from tests.conformance.absent import stand_in_for
from tests.conformance.vllm_engine import operators

_ABSENT = (
    *("vllm._C_stable_libtorch", "vllm._moe_C_stable_libtorch", "xgrammar", "llguidance"),
    *("vllm.vllm_flash_attn._vllm_fa2_C", "vllm.vllm_flash_attn._vllm_fa3_C"),
)
_COMPILED_KERNELS = re.compile(
    r"(Batched)?(Marlin|Machete|Cutlass|Exllama|Conch|FlashInfer|DeepGemm|TritonW4A16)"
)
_VARIABLES = {
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_USE_DEEP_GEMM": "0",
    "VLLM_USE_FUSED_MOE_GROUPED_TOPK": "0",
    "VLLM_DISABLE_SHARED_EXPERTS_STREAM": "1",
    "VLLM_MLA_DISABLE": "1",
    "VLLM_PLUGINS": "",
    "TORCHDYNAMO_DISABLE": "1",
}
_BATCH_TOKENS = 64
_NORMS_AND_ROTATIONS = ("rms_norm", "fused_add_rms_norm", "rotary_embedding", "rotary_embedding_query_only")
_SETTINGS = {
    "attention_backend": "TRITON_ATTN",
    "additional_config": {"gdn_prefill_backend": "triton"},
    "async_scheduling": False,
    "compilation_config": {"mode": 0, "custom_ops": ["none"]},
    "kernel_config": {
        "ir_op_priority": {name: ["native"] for name in _NORMS_AND_ROTATIONS},
        "enable_flashinfer_autotune": False,
        "enable_cutedsl_warmup": False,
        "enable_jit_warmup": False,
    },
    "max_num_batched_tokens": _BATCH_TOKENS,
    # Many engines share the GPU.
    "gpu_memory_utilization": 0.02,
    "kv_cache_memory_bytes": 128 << 20,
}


def _turn_off_compiled_kernels():
    from vllm.model_executor.kernels import linear
    from vllm.model_executor.layers.fused_moe.experts import cutlass_moe, marlin_moe
    from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear

    names = (name for name in dir(linear) if _COMPILED_KERNELS.match(name) and "Kernel" in name)
    # Humming would stand in for CUTLASS on block FP8, and unlike it or Triton has no partial blocks.
    os.environ["VLLM_DISABLED_KERNELS"] = ",".join([*names, "HummingFP8ScaledMMLinearKernel"])
    for name, kind in (vars(marlin_moe) | vars(cutlass_moe)).items():
        if isinstance(kind, type) and _COMPILED_KERNELS.match(name):
            kind._supports_current_device = staticmethod(lambda: False)
    route = GateLinear.forward

    def route_with_torch(gate, *arguments, **keywords):
        for name in vars(gate):
            if name.startswith("allow_"):
                setattr(gate, name, False)
        return route(gate, *arguments, **keywords)

    GateLinear.forward = route_with_torch
    GateLinear._register_sm90_bf16x3_warmup = GateLinear._register_ll_fp32w_warmup = MagicMock()


def _compile_less():
    """Humming and the warm-ups would compile a kernel for every batch size."""
    from humming import tune
    from vllm.v1.worker import gpu_worker

    gpu_worker.kernel_warmup = gpu_worker.warmup_kernels = MagicMock()
    choose = tune._get_heuristics_config

    def choose_one(*arguments, **keywords):
        choices = choose(*arguments, **keywords)
        if isinstance(choices, dict):
            return choices
        return [[0, 1 << 30, config] for above, most, config in choices if above < _BATCH_TOKENS <= most]

    tune._get_heuristics_config = choose_one


def _adapt_engine():
    import psutil
    import vllm
    from vllm.model_executor.models import registry

    # vLLM inspects a model's class in a new process, which would have no stand-ins.
    registry._run_in_subprocess = lambda function: function()

    class Engine(vllm.LLM):
        def __init__(self, **settings):
            super().__init__(**settings | _SETTINGS)
            sockets = (each for each in psutil.Process().net_connections() if each.status == "LISTEN")
            addresses = [ipaddress.ip_address(each.laddr.ip) for each in sockets]
            assert all((getattr(each, "ipv4_mapped", None) or each).is_loopback for each in addresses), (
                addresses
            )

    vllm.LLM = Engine


def main():
    os.environ.update(_VARIABLES)
    stand_in_for(*_ABSENT)
    if not hasattr(torch.accelerator, "empty_host_cache"):
        torch.accelerator.empty_host_cache = MagicMock()
    import vllm.platforms  # noqa: F401

    operators.install()
    _turn_off_compiled_kernels()
    _compile_less()
    _adapt_engine()
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()
