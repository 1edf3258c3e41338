"""Reading both forms of a WUSH state dict, and completing them from the base model."""

from dataclasses import replace
from typing import Any

from weighbridge.families import family_of
from weighbridge.families.sizes import Sizes
from weighbridge.formats.adapter import ReadOptions
from weighbridge.formats.common.base_model import adopt_base, check_base, note_missing_base
from weighbridge.formats.common.experts import split_like
from weighbridge.formats.common.reading import Module, Reader
from weighbridge.formats.common.settings import Settings
from weighbridge.formats.nvfp4.tensors import read_weight
from weighbridge.ir.checkpoint import Checkpoint, text_config
from weighbridge.ir.findings import Finding, UnsupportedError
from weighbridge.ir.tensor import InMemory, Tensor, constant
from weighbridge.ir.weight import Weight
from weighbridge.storage.source import Source

_RECORD_KEYS = ("e2m1", "scale_quant", "global_scale", "transform")
# GPTQ under a WUSH transform reaches 0.22 on the test models; an unrelated matrix gives 1.4.
_PLAUSIBLE_ERROR = 0.6


def read_state_dict(source: Source, options: ReadOptions, format_name: str) -> Checkpoint:
    is_dict = source.package is not None
    if source.package is not None:
        source = replace(source, tensors=_record_tensors(source, source.package))
    reader = Reader(source, format_name)

    def read_module(module: Module) -> Weight:
        return read_weight(module, is_dict, source.headers_only)

    reader.read_modules(lambda parts: is_dict or "e2m1" in parts, read_module)
    checkpoint = reader.finish()
    own = list(checkpoint.weights)
    if is_dict and any(weight.scheme.is_nvfp4 for weight in checkpoint.weights.values()):
        message = "the dict holds no activation scale; it is taken to equal the weight's global scale"
        fix = "If the run calibrated activations (--activation_quantile), use its saved folder instead."
        checkpoint.notes.append(
            Finding("activation-scale-assumed", "info", message, source.origin.label, fix=fix)
        )
    base = options.open_base(None)
    if base is None:
        _note_what_is_lacking(checkpoint, is_dict)
        return checkpoint
    base = split_like(base, checkpoint)
    check_base(checkpoint, base, source, _PLAUSIBLE_ERROR)
    lacking = base.tensors.keys() - checkpoint.tensors.keys()
    dropped = [module for module in own if f"{module}.bias" in lacking]
    if is_dict or not checkpoint.config:
        adopt_base(checkpoint, base, source)
    elif dropped:
        checkpoint.base = base.origin
    for module in dropped:
        _supply_bias(checkpoint, module, base.effective_tensor(f"{module}.bias"), options.base_biases)
    return checkpoint


def _record_tensors(source: Source, package: dict[Any, Any]) -> dict[str, Tensor]:
    file = source.origin.label
    tensors: dict[str, Tensor] = {}
    for module, values in package.items():
        with source.surviving_damage():
            record = Settings(values, file, str(module))
            if unknown := [key for key in record.values if key not in _RECORD_KEYS and record.has(key)]:
                raise UnsupportedError(
                    f"{file}: {module}: the field {unknown[0]!r} is not part of a WUSH record, and may "
                    "change what the weights mean. Remove it if it does not."
                )
            parts = {key: record.values[key] for key in _RECORD_KEYS if record.has(key)}
            if not isinstance(parts.get("global_scale"), Tensor):
                parts["global_scale"] = InMemory("F32", [record.number("global_scale")])
            for key, value in parts.items():
                if not isinstance(value, Tensor):
                    raise record.invalid(f"{module}.{key} must be a tensor", value)
            tensors |= {f"{module}.{key}": tensor for key, tensor in parts.items()}
    return tensors


def _supply_bias(checkpoint: Checkpoint, module: str, bias: Tensor, restore: bool) -> None:
    name = f"{module}.bias"
    if restore:
        checkpoint.tensors[name] = bias
        checkpoint.altered[module] = "has the base model's bias, which WUSH's own layer drops"
        message = "WUSH drops biases; the base model's is restored, so this is not the layer that WUSH ran"
        fix = "For WUSH's bias-free model, add --no-base-biases."
        checkpoint.notes.append(Finding("bias-restored", "warning", message, tensor=name, fix=fix))
    else:
        # Other loaders expect the tensor wherever the architecture has a bias.
        checkpoint.tensors[name] = constant(bias.dtype, bias.shape, 0)
        message = "the bias is zero, as WUSH ran the layer; the base model has one"
        checkpoint.notes.append(Finding("bias-dropped", "warning", message, tensor=name))


def _note_what_is_lacking(checkpoint: Checkpoint, is_dict: bool) -> None:
    if is_dict:
        note_missing_base(checkpoint, "config, tokenizer, embeddings or norms")
    config = text_config(checkpoint.config)
    has_biases = any(config.get(key) for key in ("attention_bias", "mlp_bias", "qkv_bias"))
    family = family_of(checkpoint.config)
    sizes = Sizes(family.decoder, config)
    if has_biases or any(part and sizes.holds(part.bias) for part in map(family.part, checkpoint.weights)):
        message = "this architecture has biases, and WUSH drops those of the layers that it quantizes"
        fix = "To restore them, name the original model with --base."
        checkpoint.notes.append(Finding("bias-dropped", "warning", message, checkpoint.origin.label, fix=fix))
