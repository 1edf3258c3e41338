"""The WUSH transform (arXiv:2512.00956), which gives a block's weights and inputs the same, even spread."""

import numpy as np

from weighbridge.ir.dtypes import Array, round_to, to_float
from weighbridge.ir.transform import sylvester

# Rounded to 16 bits, a matrix that is worse conditioned than this no longer resembles itself.
_WORST_CONDITION = 1e6
# Added to every spread, as a share of their mean.
_SPREAD_FLOOR = 0.01


def fit_block(columns: Array, factor: Array, dtype: str) -> Array:
    """The matrix that a block's inputs are multiplied by, as float64 values that `dtype` holds.

    `columns` is `[size, outputs]`, and `factor` the block of the Hessian's upper Cholesky factor.
    """
    size, outputs = columns.shape
    factor = factor.astype(np.float64)
    whitened = factor @ columns
    energies, directions = np.linalg.eigh(whitened @ whitened.T / outputs)
    spreads = np.sqrt(np.maximum(energies, 0))
    spreads += _SPREAD_FLOOR * spreads.mean()
    mixer = sylvester(size) * size**-0.5
    fitted = _stored((mixer * np.sqrt(spreads)) @ np.linalg.solve(factor, directions).T, dtype)
    # A block of zeros has no directions, and float16 may lack the range.
    usable = np.isfinite(fitted).all() and np.linalg.cond(fitted) < _WORST_CONDITION
    return fitted if usable else _stored(mixer, dtype)


def _stored(matrix: Array, dtype: str) -> Array:
    return to_float(round_to(matrix.astype(np.float32), dtype), dtype, np.float64)
