"""Converting and comparing dense floating-point arrays."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np

from weighbridge.ir.dtypes import CONFIG_NAMES, NUMPY, Array, round_to, to_float
from weighbridge.ir.tensor import Tensor, cast, mapped

# Below this many elements NumPy is done before Numba would have loaded.
_SMALL = 1 << 14


@dataclass(frozen=True, slots=True)
class Difference:
    """How found values differ from wanted ones. Differences of tiles add up."""

    count: int = 0
    # Values that are not the wanted value rounded to the found dtype.
    not_nearest: int = 0
    squared_error: float = 0.0
    squared_size: float = 0.0
    worst: float = 0.0
    largest: float = 0.0

    @staticmethod
    def from_sums(count: int, sums: tuple[float, ...]) -> "Difference | None":
        """From a kernel's sums. None if an infinity or a NaN has spoilt them."""
        return Difference(count, int(sums[0]), *sums[1:]) if all(map(math.isfinite, sums)) else None

    def __add__(self, other: "Difference") -> "Difference":
        return Difference(
            self.count + other.count,
            self.not_nearest + other.not_nearest,
            self.squared_error + other.squared_error,
            self.squared_size + other.squared_size,
            max(self.worst, other.worst),
            max(self.largest, other.largest),
        )

    @property
    def relative_error(self) -> float:
        """The L2 norm of the error over that of the wanted values."""
        return math.sqrt(_ratio(self.squared_error, self.squared_size))

    @property
    def max_error(self) -> float:
        """The largest error over the largest wanted magnitude."""
        return _ratio(self.worst, self.largest)


def native(values: Array) -> Array:
    """A contiguous view that Numba can type: it knows no 16-bit floats."""
    values = np.ascontiguousarray(values)
    return values.view(np.uint16) if values.itemsize == 2 else values


def convert(values: Array, source: str, target: str) -> Array:
    """Round values of one float dtype to another."""
    if source == target:
        return values
    if values.size < _SMALL or values.size % 8 or not {source, target} <= CONFIG_NAMES.keys():
        return round_to(to_float(values, source, np.float64 if source == "F64" else np.float32), target)
    from weighbridge.kernels.cpu.dense import convert_kernel

    result = np.empty(values.shape, NUMPY[target])
    convert_kernel(source, target)(native(values).reshape(-1), native(result).reshape(-1))
    return result


def converted(tensor: Tensor, dtype: str) -> Tensor:
    """`cast`, through the native kernel."""
    if tensor.dtype == dtype or not {tensor.dtype, dtype} <= CONFIG_NAMES.keys():
        return cast(tensor, dtype)
    return mapped(tensor, dtype, partial(convert, source=tensor.dtype, target=dtype))


def difference(found: Array, dtype: str, wanted: Array) -> Difference:
    """Compare values of `dtype` with float32 or float64 values of the same shape."""
    if found.shape != wanted.shape:
        raise ValueError(f"cannot compare {found.shape} with {wanted.shape}")
    if found.size >= _SMALL and found.size % 8 == 0 and dtype in CONFIG_NAMES and wanted.dtype == np.float32:
        from weighbridge.kernels.cpu.dense import difference_kernel

        sums = difference_kernel(dtype)(native(found).reshape(-1), native(wanted).reshape(-1))
        if finite := Difference.from_sums(found.size, sums):
            return finite
    values, exact = to_float(found, dtype, np.float64), wanted.astype(np.float64)
    # An infinity or NaN that both sides have, as in an attention mask, is no difference.
    shared = ~np.isfinite(exact) & ((values == exact) | (np.isnan(values) & np.isnan(exact)))
    values, exact = np.where(shared, 0, values), np.where(shared, 0, exact)
    misses = (values != to_float(round_to(exact, dtype), dtype, np.float64)) | ~np.isfinite(values)
    with np.errstate(invalid="ignore", over="ignore"):
        error = np.abs(values - exact)
        sums = [
            np.square(error).sum(),
            np.square(exact).sum(),
            error.max(initial=0),
            np.abs(exact).max(initial=0),
        ]
    return Difference(found.size, int(misses.sum()), *(math.inf if math.isnan(x) else float(x) for x in sums))


def _ratio(error: float, size: float) -> float:
    if error == 0:
        return 0.0
    return error / size if 0 < size < math.inf else math.inf
