"""The keys of a compressed-tensors config."""

from weighbridge.formats.common.settings import KnownKeys

_ARGUMENTS = KnownKeys(
    """num_bits type symmetric strategy group_size block_structure dynamic actorder scale_dtype zp_dtype
    observer observer_kwargs"""
)
_GROUP = KnownKeys("targets format") | _ARGUMENTS.under("weights", "input_activations", "output_activations")
_TRANSFORM = KnownKeys(
    """type head_dim randomize requires_grad precision apply.location apply.inverse apply.targets
    apply.ignore"""
)
_SPARSITY = KnownKeys("format targets ignore global_sparsity sparsity_structure registry_requires_subclass")
_CONFIG = (
    KnownKeys(
        """format ignore quantization_status global_compression_ratio version provider
        run_compressed dequantize use_optimized_inference"""
    )
    | _GROUP.under("config_groups.*")
    | _ARGUMENTS.under("kv_cache_scheme")
    | _TRANSFORM.under("transform_config.config_groups.*")
    | _SPARSITY.under("sparsity_config", "moe_sparsity_config")
)
# Some releases of transformers save the config one level down.
KEYS = _CONFIG | _CONFIG.under("quantization_config")
