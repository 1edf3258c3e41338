"""The keys of ModelOpt's config, and of `hf_quant_config.json`."""

from weighbridge.formats.common.settings import KnownKeys

_ARGUMENTS = KnownKeys("num_bits type dynamic strategy group_size block_structure symmetric=true")
_ALGORITHM = KnownKeys("quant_algo group_size pre_quant_scale has_zero_point=false lora_rank")
_NATIVE_FP8 = KnownKeys("activation_scheme=dynamic fmt=e4m3 scale_fmt weight_block_size moe_quant_algo")
_CONFIG = (
    KnownKeys(
        """ignore exclude_modules producer quant_library config_groups.*.targets kv_cache_quant_algo
        kv_cache_quantized_layers.*.quant_algo kv_cache_schema_version=1 kv_cache_deployment_supported"""
    )
    | _NATIVE_FP8
    | _ALGORITHM
    | _ALGORITHM.under("quantized_layers.*", "config_groups.*")
    | _ARGUMENTS.under("config_groups.*.weights", "config_groups.*.input_activations", "kv_cache_scheme")
)
KEYS = _CONFIG | _CONFIG.under("quantization")
