"""From a checkpoint to the tensors and the config that mlx-lm loads."""

from collections import Counter, defaultdict
from dataclasses import replace
from functools import partial

import numpy as np

from weighbridge.families import family_of
from weighbridge.families.mlx import MlxEntry
from weighbridge.formats.common.base_model import embedding_name, untied
from weighbridge.formats.common.experts import dense_stacks, split_stacks
from weighbridge.formats.common.stacked_codes import with_members_apart
from weighbridge.formats.mlx import conventions
from weighbridge.formats.mlx.model_settings import spelled
from weighbridge.formats.mlx.modes import KEY, Mode
from weighbridge.formats.mlx.places import COMPUTED
from weighbridge.formats.mlx.reading import stored_module
from weighbridge.ir.checkpoint import Checkpoint, Json
from weighbridge.ir.dtypes import MANTISSA_BITS, Array
from weighbridge.ir.findings import RefusedError
from weighbridge.ir.name_order import natural_key
from weighbridge.ir.rearranged import Concatenated
from weighbridge.ir.shifted import shifted
from weighbridge.ir.tensor import Computed, Tensor, cast
from weighbridge.ir.weight import Weight
from weighbridge.kernels.codes import as_stream


def lay_out(checkpoint: Checkpoint, entry: MlxEntry, dtype: str) -> tuple[dict[str, Tensor], Json]:
    model = with_members_apart(split_stacks(checkpoint, dense_stacks(checkpoint)))
    model = _with_one_head(model, entry)
    family, tensors = family_of(model.config), {}
    for name, tensor in model.tensors.items():
        if offset := conventions.norm_shift(entry, family, name, tensor):
            tensors[name] = cast(shifted(tensor, offset), dtype)
        elif not name.endswith(COMPUTED):
            tensors[name] = conventions.turned(entry, name, tensor)
    for module, weight in model.weights.items():
        tensors |= {f"{module}.{part}": tensor for part, tensor in _parts(weight).items()}
    config = spelled(model.config, entry)
    if model.weights:
        config |= dict.fromkeys((KEY, "quantization_config"), _section(model, entry))
    return {entry.stored_name(name): tensor for name, tensor in _stacked(tensors, entry).items()}, config


def _with_one_head(model: Checkpoint, entry: MlxEntry) -> Checkpoint:
    """The loader takes a tied head from the embedding, and stops at a tensor for which it has no place."""
    family = family_of(model.config)
    modules = (*model.weights, *(name.removesuffix(".weight") for name in model.tensors))
    head = next(filter(family.is_head, modules), None)
    if head is None or not family.ties_head:
        if entry.head == "tied" and head is not None:
            raise RefusedError(f"{head}: mlx-lm ties the head of a {entry.model_type} model to its embedding")
        return model
    is_dense_copy = head not in model.weights and embedding_name(model) in model.tensors
    if is_dense_copy or entry.head == "tied":
        # The read-back fails if the head was no copy after all.
        weights = {module: weight for module, weight in model.weights.items() if module != head}
        tensors = {name: tensor for name, tensor in model.tensors.items() if name != f"{head}.weight"}
        return replace(model, weights=weights, tensors=tensors)
    return replace(model, config=untied(model.config))


def _parts(weight: Weight) -> dict[str, Tensor]:
    scales, element = weight.scales, weight.scheme.element
    words = as_stream(weight.codes, "U32", weight.codes.stream_bytes // 4)
    if element.kind == "float":
        return {"weight": words, "scales": scales.view("U8")}
    centers = weight.centers or Computed(scales.dtype, scales.shape, partial(_centers, scales, element.bits))
    return {"weight": words, "scales": scales, "biases": centers}


def _centers(scales: Tensor, bits: int, start: int, stop: int) -> Array:
    """Minus the midpoint times each scale. For normal numbers that changes only the sign and the exponent."""
    values = scales.read_rows(start, stop)
    unsigned, mantissa_bits = np.dtype(f"u{values.itemsize}").type, MANTISSA_BITS[scales.dtype]
    sign, unit = 1 << (8 * values.itemsize - 1), 1 << mantissa_bits
    patterns = values.view(unsigned)
    magnitudes = patterns & unsigned(sign - 1)
    if magnitudes.min() >= unit and magnitudes.max() < sign - bits * unit:
        return np.asarray(patterns + unsigned(sign + (bits - 1) * unit)).view(values.dtype)
    with np.errstate(all="ignore"):
        return np.asarray(values.astype(np.float32) * -(1 << (bits - 1))).astype(values.dtype)


def _stacked(tensors: dict[str, Tensor], entry: MlxEntry) -> dict[str, Tensor]:
    result: dict[str, Tensor] = {}
    stacks: dict[str, dict[int, Tensor]] = defaultdict(dict)
    counts: Counter[str] = Counter()
    for name, tensor in tensors.items():
        module, _, part = name.rpartition(".")
        if not entry.is_skipped(name) and (place := entry.stack_of(module)):
            stacks[f"{place[0]}.{part}"][place[1]] = tensor
            counts[place[0]] = max(counts[place[0]], place[1] + 1)
        else:
            result[name] = tensor
    for name, experts in stacks.items():
        kinds = {tensor.describe() for tensor in experts.values()}
        if len(experts) < counts[name.rpartition(".")[0]] or len(kinds) > 1:
            raise RefusedError(
                f"{name}: MLX stacks a layer's experts, and some of these are missing, dense or of another "
                "scheme than the rest. Give them all one --scheme."
            )
        parts = [experts[index] for index in range(len(experts))]
        result[name] = Concatenated((len(parts), *parts[0].shape), parts)
    return result


def _section(model: Checkpoint, entry: MlxEntry) -> Json:
    """The commonest mode, and each module that has another."""
    modes = {stored_module(entry, module): Mode.of(weight.scheme) for module, weight in model.weights.items()}
    usual = Counter(modes.values()).most_common(1)[0][0]
    others = sorted((module for module, mode in modes.items() if mode != usual), key=natural_key)
    return usual.to_json() | {module: modes[module].to_json() for module in others}
