"""Plain torch for the small operators of vLLM's compiled extension: activations, rounding and routing.

No matrix product is among them. Those run in Humming, Triton or torch, on weights that vLLM itself prepared.
"""

import torch
from torch.nn import functional

_FP8_MAX = 448.0
_PINNED = []


def _gated(activation):
    def operator(out, both):
        gate, up = both.float().chunk(2, dim=-1)
        out.copy_(activation(gate) * up)

    return operator


def _silu_product(both):
    gate, up = both.float().chunk(2, dim=-1)
    return functional.silu(gate) * up


def _peak(values):
    return values.float().abs().amax(dim=-1, keepdim=True)


def static_scaled_fp8_quant(out, values, scale, group_shape=None):
    out[: len(values)] = (values.float() / scale).clamp(-_FP8_MAX, _FP8_MAX).to(out.dtype)


def dynamic_scaled_fp8_quant(out, values, scale):
    scale.copy_(_peak(values).max() / _FP8_MAX)
    static_scaled_fp8_quant(out, values, scale)


def dynamic_per_token_scaled_fp8_quant(out, values, scales, upper_bound):
    own = scales[: len(values)].copy_((_peak(values) / _FP8_MAX).clamp(min=1 / (512 * _FP8_MAX)))
    static_scaled_fp8_quant(out, values, own)


def per_token_group_fp8_quant(values, out, scales, size, least, lowest, highest, powers_of_two, *layout):
    groups = values.float().unflatten(-1, (-1, size))
    steps = _peak(groups).clamp(min=least) / highest
    if powers_of_two:
        steps = torch.exp2(torch.ceil(torch.log2(steps)))
    scales.copy_(steps.squeeze(-1))
    out.copy_((groups / steps).clamp(lowest, highest).reshape(values.shape))


def dynamic_scaled_int8_quant(out, values, scales, zero_points):
    assert zero_points is None
    steps = _peak(values).clamp(min=1e-20) / 127
    scales.copy_(steps.view_as(scales))
    out.copy_(torch.round(values.float() / steps))


def silu_and_mul_quant(out, both, scale):
    static_scaled_fp8_quant(out, _silu_product(both), scale)


def silu_and_mul_per_block_quant(out, both, scales, size, upper_bound, is_transposed):
    per_token_group_fp8_quant(_silu_product(both), out, scales, size, 1e-10, -_FP8_MAX, _FP8_MAX, False)


def hadacore_transform(values, inplace):
    size, result = values.shape[-1], values.float()
    for level in range(size.bit_length() - 1):
        first, second = result.reshape(-1, 2, 1 << level).unbind(1)
        result = torch.stack([first + second, first - second], dim=1)
    result = (result.reshape(values.shape) * size**-0.5).to(values.dtype)
    return values.copy_(result) if inplace else result


def get_cuda_view_from_cpu_tensor(host):
    """The GPU reaches pinned memory at the host's own address."""
    if not host.numel():
        return torch.empty_like(host, device="cuda")
    _PINNED.append(host := host if host.is_pinned() else host.pin_memory())
    memory = host.untyped_storage()
    shared = torch._C._construct_storage_from_data_pointer(
        memory.data_ptr(), torch.device("cuda", 0), len(memory)
    )
    view = torch.empty(0, dtype=host.dtype, device="cuda")
    return view.set_(shared, host.storage_offset(), host.shape, host.stride())


def _router(score):
    def operator(weights, experts, sources, logits, renormalizes, bias, *rest):
        scores = score(logits.float())
        ranked = scores if bias is None else scores + bias
        chosen = ranked.topk(experts.shape[-1]).indices
        shares = scores.take_along_dim(chosen, dim=-1)
        factor = next((value for value in rest if isinstance(value, float)), 1.0)
        experts.copy_(chosen)
        weights.copy_(factor * (shares / shares.sum(dim=-1, keepdim=True) if renormalizes else shares))

    return operator


def moe_sum(parts, out, *routing):
    out.copy_(parts.sum(dim=1, dtype=torch.float32))


def moe_align_block_size(chosen, experts, block, order, owners, total, expert_map=None, places=None):
    """Sorts the (token, choice) pairs by expert, and pads each expert's run to whole blocks."""
    assert expert_map is None
    flat, end = chosen.flatten(), 0
    order.fill_(len(flat))
    owners.fill_(-1)
    for expert in range(experts):
        pairs = torch.nonzero(flat == expert).flatten()
        blocks = -(-len(pairs) // block)
        order[end : end + len(pairs)] = pairs
        owners[end // block : end // block + blocks] = expert
        end += blocks * block
    total.fill_(end)
    if places is not None:
        is_routed = (flat >= 0) & (flat < experts)
        places.copy_(torch.arange(len(flat), device=flat.device).where(is_routed, -1).view_as(places))


def _unsupported(*arguments):
    return False


_PROBES = (
    "cutlass_scaled_mm_supports_fp8",
    "cutlass_scaled_mm_supports_block_fp8",
    "cutlass_scaled_mm_supports_fp4",
    "cutlass_group_gemm_supported",
    "mxfp4_experts_quant_supported",
)
_BY_OWN_NAME = (
    static_scaled_fp8_quant,
    dynamic_scaled_fp8_quant,
    dynamic_per_token_scaled_fp8_quant,
    per_token_group_fp8_quant,
    dynamic_scaled_int8_quant,
    silu_and_mul_quant,
    silu_and_mul_per_block_quant,
    get_cuda_view_from_cpu_tensor,
)


def _register(library, operators):
    for name, operator in operators.items():
        operator.default = operator
        setattr(library, name, operator)


def install():
    _register(torch.ops._C, {operator.__name__: operator for operator in _BY_OWN_NAME})
    _register(torch.ops._C, dict.fromkeys(_PROBES, _unsupported))
    gated = {
        "silu_and_mul": functional.silu,
        "gelu_and_mul": functional.gelu,
        "gelu_tanh_and_mul": lambda gate: functional.gelu(gate, approximate="tanh"),
    }
    _register(torch.ops._C, {name: _gated(activation) for name, activation in gated.items()})
    routing = {
        "topk_softmax": _router(lambda logits: logits.softmax(dim=-1)),
        "topk_sigmoid": _router(torch.sigmoid),
        "moe_sum": moe_sum,
        "moe_align_block_size": moe_align_block_size,
        "moe_permute_unpermute_supported": _unsupported,
    }
    _register(torch.ops._moe_C, routing)
    # This import would try to register a shape function for the next operator, if it were there already.
    import vllm._custom_ops  # noqa: F401

    _register(torch.ops._C, {"hadacore_transform": hadacore_transform})
