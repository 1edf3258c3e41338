"""Judging new codes: how much error a scheme explains, and whether a layer was rescaled first."""

import math
from dataclasses import replace

import numpy as np

from weighbridge.ir.dtypes import Array, to_float
from weighbridge.ir.findings import CheckpointError
from weighbridge.ir.scheme import Scheme
from weighbridge.ir.tensor import InMemory, Tensor
from weighbridge.kernels.quantize import GAUSSIAN_CODEBOOK, Rounding, fitted_global_scale

# Calibrated methods trade weight error for output error: GPTQ and WUSH reach 2.3 times that of rounding.
_MARGIN, _CODEBOOK_MARGIN = 3.0, 2.0
# A layer of zeros has an error of 1, and no scheme may explain that.
_MOST_ERROR = 0.9
_DENSE_NOISE = 2.0**-6
_SAMPLED_ROWS = 512
_FITTING_STEPS = 6
_LEAST_CORRELATION = 0.5


def explained_error(scheme: Scheme | None, wanted: Tensor, squared_size: float) -> float:
    """The largest relative error that quantizing `wanted` to `scheme` can account for."""
    if scheme is None:
        return _DENSE_NOISE
    element = scheme.element
    if element.kind == "int" and element.bits == 1:
        return _MOST_ERROR
    scale_dtype = scheme.scale_dtype if scheme.is_nvfp4 or scheme.is_microscaled else "F32"
    plain = Scheme(element, scheme.cell_rows, scheme.cell_columns, scale_dtype, scheme.zero and "int")
    if element.kind == "float" and element.exponent_bits == 0:
        plain = replace(plain, element=replace(element, kind="int"))
    rounding = Rounding("", wanted, plain)
    try:
        multiplier = fitted_global_scale(plain, max(map(abs, rounding.extremes()))) if plain.is_nvfp4 else 1.0
        squared_error = sum(
            tile.squared_error for tile in rounding.tiles(multiplier, GAUSSIAN_CODEBOOK, search=False)
        )
    except CheckpointError:
        return 0.0
    margin = _CODEBOOK_MARGIN if element.kind == "codebook" else _MARGIN
    rounded = math.sqrt(squared_error / squared_size) if squared_size > 0 else 0.0
    return min(margin * rounded + _DENSE_NOISE / 4, _MOST_ERROR)


def undo_rescaling(found: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor, Array]:
    """Rows of `found`; the same of `wanted`, times the best row and column factors; and the column factors."""
    rows = min(found.shape[0], _SAMPLED_ROWS)
    ours, theirs = (np.nan_to_num(to_float(side.read_rows(0, rows), side.dtype)) for side in (found, wanted))
    row_factors, column_factors = np.ones(rows, np.float32), np.ones(found.shape[1], np.float32)
    with np.errstate(all="ignore"):
        products, squares = ours * theirs, theirs * theirs
        for _ in range(_FITTING_STEPS):
            column_factors = np.nan_to_num(row_factors @ products / (row_factors**2 @ squares))
            row_factors = np.nan_to_num(products @ column_factors / (squares @ column_factors**2))
        fitted = theirs * row_factors[:, None] * column_factors
    return InMemory("F32", ours), InMemory("F32", fitted), column_factors


def cancels_norm(column_factors: Array, found_norm: Array, wanted_norm: Array) -> bool:
    """Whether a Linear's columns grew where the norm before it shrank."""
    if column_factors.shape != found_norm.shape or found_norm.size < 8:
        return False
    for offset in (0, 1):  # Gemma's norms multiply by one plus their weight
        with np.errstate(all="ignore"):
            logs = np.log([column_factors, (wanted_norm + offset) / (found_norm + offset)])
            logs = logs[:, np.isfinite(logs).all(axis=0)]
            if logs.shape[1] >= found_norm.size // 2 and np.corrcoef(logs)[0, 1] > _LEAST_CORRELATION:
                return True
    return False
