"""Reading bitsandbytes checkpoints: NF4, FP4 and LLM.int8."""

from dataclasses import dataclass
from functools import partial

from weighbridge.formats.adapter import Adapter, ReadOptions
from weighbridge.formats.bitsandbytes.four_bits import FourBitReader
from weighbridge.formats.common.reading import FLOATS, Module, Reader
from weighbridge.formats.common.settings import KnownKeys, Settings, find_quantization
from weighbridge.formats.common.skip_lists import all_but_skipped
from weighbridge.ir.checkpoint import Checkpoint, Dialect
from weighbridge.ir.findings import UnsupportedError
from weighbridge.ir.scheme import INT8_DYNAMIC, WHOLE, Scheme, integer
from weighbridge.ir.tensor import InMemory, Tensor
from weighbridge.ir.weight import Codes, Factor, Packing, Weight
from weighbridge.storage.source import Source

# `SCB` is a row's largest magnitude, which has the code 127.
_PEAK_TO_STEP = Factor(InMemory("F32", [1 / 127]), applied_last=True)
_THRESHOLD, _USUAL_THRESHOLD = "llm_int8_threshold", 6.0
SKIPPED = "llm_int8_skip_modules"
# A list of Linears in place of the stack, which only Unsloth's patched class builds.
_UNSLOTH_EXPERTS = ".experts.gate_up_projs."


@dataclass(frozen=True, slots=True)
class _Int8Dialect(Dialect):
    threshold: float

    def activation_settings(self) -> dict[str, float]:
        return {_THRESHOLD: self.threshold}


class BitsAndBytes(Adapter):
    name = "bitsandbytes"
    summary = "NF4, FP4 and LLM.int8, as transformers saves them"
    methods = ("bitsandbytes", "bitsandbytes_4bit", "bitsandbytes_8bit")
    # Every key is always written, whichever width it is for.
    known_keys = KnownKeys(
        """load_in_4bit load_in_8bit _load_in_4bit _load_in_8bit bnb_4bit_quant_type bnb_4bit_use_double_quant
        bnb_4bit_quant_storage bnb_4bit_compute_dtype llm_int8_threshold llm_int8_skip_modules
        llm_int8_enable_fp32_cpu_offload llm_int8_has_fp16_weight"""
    )
    writable = False
    turns_conv1d = True

    def recognizes(self, settings: Settings) -> bool:
        return settings.has("load_in_4bit") or settings.has("load_in_8bit")

    def read(self, source: Source, options: ReadOptions) -> Checkpoint:
        settings = find_quantization(source.config, source.config_file)
        assert settings is not None
        if name := next((name for name in source.tensors if _UNSLOTH_EXPERTS in name), None):
            raise UnsupportedError(
                f"{source.tensors[name].file}: {name}: Unsloth's own layout of gpt-oss is not supported. "
                "Merge the model to 16 bits with Unsloth, and convert that."
            )
        reader = Reader(source, self.name)
        _gather_parts(reader)
        reader.read_modules(_is_four_bits, FourBitReader(source.headers_only))
        four_bits = set(reader.weights)
        threshold = settings.number(_THRESHOLD, _USUAL_THRESHOLD)
        has_outliers = threshold > 0
        reader.read_modules(_is_int8, partial(_read_int8, has_outliers, source.headers_only))
        eight_bits = reader.weights.keys() - four_bits
        if eight_bits and has_outliers:
            message = "LLM.int8 rounds all but the outliers of its inputs; it is read with 16-bit activations"
            reader.note("outlier-rule-dropped", "info", message, None, None)
        for key, modules in (("load_in_4bit", four_bits), ("load_in_8bit", eight_bits)):
            if modules and not settings.flag(key, settings.flag(f"_{key}", False)):
                message = f"the layer is stored as under {key}, which the config does not set"
                reader.note("config-conflict", "error", message, min(modules), f"Set {key} to true.")
        checkpoint = reader.finish(all_but_skipped(reader, settings.names(SKIPPED)), f"Correct {SKIPPED}.")
        checkpoint.dialect = _Int8Dialect(threshold) if eight_bits else None
        return checkpoint


def _gather_parts(reader: Reader) -> None:
    """Names such as `up_proj.weight.absmax` go on after the weight's, and belong to its module."""
    for name, parts in list(reader.modules.items()):
        owner = name.removesuffix(".quant_state")
        if owner == name and "absmax" not in parts and "quant_map" not in parts:
            continue
        module, _, leaf = owner.rpartition(".")
        if leaf != "weight":
            raise UnsupportedError(
                f"{next(iter(parts.values())).file}: {owner}: bitsandbytes is supported in Linear layers "
                "only. Dequantize the model with its own library, save it, and convert that."
            )
        del reader.modules[name]
        reader.modules[module] |= {f"{name[len(module) + 1 :]}.{part}": t for part, t in parts.items()}


def _is_four_bits(parts: dict[str, Tensor]) -> bool:
    return any(part.startswith("weight.") for part in parts)


def _is_int8(parts: dict[str, Tensor]) -> bool:
    return "SCB" in parts or ("weight" in parts and parts["weight"].dtype == "I8")


def _read_int8(has_outliers: bool, headers_only: bool, module: Module) -> Weight:
    stored = module.take_matrix("weight", ("I8",))
    rows, columns = stored.shape
    peaks = module.take("SCB", FLOATS, (rows,))
    if "weight_format" in module.tensors:
        tiling = module.take("weight_format", ("U8", "I8", "I32", "I64"), (1,))
        if not headers_only and tiling.read().any():
            raise UnsupportedError(
                f"{stored.file}: {module.name}: weight_format {tiling.read()[0]} is a GPU tiling that "
                "bitsandbytes itself no longer reads. Quantize the original model again."
            )
    inputs = None if has_outliers else INT8_DYNAMIC
    return Weight(
        module.name,
        (rows, columns),
        Scheme(integer(8), 1, WHOLE, peaks.dtype, global_scale="tensor", activations=inputs),
        Codes(stored, Packing.SIGNED_BYTES, 8, rows, columns),
        peaks.reshape(rows, 1),
        global_scale=_PEAK_TO_STEP,
    )


ADAPTER = BitsAndBytes()
