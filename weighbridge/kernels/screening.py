"""A quick pass over new codes and their dense original, which clears the rows that were plainly rounded.

A row is cleared if all its codes are the nearest and no cell loses most of its size. Both limits are a little
stricter than those of `kernels.deviations`, whose far dearer sums would find nothing in such a row.
"""

from typing import NamedTuple

import numpy as np

from weighbridge.ir.dtypes import CONFIG_NAMES, Array, round_up
from weighbridge.ir.scheme import Scheme
from weighbridge.ir.tensor import RUN_BYTES, Tensor, spans
from weighbridge.ir.weight import Weight
from weighbridge.kernels.codes import band_rows
from weighbridge.kernels.decode import load_band
from weighbridge.kernels.dense import convert
from weighbridge.kernels.deviations import ARITHMETIC, MOST_CLIPPED
from weighbridge.kernels.encode import STRIP_ROWS, largest_level, least_exponent, rows_of_a_call

# As a share of a weight, how much further off than the nearest level its own may lie.
SLACK = 0.875 * ARITHMETIC
# Of a cell's squared size. Its error includes what it clips.
MOST_ERROR = MOST_CLIPPED - 0.01

_BAND_WEIGHTS = 2 * RUN_BYTES
_NO_FACTORS = np.empty(0, np.float32)


class RowSums(NamedTuple):
    """One float32 for each row. They mean nothing where it is `suspect`."""

    # Squared, of the stored values less the original's, and of the original's.
    error: Array
    size: Array
    # The largest magnitudes of the same.
    worst: Array
    peak: Array
    # The sum of `rounding_error` over the row's cells.
    rounding: Array
    # Not zero, unless the row is cleared.
    suspect: Array


def can_screen(weight: Weight) -> bool:
    scheme = weight.scheme
    has_levels = scheme.element.kind == "int" or (scheme.element.kind == "float" and not scheme.centered)
    return has_levels and weight.is_plain and weight.group_index is None and weight.shape[0] >= STRIP_ROWS


def screen(weight: Weight, original: Tensor, stop: int) -> RowSums:
    """The rows up to `stop`, at least `STRIP_ROWS`."""
    from weighbridge.kernels.cpu.lanes import DENSE_KINDS
    from weighbridge.kernels.cpu.screening import Settings, screen_kernel

    scheme, element, columns = weight.scheme, weight.scheme.element, weight.shape[1]
    if not (can_screen(weight) and original.shape == weight.shape and STRIP_ROWS <= stop <= weight.shape[0]):
        raise ValueError(f"{weight.name} cannot be screened against {original.describe()}")
    dtype = original.dtype if original.dtype in CONFIG_NAMES else "F32"
    settings = Settings(
        *(DENSE_KINDS[dtype], columns, scheme.cell_columns or columns),
        *(element.bits, element.mantissa_bits, least_exponent(element)),
        *map(np.float32, (largest_level(element), SLACK, MOST_ERROR, *rounding_shares(scheme))),
    )
    sums = np.empty((len(RowSums._fields), stop), np.float32)
    step = round_up(rows_of_a_call(original), STRIP_ROWS)
    for first, last in spans(0, stop, round_up(max(band_rows(weight.codes), _BAND_WEIGHTS // columns), step)):
        # A few rows at the end are filled up with earlier ones.
        first = min(first, last - STRIP_ROWS)
        band = load_band(weight, first, last)
        for top, bottom in spans(first, last, step):
            top = min(top, bottom - STRIP_ROWS)
            values, rows = (
                convert(original.read_rows(top, bottom), original.dtype, dtype),
                slice(top - first, None),
            )
            screen_kernel(element.kind)(
                np.ascontiguousarray(values).view(np.uint8),
                band.stream[rows],
                band.scales[rows],
                band.zeros[rows],
                band.scales[rows] if band.centers is None else band.centers[rows],
                _NO_FACTORS if band.row_factors is None else band.row_factors[rows],
                settings,
                sums,
                top,
            )
    return RowSums(*sums)


def rounding_error(scheme: Scheme, sizes: Array, peaks: Array | float, counts: Array | int) -> Array:
    """The squared error that plain rounding leaves of cells with these squared sizes and largest values."""
    of_peak, of_size = rounding_shares(scheme)
    return np.asarray(np.minimum(np.square(peaks) * (counts * of_peak) + of_size * sizes, sizes))


def rounding_shares(scheme: Scheme) -> tuple[float, float]:
    """A weight's squared rounding error, as shares of the squares of its cell's peak and of itself."""
    element, relative = scheme.element, 0.0
    if element.kind == "float" and element.exponent_bits:
        finest = 2.0 ** (2 - (1 << (element.exponent_bits - 1)) - element.mantissa_bits)
        step, relative = finest / largest_level(element), 4.0**-element.mantissa_bits / 24
    else:
        step = 2 / ((1 << element.bits) - 1)
    # A power of two is up to twice the scale that was needed.
    step *= 1.5 if scheme.scale_dtype == "F8_E8M0" else 1
    return step**2 / 12, relative
