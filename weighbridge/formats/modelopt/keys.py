"""The keys of ModelOpt's config, and of `hf_quant_config.json`."""

from weighbridge.formats.common.settings import KnownKeys

_ARGUMENTS = KnownKeys("num_bits type dynamic strategy group_size block_structure symmetric=true")
_CONFIG = KnownKeys(
    """quant_algo group_size ignore exclude_modules kv_cache_quant_algo pre_quant_scale
        has_zero_point=false producer quant_library config_groups.*.targets"""
) | _ARGUMENTS.under("config_groups.*.weights", "config_groups.*.input_activations", "kv_cache_scheme")
KEYS = _CONFIG | _CONFIG.under("quantization")
