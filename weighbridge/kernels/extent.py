"""The least and greatest magnitude in a float array, found on its bits.

Within one sign, floats order as their bits do, with infinity and NaN last. NumPy's integer minimum and
maximum are vectorised and need no temporary, so a scan runs at the speed of the cache, without Numba.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from weighbridge.ir.dtypes import DENSE_FLOATS, ITEM_BYTES, NUMPY, Array, to_float

_UNSIGNED_FLOATS = ("F8_E8M0", "F8_E5M3")
_NAN_FOR_MINUS_ZERO = ("F8_E4M3FNUZ", "F8_E5M2FNUZ")
FLOAT_DTYPES = frozenset((*DENSE_FLOATS, "F8_E4M3", "F8_E5M2", *_UNSIGNED_FLOATS, *_NAN_FOR_MINUS_ZERO))


@dataclass(frozen=True, slots=True)
class Extent:
    """`largest` is NaN if any value is, and then the other fields mean nothing."""

    smallest: float
    largest: float
    has_negative: bool

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.largest)


def extent(runs: Iterable[Array], dtype: str, with_smallest: bool = True) -> Extent:
    """`runs` hold numbers of `dtype`, under any NumPy type. Without `smallest` it takes half the time."""
    width = ITEM_BYTES[dtype]
    # An unsigned type gets a sign bit that none of its values has.
    sign = 1 << (8 * width - (dtype not in _UNSIGNED_FLOATS))
    smallest, largest, top = sign - 1 if with_smallest else 0, 0, 0
    for run in runs:
        bits = np.ascontiguousarray(run).reshape(-1).view(f"u{width}")
        if bits.size == 0:
            continue
        highest = int(bits.max())
        top, largest = max(top, highest), max(largest, highest % sign)
        if with_smallest:
            smallest = min(smallest, int(bits.min()) % sign)
        if highest >= sign:
            signed = bits.view(f"i{width}")
            largest = max(largest, int(signed.max()))
            if with_smallest or dtype in _NAN_FOR_MINUS_ZERO:
                lowest = int(signed.min()) + sign
                if lowest == 0 and dtype in _NAN_FOR_MINUS_ZERO:
                    return Extent(0.0, math.nan, False)
                smallest = min(smallest, lowest)
    return Extent(_number(smallest, dtype), _number(largest, dtype), top > sign)


@lru_cache(maxsize=4096)
def _number(bits: int, dtype: str) -> float:
    stored = np.array([bits], f"u{ITEM_BYTES[dtype]}").view(NUMPY[dtype])
    return float(to_float(stored, dtype, np.float64)[0])
