"""A GGUF file's tensors, as the Hugging Face checkpoint of the same model has them."""

import re
from collections import Counter
from dataclasses import replace

from weighbridge.families import family_of
from weighbridge.formats.gguf import rope
from weighbridge.formats.gguf.config import HEAD_DIM, Effect
from weighbridge.formats.gguf.decoding import read_weight
from weighbridge.ir.checkpoint import Checkpoint
from weighbridge.ir.dtypes import CONFIG_NAMES
from weighbridge.ir.findings import CheckpointError, UnsupportedError, damaged
from weighbridge.ir.rotary_rows import ReorderedHeads
from weighbridge.ir.scheme import NVFP4_ACTIVATIONS
from weighbridge.ir.shifted import Unshifted
from weighbridge.ir.tensor import Tensor
from weighbridge.ir.weight import Factor, StaticScale, Weight
from weighbridge.storage.containers.gguf import GgufFile
from weighbridge.storage.source import Source

# These are bare parameters in transformers, and not the weights of modules.
BARE = ("attn_sinks",)
# GGUF keeps these matrices of one row as vectors.
ONE_ROW = ("ffn_gate_inp_shexp",)
ROUTERS = ("ffn_gate_inp", *ONE_ROW)
_NAME = re.compile(r"(?:blk\.(0|[1-9]\d{0,5})\.)?(\w+)\.(weight|bias|scale|input_scale)", re.ASCII)


def model_dtype(content: GgufFile, effect: Effect) -> str:
    """That of the dense matrices. Without any, float16 holds the scales exactly, but Gemma overflows it."""
    sizes: Counter[str] = Counter()
    for name, tensor in content.tensors.items():
        is_matrix = len(tensor.shape) > 1 and name.endswith(".weight") and name.split(".")[-2] not in ROUTERS
        if is_matrix and tensor.dtype in CONFIG_NAMES:
            sizes[tensor.dtype] += tensor.size
    is_gemma = family_of({"model_type": effect.entry.model_type}).norm_offset("model.norm.weight")
    return max(sizes, key=sizes.__getitem__, default="BF16" if is_gemma else "F16")


def read_tensors(checkpoint: Checkpoint, source: Source, content: GgufFile, effect: Effect) -> None:
    """Fills `checkpoint`, with a module for each expert."""
    groups: dict[tuple[str | None, str], dict[str, str]] = {}
    for name in content.tensors:
        if name in rope.TENSORS:
            continue
        match = _NAME.fullmatch(name)
        if match is None or match[2] not in (effect.entry.layer if match[1] else effect.entry.names):
            raise _unknown(content, name, effect)
        groups.setdefault((match[1], match[2]), {})[match[3]] = name
    for (layer, kind), names in groups.items():
        module = f"model.layers.{layer}.{effect.entry.layer[kind]}" if layer else effect.entry.names[kind]
        with source.surviving_damage():
            _read_group(checkpoint, content, effect, kind, module, names)


def _read_group(
    checkpoint: Checkpoint, content: GgufFile, effect: Effect, kind: str, module: str, names: dict[str, str]
) -> None:
    """`names` are those of one tensor's weight, bias and scales."""
    encoding = content.encodings.get(names.get("weight", ""))
    for part, name in names.items():
        if (part != "weight" and name in content.encodings) or ("scale" in part and encoding is None):
            raise _unknown(content, name, effect)
        if part == "input_scale" and encoding != "NVFP4":
            raise _unknown(content, name, effect)
    parts = {part: content.tensors[name] for part, name in names.items()}
    count = effect.experts if "#" in module else 1
    for part, tensor in parts.items():
        if "scale" in part and (tensor.dtype, tensor.size) != ("F32", count):
            raise _misshapen(content, names[part], f"F32 [{count}]")
        if "scale" in part:
            parts[part] = tensor.reshape(count)
        elif "#" in module:
            if (tensor.shape[0], len(tensor.shape)) != (count, 3 if part == "weight" else 2):
                raise _misshapen(content, names[part], f"one {part} for each of {count} experts")
        elif part == "weight" and kind in ONE_ROW and len(tensor.shape) == 1:
            parts[part] = tensor.reshape(1, tensor.size)
        elif part == "weight" and encoding and len(tensor.shape) != 2:
            raise _misshapen(content, names[part], "a matrix")
        elif kind in effect.entry.pairs_rotary_rows:
            head_rows = effect.settings[HEAD_DIM]
            if head_rows % 2 or tensor.shape[0] % head_rows:
                raise _misshapen(content, names[part], f"whole heads of {head_rows} rows, in pairs")
            parts[part] = ReorderedHeads(tensor, head_rows, to_pairs=False)
    if "#" not in module:
        _add(checkpoint, module, kind, parts, encoding)
        return
    for expert in range(count):
        own = {p: t.slice_rows(expert, expert + 1).reshape(*t.shape[1:] or (1,)) for p, t in parts.items()}
        _add(checkpoint, module.replace("#", str(expert)), kind, own, encoding)


def _add(
    checkpoint: Checkpoint, module: str, kind: str, parts: dict[str, Tensor], encoding: str | None
) -> None:
    if "bias" in parts:
        checkpoint.tensors[f"{module}.bias"] = parts["bias"]
    if encoding:
        checkpoint.weights[module] = _with_scales(read_weight(module, parts["weight"], encoding), parts)
    elif "weight" in parts:
        name = module if kind in BARE else f"{module}.weight"
        offset = family_of(checkpoint.config).norm_offset(name) if kind.endswith("norm") else None
        checkpoint.tensors[name] = Unshifted(parts["weight"], offset) if offset else parts["weight"]


def _with_scales(weight: Weight, parts: dict[str, Tensor]) -> Weight:
    if "scale" in parts:
        scheme = replace(weight.scheme, global_scale="tensor")
        weight = replace(weight, scheme=scheme, global_scale=Factor(parts["scale"]))
    if "input_scale" in parts:
        scheme = replace(weight.scheme, activations=NVFP4_ACTIVATIONS)
        weight = replace(weight, scheme=scheme, input_scale=StaticScale(Factor(parts["input_scale"])))
    return weight


def _unknown(content: GgufFile, name: str, effect: Effect) -> UnsupportedError:
    return UnsupportedError(
        f"{content.tensors[name].file}: {name}: the {effect.entry.architecture} models that Weighbridge "
        "knows have no such tensor, so it cannot tell how the tensor acts"
    )


def _misshapen(content: GgufFile, name: str, expected: str) -> CheckpointError:
    return damaged(
        "tensor-shape",
        "the tensor does not fit the file's keys",
        file=content.tensors[name].file,
        tensor=name,
        expected=expected,
        found=list(content.shape_of(name)),
        fix="Convert the model again.",
    )
