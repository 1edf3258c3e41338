"""One WUSH module's tensors, to and from a Weight. The dict's records are read as the folder's modules."""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from weighbridge.formats.common.fp4 import GROUP_SIZES, SCALED_ACTIVATIONS, classify_stack, take_codes
from weighbridge.formats.common.reading import Module
from weighbridge.ir.dtypes import DENSE_FLOATS, Array, round_to, to_float
from weighbridge.ir.scheme import FP4, Activations, Scheme
from weighbridge.ir.tensor import Computed, InMemory, Tensor, cast
from weighbridge.ir.transform import Transform
from weighbridge.ir.weight import Factor, StaticScale, Weight
from weighbridge.kernels.codes import as_stream

# WUSH's own global scales, which serve its weights and its activations alike.
NVFP4_GLOBAL_SCALE = 0.1
_MXFP4_GLOBAL_SCALE = 1 / 3
_LARGEST_LEVEL = 6.0


def read_weight(module: Module, is_record: bool, headers_only: bool) -> Weight:
    stored = module.tensors.get("scale_quant")
    group = GROUP_SIZES.get(stored.dtype if stored else "", 16)
    codes = take_codes(module, "e2m1", group)
    scales = module.take("scale_quant", tuple(GROUP_SIZES), (codes.rows, codes.columns // group))
    transform = _take_transform(module, codes.columns // group, group, headers_only)
    activations = SCALED_ACTIVATIONS[scales.dtype]
    if is_record:
        factor = module.take_factor("global_scale")
        input_scale = StaticScale(factor, assumed=True)
    else:
        factor = module.take_factor("weight_global_scale")
        input_scale = StaticScale(module.take_factor("activation_global_scale"))
        activations = _with_stored_peak(module, activations, headers_only)
    kind = transform.kind if transform else None
    return Weight(
        module.name,
        (codes.rows, codes.columns),
        Scheme(
            FP4, 1, group, scales.dtype, global_scale="tensor", input_transform=kind, activations=activations
        ),
        codes,
        scales,
        global_scale=factor,
        input_transform=transform,
        input_scale=input_scale,
    )


def write_record(weight: Weight, dtype: str) -> dict[str, Tensor | float]:
    scale = global_scale(weight)
    constants = {float(np.float32(value)): value for value in (NVFP4_GLOBAL_SCALE, _MXFP4_GLOBAL_SCALE)}
    return {
        "transform": transform_stack(weight, dtype),
        "e2m1": as_stream(weight.codes, "F4_X2", weight.codes.stream_bytes),
        "scale_quant": weight.scales,
        "global_scale": constants.get(scale, scale),
    }


def write_module(weight: Weight, dtype: str) -> dict[str, Tensor]:
    peak = weight.scheme.activations and weight.scheme.activations.peak
    return {
        "e2m1": as_stream(weight.codes, "U8", weight.codes.stream_bytes),
        "scale_quant": weight.scales,
        "transform": transform_stack(weight, dtype),
        "weight_global_scale": InMemory("F32", global_scale(weight)),
        "activation_global_scale": InMemory("F32", activation_scale(weight)),
        "activation_scale_scale": InMemory("F32", peak or _LARGEST_LEVEL),
    }


def global_scale(weight: Weight) -> float:
    return _multiplier(weight.global_scale) if weight.global_scale else 1.0


def activation_scale(weight: Weight) -> float:
    """The weight's own, or else the one that WUSH uses without calibration."""
    if weight.input_scale is not None:
        return _multiplier(weight.input_scale.scale)
    return float(np.float32(NVFP4_GLOBAL_SCALE if weight.scheme.is_nvfp4 else _MXFP4_GLOBAL_SCALE))


def transform_stack(weight: Weight, model_dtype: str) -> Tensor:
    """One matrix for each group, as WUSH stores even the identity. In the model's dtype, if that holds it."""
    group, transform = weight.scheme.cell_columns, weight.input_transform
    values = transform.matrices() if transform else np.ones(1)
    dtype = next(
        dtype
        for dtype in (model_dtype, "F32", "F64")
        if np.array_equal(to_float(round_to(values, dtype), dtype, np.float64), values, equal_nan=True)
    )
    shape = (weight.shape[1] // group, group, group)
    if transform and transform.blocks.shape == shape and transform.gain == 1:
        return cast(transform.blocks, dtype)
    return Computed(dtype, shape, partial(_group_matrices, transform, group, dtype))


def _group_matrices(transform: Transform | None, group: int, dtype: str, start: int, stop: int) -> Array:
    """A transform of smaller blocks lies along the diagonal of each group's matrix."""
    blocks = transform.matrices() if transform else np.eye(group)[None]
    size = blocks.shape[-1]
    result = np.zeros((stop - start, group, group))
    for corner in range(0, group, size):
        index = (np.arange(start, stop) * group + corner) // size % len(blocks)
        result[:, corner : corner + size, corner : corner + size] = blocks[index]
    return round_to(result, dtype)


def _take_transform(module: Module, count: int, group: int, headers_only: bool) -> Transform | None:
    stored = module.tensors.get("transform")
    if stored is None:
        return None
    is_shared = stored.shape in ((group, group), (1, group, group))
    blocks = module.take("transform", DENSE_FLOATS, None if is_shared else (count, group, group))
    return classify_stack(blocks.reshape(1, group, group) if is_shared else blocks, headers_only)


def _with_stored_peak(module: Module, usual: Activations, headers_only: bool) -> Activations:
    stored = module.take("activation_scale_scale", DENSE_FLOATS, (1,))
    if headers_only:
        return usual
    peak = float(stored.read_floats()[0])
    if not 0 < peak < math.inf:
        message = "this must be a positive number"
        raise module.fault("config-invalid", "activation_scale_scale", message, stored, found=peak)
    return usual if peak == (usual.peak or _LARGEST_LEVEL) else replace(usual, peak=peak)


def _multiplier(factor: Factor) -> float:
    return float(factor.oriented(divides=False).values.read_floats()[0])
