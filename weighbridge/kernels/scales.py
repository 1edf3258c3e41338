"""Scales in another dtype, or over smaller cells."""

from functools import cache, partial

import numpy as np

from weighbridge.ir.dtypes import NUMPY, Array, round_to, to_float
from weighbridge.ir.rearranged import in_any_order
from weighbridge.ir.scheme import Scheme
from weighbridge.ir.tensor import Computed, Tensor
from weighbridge.ir.weight import Weight
from weighbridge.kernels.codes import read_stream
from weighbridge.kernels.fields import unpack_fields
from weighbridge.storage.containers.sequential import runs_of

# Half a step of bfloat16. A coarser change of a scale is a new quantization, not a rounding.
_COARSEST_ROUNDING = 2.0**-8
# A scale that underflows may change by more, while that is nothing beside the largest scale near it.
_NEGLIGIBLE = 2.0**-16
SHORT_FLOATS = frozenset(("BF16", "F16"))


def round_scales(wanted: Array, dtype: str) -> tuple[Array, float | None]:
    """The nearest scales of `dtype`, and the largest relative change: None if it is more than rounding."""
    stored = round_to(wanted, dtype)
    found = to_float(stored, dtype, np.float64)
    if np.array_equal(found, wanted, equal_nan=True):
        return stored, 0.0
    with np.errstate(all="ignore"):
        error, size = np.abs(found - wanted), np.abs(wanted)
        relative = np.where(error == 0, 0, error / size)
        coarse = ~(relative <= _COARSEST_ROUNDING)
        if dtype.startswith("F8_"):
            coarse = relative != 0
        beside_largest = error[coarse] / size.max()
    if not (beside_largest <= _NEGLIGIBLE).all():
        return stored, None
    return stored, float(max(relative[~coarse].max(initial=0), beside_largest.max(initial=0)))


def surely_fit(scales: Tensor, dtype: str) -> bool:
    """A quick test for 16-bit scales: whether `dtype` holds every number in their range of magnitudes."""
    if not {scales.dtype, dtype} <= SHORT_FLOATS:
        return False
    least, largest = 0x7FFF, 0
    for run in runs_of(in_any_order(scales)):
        bits = run.view(np.uint16)
        low, high = int(bits.min()), int(bits.max())
        if low == 0 or high > 0x7FFF:
            sizes = bits & np.uint16(0x7FFF)
            # A zero wraps around, and so is never the least.
            low, high = int((sizes - np.uint16(1)).min()) + 1, int(sizes.max())
        least, largest = min(least, low), max(largest, high)
    return not _misfits(scales.dtype, dtype)[least : largest + 1].any()


def deciding_scales(scales: Array, source: str, target: str) -> Array:
    """Of 16-bit scales, the few on which the change from `round_scales` depends, in float64.

    Those are the largest, and those that the other 16-bit type lacks.
    """
    sizes = scales.view(np.uint16).reshape(-1) & np.uint16(0x7FFF)
    few = np.append(sizes[_misfits(source, target).take(sizes)], sizes.max())
    return to_float(few.view(NUMPY[source]), source, np.float64)


@cache
def _misfits(source: str, target: str) -> Array:
    """For each magnitude of one 16-bit type, whether the other lacks it."""
    values = to_float(np.arange(0x8000, dtype=np.uint16).view(NUMPY[source]), source)
    return np.asarray((to_float(round_to(values, target), target) != values) & ~np.isnan(values))


class PowersOfTwo(Tensor):
    """Scales that are such by the way that they are made, so that nobody need compute them to find out."""

    __slots__ = ()


def are_powers_of_two(scales: Tensor) -> bool:
    if scales.dtype == "F8_E8M0" or isinstance(scales, PowersOfTwo):
        return True
    return bool((np.frexp(scales.read_floats())[0] == 0.5).all())


def blank_cells(weight: Weight) -> Array:
    """Which MX groups are all zero under the least scale, as quantizers leave them. Any scale will do."""
    if not weight.scheme.is_microscaled or weight.scheme.reordered:
        return np.zeros(weight.scales.shape, bool)
    codes, width = weight.codes, weight.scheme.cell_columns
    blank: Array = weight.scales.read().view(np.uint8) == 0
    for row in map(int, np.flatnonzero(blank.any(axis=1))):
        fields = unpack_fields(read_stream(codes, row, row + 1), codes.bits, codes.columns)[0]
        magnitudes = fields & (weight.scheme.element.midpoint - 1)
        blank[row] &= np.maximum.reduceat(magnitudes, np.arange(0, weight.shape[1], width)) == 0
    return blank


def refines(fine: Scheme, coarse: Scheme, shape: tuple[int, int]) -> bool:
    """Whether each cell of `fine` lies within one cell of `coarse`."""
    sizes = zip(
        (fine.cell_rows, fine.cell_columns), (coarse.cell_rows, coarse.cell_columns), shape, strict=True
    )
    return all(
        not large or large >= extent or (small and large % small == 0) for small, large, extent in sizes
    )


def spread_cells(cells: Tensor, coarse: Scheme, fine: Scheme, shape: tuple[int, int]) -> Tensor:
    """One value for each cell of `fine`, repeated from the cell of `coarse` that holds it."""
    grid = fine.grid(*shape)
    if grid == cells.shape and (fine.cell_rows, fine.cell_columns) == (coarse.cell_rows, coarse.cell_columns):
        return cells
    width, fine_width = coarse.cell_columns or shape[1], fine.cell_columns or shape[1]
    if fine.cell_rows == coarse.cell_rows and cells.shape[1] * width == grid[1] * fine_width:
        repeats, rest = divmod(width, fine_width)
        if not rest:
            return RepeatedCells(cells, repeats)
    return Computed(cells.dtype, grid, partial(_spread_rows, cells, coarse, fine, shape))


class RepeatedCells(Tensor):
    """Each value of a row `repeats` times. A kernel that repeats them itself takes `cells`."""

    __slots__ = ("cells", "repeats")

    def __init__(self, cells: Tensor, repeats: int) -> None:
        super().__init__(cells.dtype, (cells.shape[0], cells.shape[1] * repeats))
        self.cells, self.repeats = cells, repeats

    def read_rows(self, start: int, stop: int) -> Array:
        return self.cells.read_rows(start, stop).repeat(self.repeats, axis=1)


def _spread_rows(
    cells: Tensor, coarse: Scheme, fine: Scheme, shape: tuple[int, int], start: int, stop: int
) -> Array:
    rows = np.arange(start, stop) * fine.cell_rows // (coarse.cell_rows or shape[0])
    columns = np.arange(fine.grid(*shape)[1]) * fine.cell_columns // (coarse.cell_columns or shape[1])
    band = cells.read_rows(int(rows[0]), int(rows[-1]) + 1)
    # Columns of padding may lie past the last cell; any value serves them.
    return np.ascontiguousarray(band[rows - rows[0]].take(columns, axis=1, mode="clip"))
