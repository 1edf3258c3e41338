"""The schemes and settings that vLLM has a method for, on some GPU."""

from collections.abc import Iterator
from dataclasses import replace

from weighbridge.formats.common.settings import find_quantization
from weighbridge.formats.gptq.config import Config
from weighbridge.ir.checkpoint import Checkpoint
from weighbridge.ir.findings import Finding
from weighbridge.ir.scheme import FP4, FP8, Activations, Scheme, integer
from weighbridge.ir.weight import Packing
from weighbridge.storage.source import Source

_INT4, _INT8 = integer(4), integer(8)
# Each with its other spellings.
_NEEDED_KEYS = {
    "gptq": (("bits",), ("group_size",), ("desc_act",), ("sym",)),
    "awq": (("bits", "w_bit"), ("group_size", "q_group_size"), ("zero_point",)),
}
_NO_METHOD = "the loader has no method for these weights with these activations"


def config_limits(source: Source, checkpoint: Checkpoint) -> Iterator[Finding]:
    """What vLLM refuses from the config alone, whatever the tensors hold."""
    cache = checkpoint.kv_cache.scheme if checkpoint.kv_cache else None
    is_held = cache and cache.element == FP8 and cache.symmetric and cache.granularity in ("tensor", "head")
    if checkpoint.format == "compressed-tensors" and cache and not is_held:
        message = "a quantized KV cache must be symmetric FP8, by tensor or by head"
        yield Finding("loader-limit", "warning", message, fix="Remove kv_cache_scheme from the config.")
    settings = find_quantization(source.config, source.config_file)
    for names in _NEEDED_KEYS.get(checkpoint.format, ()):
        if settings is not None and not any(name in settings.values for name in names):
            message = "the loader has no default for this key of the quantization config"
            fix = f"Add it, or rewrite the model: `weighbridge convert SRC DST --to {checkpoint.format}`."
            yield Finding("loader-limit", "warning", message, settings.file, names[0], fix=fix)
    if checkpoint.format != "gptq":
        return
    config = Config(replace(source, notes=[]))
    for module, weight in checkpoint.weights.items():
        declared, scheme = config.layer(module), weight.scheme
        # Headers cannot show that the columns are reordered, so there the declaration alone counts.
        is_reordered = scheme.reordered and not source.headers_only
        if (declared.desc_act and declared.cell_columns and not is_reordered) or not (
            declared.symmetric or scheme.zero
        ):
            message = "the loader refuses desc_act = true and sym = false, even where they change nothing"
            fix = "`weighbridge convert SRC DST --to gptq` declares only what the tensors need."
            yield Finding("loader-limit", "warning", message, tensor=module, fix=fix)


def compressed_tensors_limit(scheme: Scheme, packing: Packing, is_expert: bool) -> str | None:
    """Why vLLM cannot run a weight. Weight-only integers are judged with SGLang's."""
    inputs = scheme.activations
    if scheme.element.kind == "int":
        runs = inputs is None or _runs_integers(
            scheme, inputs, packing is not Packing.SIGNED_BYTES, is_expert
        )
    else:
        runs = _runs_floats(scheme, inputs, is_expert)
    return None if runs else f"{_NO_METHOD} in experts" if is_expert else _NO_METHOD


def _runs_floats(scheme: Scheme, inputs: Activations | None, is_expert: bool) -> bool:
    if scheme.is_nvfp4:
        return inputs is None or (inputs.element, inputs.group_size) == (FP4, 16)
    if scheme.is_microscaled:
        return scheme.element in (FP4, FP8) or (
            not is_expert and (inputs is None or (inputs.element, inputs.group_size) == (FP8, 32))
        )
    if scheme.element != FP8 or scheme.granularity == "group" or scheme.zero:
        return False
    if not is_expert:
        return True
    if inputs is None or inputs.element != FP8:
        return False
    cells = (scheme.granularity, inputs.granularity)
    return scheme.granularity == "block" or cells in (("tensor", "tensor"), ("channel", "token"))


def _runs_integers(scheme: Scheme, inputs: Activations, is_packed: bool, is_expert: bool) -> bool:
    by_row, by_token = scheme.cell_rows == 1, inputs.granularity == "token" and not inputs.static
    is_symmetric = scheme.zero is None
    if inputs.element.kind == "float":
        is_w4a8 = scheme.element == _INT4 and inputs.element == FP8 and scheme.granularity == "group"
        return is_w4a8 and by_token and is_symmetric and (is_expert or scheme.cell_columns == 128)
    if inputs.element == _INT8 and is_symmetric:
        if by_token and scheme.element == _INT4 and by_row:
            return True
        if is_expert:
            return by_token and scheme.element == _INT8 and scheme.granularity == "channel"
        is_static = inputs.static and inputs.granularity == "tensor"
        is_w8 = scheme.element == _INT8 and scheme.granularity in ("tensor", "channel") and not is_packed
        if (is_w8 and (by_token or is_static)) or (by_row and is_static and scheme.output_activations):
            return True
    is_dynamic = not inputs.static and inputs.symmetric and inputs.granularity in ("token", "group")
    return not is_expert and is_packed and by_row and is_dynamic and inputs.element in (_INT4, _INT8)
