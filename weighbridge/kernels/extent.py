"""The least and greatest magnitude in a float array, found on its bits.

Within one sign, floats order as their bits do, with infinity and NaN last. NumPy's integer minimum and
maximum are vectorised and need no temporary, so a scan runs at the speed of the cache, without Numba.
"""

import math
from dataclasses import dataclass

import numpy as np

from weighbridge.ir.dtypes import ITEM_BYTES, NUMPY, Array, to_float

_SIGNED_FLOATS = ("F64", "F32", "F16", "BF16", "F8_E4M3", "F8_E5M2")
_UNSIGNED_FLOATS = ("F8_E8M0", "F8_E5M3")
FLOAT_DTYPES = frozenset((*_SIGNED_FLOATS, *_UNSIGNED_FLOATS, "F8_E4M3FNUZ", "F8_E5M2FNUZ"))


@dataclass(frozen=True, slots=True)
class Extent:
    """Extents of tiles add up. `largest` is NaN if any value is, and then `smallest` means nothing."""

    smallest: float = math.inf
    largest: float = 0.0
    has_negative: bool = False

    def __add__(self, other: "Extent") -> "Extent":
        largest = other.largest if math.isnan(other.largest) else max(self.largest, other.largest)
        return Extent(min(self.smallest, other.smallest), largest, self.has_negative or other.has_negative)

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.largest)


def extent(values: Array, dtype: str, with_smallest: bool = True) -> Extent:
    """`values` holds numbers of `dtype`, under any NumPy type. Without `smallest` it takes half the time."""
    if values.size == 0:
        return Extent()
    width = ITEM_BYTES[dtype]
    unsigned = np.ascontiguousarray(values).reshape(-1).view(f"u{width}")
    if dtype in _UNSIGNED_FLOATS:
        return Extent(*_numbers(int(unsigned.min()), int(unsigned.max()), dtype))
    if dtype not in _SIGNED_FLOATS:
        numbers = to_float(unsigned, dtype)
        return Extent(float(np.abs(numbers).min()), float(np.abs(numbers).max()), bool((numbers < 0).any()))
    signed, sign = unsigned.view(f"i{width}"), 1 << (8 * width - 1)
    top = int(unsigned.max())
    largest = top if top < sign else max(top - sign, int(signed.max()))
    smallest = 0
    if with_smallest:
        smallest = int(unsigned.min()) % sign
        if top >= sign:
            smallest = min(smallest, int(signed.min()) + sign)
    return Extent(*_numbers(smallest, largest, dtype), has_negative=top > sign)


def _numbers(first_bits: int, second_bits: int, dtype: str) -> tuple[float, float]:
    stored = np.array([first_bits, second_bits], f"u{ITEM_BYTES[dtype]}").view(NUMPY[dtype])
    first, second = to_float(stored, dtype, np.float64).tolist()
    return first, second
