"""Makes vLLM believe that it has a given GPU, and pick kernels for it. Tensors stay on the CPU."""

from unittest.mock import MagicMock

import torch

from tests.conformance.absent import stand_in_for
from tests.conformance.workers import GPUS, always, pretend_to_humming

# What the compiled extension answers when asked for a kernel: the least capability that has it.
_CUTLASS_FROM = {
    "cutlass_scaled_mm_supports_fp8": 89,
    "cutlass_scaled_mm_supports_block_fp8": 90,
    "cutlass_group_gemm_supported": 90,
    "cutlass_scaled_mm_supports_fp4": 100,
    "mxfp4_experts_quant_supported": 100,
}
# Layers look these up as they are built, and call them only in a forward pass.
_FORWARD_OPS = """silu_and_mul mul_and_silu gelu_and_mul gelu_tanh_and_mul gelu_new gelu_fast gelu_quick
    fatrelu_and_mul silu_and_mul_with_clamp relu_squared swigluoai_and_mul rotary_embedding
    rms_norm fused_add_rms_norm"""


def pretend(gpu):
    name, capability, processors = GPUS[gpu]
    # transformers must decide that torchvision is absent before a stand-in for it appears.
    import transformers.image_utils
    import transformers.processing_utils  # noqa: F401

    stand_in_for(
        *("vllm._C_stable_libtorch", "vllm._moe_C_stable_libtorch", "humming.ops.bench"),
        "vllm.compilation.passes.pass_manager",
        *("vllm.vllm_flash_attn._vllm_fa2_C", "vllm.vllm_flash_attn._vllm_fa3_C"),
        *("xgrammar", "llguidance", "torchvision", "torchaudio", "torchcodec", "mistral_common"),
    )
    import vllm.platforms
    from vllm.platforms.cuda import NonNvmlCudaPlatform
    from vllm.platforms.interface import DeviceCapability

    major, minor = divmod(capability, 10)
    answers = {
        "get_device_capability": DeviceCapability(major, minor),
        "get_device_name": name,
        "get_device_total_memory": 80 << 30,
        "num_compute_units": processors,
        "device_count": 8,
        "is_pin_memory_available": False,
        "is_arch_support_pdl": False,
    }
    members = {method: staticmethod(always(answer)) for method, answer in answers.items()}
    on_cpu = {"device_type": "cpu", "dist_backend": "gloo", "dispatch_key": "CPU"}
    vllm.platforms._current_platform = type("Pretended", (NonNvmlCudaPlatform,), members | on_cpu)()
    pretend_to_humming(gpu)
    for op, least in _CUTLASS_FROM.items():
        setattr(torch.ops._C, op, always(capability >= least))
    for op in _FORWARD_OPS.split():
        setattr(torch.ops._C, op, MagicMock(side_effect=NotImplementedError(op)))
    torch.ops._moe_C.moe_permute_unpermute_supported = always(False)
    torch.cuda.Stream = torch.cuda.Event = MagicMock

    from vllm.model_executor.layers import sparse_attn_indexer
    from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
    from vllm.model_executor.models import registry
    from vllm.multimodal import MULTIMODAL_REGISTRY
    from vllm.transformers_utils import repo_utils
    from vllm.v1.attention.backend import AttentionBackend
    from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend

    # vLLM inspects a model class in a new process, which would lack all of the above.
    registry._run_in_subprocess = lambda inspect: inspect()
    # It waits two seconds before it tries a rejected config again.
    repo_utils.time = MagicMock()
    # Attention holds no quantized weights, and its kernels take none of a tiny model's head sizes.
    MLAPrefillBackend.validate_configuration = always([])
    AttentionBackend.supports_head_size = always(True)
    sparse_attn_indexer.has_deep_gemm = always(True)
    # Towers are built, but no image is ever prepared for them.
    MULTIMODAL_REGISTRY.get_processing_info = always(
        MagicMock(supported_mm_limits={"image": None}, get_mm_max_tokens_per_item=always(None))
    )
    # These compile the router's kernels ahead of time.
    GateLinear._register_sm90_bf16x3_warmup = GateLinear._register_ll_fp32w_warmup = always(None)
