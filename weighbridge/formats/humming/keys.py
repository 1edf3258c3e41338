"""The keys of Humming's config."""

from weighbridge.formats.common.settings import KnownKeys

_LAYER = KnownKeys(
    """b_dtype weight_dtype dtype weight_scale_group_size group_size weight_scale_group_size_n
    group_size_n weight_scale_type scale_type bs_dtype weight_scale_dtype scale_dtype weight_scale_2_type
    scale_2_type has_zero_point is_fp_zero_point hadamard_block_size a_dtype input_dtype
    input_scale_group_size input_scale_dtype input_quant_mode quant_mode quantization_mode"""
)
# GSQ's converter leaves these behind from its compressed-tensors source, and Humming ignores them.
_LEFT_BEHIND = KnownKeys(
    """format quantization_status global_compression_ratio version config_groups.*.targets
    config_groups.*.format"""
) | (
    _LAYER
    | KnownKeys("num_bits type symmetric strategy dynamic=false actorder zp_dtype observer observer_kwargs")
).under("config_groups.*.weights")
KEYS = (
    KnownKeys("ignored_layers ignore modules_to_not_convert")
    | _LAYER
    | _LAYER.under("dynamic.*")
    | _LEFT_BEHIND
)
