"""The `quantization_config` of `fp8`, `mxfp8` and `fbgemm_fp8`, and the schemes that it stands for."""

from dataclasses import dataclass, replace

from weighbridge.formats.common.exclusions import dense_names
from weighbridge.formats.common.gptq_keys import TOOL_RECORDS
from weighbridge.formats.common.settings import KnownKeys, Settings
from weighbridge.formats.fp8.dialect import CAP, FBGEMM, MXFP8, Fp8Dialect
from weighbridge.ir.checkpoint import Checkpoint, Json
from weighbridge.ir.findings import UnsupportedError
from weighbridge.ir.scheme import FP8, FP8_DYNAMIC, FP8_STATIC, MXFP4_ACTIVATIONS, Activations, Scheme
from weighbridge.kernels.scales import are_powers_of_two

# auto-round repeats the scheme in its own words, which no loader of this format reads.
_AUTO_ROUND = TOOL_RECORDS | KnownKeys(
    """bits=8 data_type=fp sym=true group_size act_bits=8 act_data_type=fp act_sym=true act_group_size
    act_dynamic packing_format=fp8 extra_config"""
)
KEYS = _AUTO_ROUND | KnownKeys(
    """activation_scheme weight_block_size scale_fmt expert_dtype modules_to_not_convert ignored_layers
    modules_to_convert kv_cache_scheme activation_scale_ub dequantize fmt=e4m3 fmt=float8_e4m3fn
    store_dtype=mxfp4 store_dtype=fp8 mxfp4_block_size=32 weight_per_tensor act_per_tensor=false
    is_checkpoint_fp8_serialized=true"""
)
# What transformers assumes where the config has no such key.
USUAL_BLOCK = (128, 128)
_MX_BLOCK = (1, 32)


@dataclass(frozen=True, slots=True)
class Config:
    method: str
    is_static: bool
    block: tuple[int, int] | None
    # Whether `weight_block_size` is absent, rather than null. Loaders disagree on what that means.
    block_is_unsaid: bool
    promises_powers_of_two: bool
    has_kv_cache: bool
    skipped: tuple[str, ...]
    activation_cap: float | None
    has_store_dtype: bool


def read_config(settings: Settings) -> Config:
    method = settings.text("quant_method")
    if settings.has("moe_quant_algo"):
        raise UnsupportedError(
            f"{settings.file}: {method} with experts in {settings.text('moe_quant_algo').upper()[:80]} "
            "(moe_quant_algo) is not supported. Weighbridge reads FP8 and MXFP4 experts."
        )
    is_static = settings.text("activation_scheme", "dynamic", ("dynamic", "static")) == "static"
    block = _block(settings) or (_MX_BLOCK if method == MXFP8 else None)
    if method == MXFP8 and block != _MX_BLOCK:
        raise settings.invalid(f"{settings.where}.weight_block_size must be [1, 32] in mxfp8", block)
    cap = settings.number(CAP) if method == FBGEMM else None
    if cap is not None and cap <= 0:
        raise settings.invalid(f"{settings.where}.{CAP} must be positive", cap)
    return Config(
        method,
        is_static,
        block,
        "weight_block_size" not in settings.values,
        settings.text("scale_fmt", "float", ("float", "ue8m0")) == "ue8m0",
        settings.text("kv_cache_scheme", "none", ("static", "none")) == "static",
        (*settings.names("ignored_layers"), *settings.names("modules_to_not_convert")),
        cap,
        settings.text("store_dtype", "") == "mxfp4",
    )


def dynamic_activations(scheme: Scheme) -> Activations | None:
    """What `activation_scheme: dynamic` means for such weights. For MXFP4 experts the runtime chooses."""
    if scheme.element != FP8:
        return None
    if scheme.is_microscaled:
        return replace(MXFP4_ACTIVATIONS, element=FP8)
    return Activations(FP8, "group", scheme.cell_columns) if scheme.cell_columns else FP8_DYNAMIC


def write_config(checkpoint: Checkpoint, dialect: Fp8Dialect) -> Json:
    """The whole of `config.json`."""
    fp8 = [weight for weight in checkpoint.weights.values() if weight.scheme.element == FP8]
    scheme = fp8[0].scheme if fp8 else Scheme(FP8, *USUAL_BLOCK, "F32")
    skipped = list(dense_names(checkpoint))
    if scheme.granularity == "channel":
        section: Json = {"quant_method": FBGEMM, CAP: dialect.activation_cap}
        return checkpoint.config | {"quantization_config": section | {"modules_to_not_convert": skipped}}
    section = {
        "quant_method": MXFP8 if scheme.is_microscaled else "fp8",
        "fmt": "e4m3",
        "activation_scheme": "static" if scheme.activations == FP8_STATIC else "dynamic",
        "weight_block_size": [scheme.cell_rows, scheme.cell_columns] if scheme.cell_columns else None,
    }
    outer: Json = {}
    has_fp4 = len(fp8) < len(checkpoint.weights)
    if has_fp4 and dialect.fp4_experts:
        section |= [dialect.fp4_experts.setting]
    elif dialect.repeats_expert_dtype:
        section["expert_dtype"] = "fp8"
    if dialect.repeats_expert_dtype:
        outer["expert_dtype"] = "fp4" if has_fp4 else "fp8"
    is_promised = dialect.promises_powers_of_two or has_fp4 or scheme.scale_dtype == "F8_E8M0"
    if is_promised and scheme.cell_columns and all(are_powers_of_two(weight.scales) for weight in fp8):
        section["scale_fmt"] = "ue8m0"
    if checkpoint.kv_cache is not None:
        section["kv_cache_scheme"] = "static"
    # vLLM looks for the first key, and transformers for the second.
    section |= {"ignored_layers": skipped, "modules_to_not_convert": skipped}
    return checkpoint.config | outer | {"quantization_config": section}


def _block(settings: Settings) -> tuple[int, int] | None:
    sizes = settings.values.get("weight_block_size")
    if sizes is None:
        return None
    if not isinstance(sizes, list) or len(sizes) != 2:
        raise settings.invalid(f"{settings.where}.weight_block_size must be two whole numbers", sizes)
    block = Settings(
        dict(zip("01", sizes, strict=True)), settings.file, f"{settings.where}.weight_block_size"
    )
    return block.integer("0", least=1), block.integer("1", least=1)
