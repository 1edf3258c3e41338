"""A cell's zero point as a center, and its center as a zero point."""

import numpy as np

from weighbridge.ir.dtypes import Array, round_to, to_float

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
