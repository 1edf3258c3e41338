"""The moves between integers with zero points and integers with centers."""

from dataclasses import replace
from functools import partial

import numpy as np

from weighbridge.ir.dtypes import Array, round_to, to_float
from weighbridge.ir.tensor import Computed, Tensor, spans
from weighbridge.ir.weight import Weight
from weighbridge.kernels.scales import round_scales

_CELLS_AT_ONCE = 1 << 17
# Half a step of bfloat16: what rounding a scale does to a center that was a whole number of steps.
_COARSEST_SHIFT = 2.0**-8


def nearest_zeros(centers: Array, scales: Array, dtype: str | None, spare: int) -> tuple[Array, float | None]:
    """The zero points that stand for these centers: whole numbers, or else numbers of `dtype`.

    With them comes the largest relative change of a center: None if it is more than rounding.
    A cell that is zero throughout gets the zero point `spare`.
    """
    with np.errstate(all="ignore"):
        ideal = np.where((scales == 0) & (centers == 0), spare, -centers / scales)
        zeros = np.rint(ideal) if dtype is None else to_float(round_to(ideal, dtype), dtype, np.float64)
        error = np.abs(centers + zeros * scales)
        change = float(np.where(error == 0, 0, error / np.abs(centers)).max())
    return zeros + 0.0, change if change <= _COARSEST_SHIFT else None


def as_zero_points(weight: Weight, dtype: str | None) -> tuple[Weight, float] | None:
    """An affine weight with zero points, whole or of `dtype`, and the largest relative change of a center."""
    bound, top = 0.0, (1 << weight.scheme.element.bits) - 1
    is_code = dtype is None
    for rows in _runs(weight.scales):
        zeros, change = _nearest(weight, dtype, *rows)
        if change is None or np.abs(zeros).max() > 1 << 16:
            return None
        bound, is_code = max(bound, change), is_code and zeros.min() >= 0 and zeros.max() <= top
    stored = "U8" if is_code else dtype or "F32"
    points = Computed(stored, weight.scales.shape, partial(_zero_rows, weight, dtype, stored))
    scheme = replace(weight.scheme, centered=False, zero="int" if is_code else "float")
    return replace(weight, scheme=scheme, zeros=points, centers=None), bound


def as_centers(weight: Weight, scales: Tensor, offset: int) -> tuple[Tensor, float] | None:
    """The centers of these integers under `scales`, once each code has gained `offset`.

    They have the dtype of the scales. With them comes their largest relative change.
    """
    if weight.centers is not None and (weight.centers.dtype, offset) == (scales.dtype, 0):
        return weight.centers, 0.0
    change = round_scales(_center_rows(weight, scales, offset, "F64", 0, scales.shape[0]), scales.dtype)[1]
    if change is None:
        return None
    return Computed(
        scales.dtype, scales.shape, partial(_center_rows, weight, scales, offset, scales.dtype)
    ), change


def _runs(cells: Tensor) -> list[tuple[int, int]]:
    return list(spans(0, cells.shape[0], _CELLS_AT_ONCE // cells.shape[1]))


def _rows(cells: Tensor, start: int, stop: int) -> Array:
    return to_float(cells.read_rows(start, stop), cells.dtype, np.float64)


def _nearest(weight: Weight, dtype: str | None, start: int, stop: int) -> tuple[Array, float | None]:
    assert weight.centers is not None
    centers, scales = _rows(weight.centers, start, stop), _rows(weight.scales, start, stop)
    return nearest_zeros(centers, scales, dtype, weight.scheme.element.midpoint)


def _zero_rows(weight: Weight, dtype: str | None, stored: str, start: int, stop: int) -> Array:
    return round_to(_nearest(weight, dtype, start, stop)[0], stored)


def _center_rows(weight: Weight, scales: Tensor, offset: int, dtype: str, start: int, stop: int) -> Array:
    zeros = weight.scheme.element.midpoint if weight.zeros is None else _rows(weight.zeros, start, stop)
    centers = 0.0 if weight.centers is None else _rows(weight.centers, start, stop)
    with np.errstate(all="ignore"):
        return round_to(centers - (zeros + offset) * _rows(scales, start, stop), dtype)
