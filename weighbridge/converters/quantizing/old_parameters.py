"""Rounding a matrix with the help of the quantized weight that it was trained from."""

from dataclasses import replace
from functools import partial

import numpy as np

from weighbridge.ir.dtypes import Array, round_to, to_float
from weighbridge.ir.scheme import Scheme
from weighbridge.ir.tensor import Computed, Tensor
from weighbridge.ir.weight import Weight
from weighbridge.kernels.encode import CellParameters
from weighbridge.kernels.quantize import Rounding
from weighbridge.kernels.scales import are_powers_of_two

# Cutting a 7 down to FP4's top level, 6, is no worse than rounding a 5.
FP4_HEADROOM = 7 / 6
_LEAST_STEP = 2.0**-100


def rounding_like(rounding: Rounding, old: Weight, multiplier: float) -> Rounding:
    """Each cell may keep its old scale, under which a weight that did not change gets its old code."""
    scheme, source, order = rounding.scheme, rounding.source, column_order(old)
    if scheme.element.kind == "codebook":
        return rounding
    if scheme.element.kind == "float" and scheme.scale_dtype != "F8_E4M3" and are_powers_of_two(old.scales):
        # Some kernels take only the exponent of a scale, whatever its dtype.
        scheme = replace(scheme, scale_dtype="F8_E8M0")
    if order is not None:
        source = Computed(source.dtype, source.shape, partial(_read_in_order, source, order))
    return replace(
        rounding, source=source, scheme=scheme, rival=partial(_parameters, old, scheme, multiplier)
    )


def column_order(old: Weight) -> Array | None:
    """The columns, group by group. None if they are in that order anyway, or the groups are uneven."""
    if old.group_index is None or old.input_transform or not old.scheme.cell_columns:
        return None
    groups = old.group_index.read()
    order = np.argsort(groups, kind="stable")
    return order if np.array_equal(groups[order], np.arange(len(order)) // old.scheme.cell_columns) else None


def _read_in_order(source: Tensor, order: Array, start: int, stop: int) -> Array:
    return source.read_rows(start, stop).take(order, axis=1)


def _parameters(old: Weight, scheme: Scheme, multiplier: float, start: int, stop: int) -> CellParameters:
    wanted = to_float(old.scales.read_rows(start, stop), old.scales.dtype, np.float64)
    if old.global_scale is not None:
        factors = old.global_scale.multipliers() / multiplier
        wanted = wanted * (factors[start:stop, None] if factors.size > 1 else factors)
    stored = to_float(round_to(wanted.ravel(), scheme.scale_dtype), scheme.scale_dtype)
    is_usable = np.isfinite(stored) & (np.abs(stored * multiplier) > _LEAST_STEP)
    scales = np.where(is_usable, stored, np.float32(1))
    zeros = None
    if old.zeros is not None:
        points = to_float(old.zeros.read_rows(start, stop), old.zeros.dtype).ravel()
        zeros = np.clip(np.rint(points), 0, (1 << scheme.element.bits) - 1).astype(np.uint8)
    steps, centers = scales * np.float32(multiplier), None
    if scheme.is_affine and old.centers is not None:
        centers = round_to(old.centers.read_rows(start, stop).ravel(), scheme.scale_dtype).copy()
    return CellParameters(round_to(scales, scheme.scale_dtype).copy(), steps, zeros, centers)
