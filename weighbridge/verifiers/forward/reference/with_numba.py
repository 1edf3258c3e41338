"""The reference on the CPU: plain loops over one row at a time, which the compiler vectorises."""

from collections.abc import Iterator
from functools import cache

import numpy as np

from weighbridge.ir.dtypes import Array, ceil_div
from weighbridge.ir.tensor import spans
from weighbridge.ir.weight import Weight
from weighbridge.kernels.cpu.jit import Kernel, kernel
from weighbridge.verifiers.forward.reference.bands import (
    WITNESSED_ROWS,
    Layout,
    cell_of_column,
    level_table,
    read_bands,
    witness,
)

_BAND_WEIGHTS = 1 << 22
_NO_ROW, _NO_CELLS = np.zeros(0), np.zeros((0, 0))


def decode_tiles(weight: Weight, weights_a_tile: int) -> Iterator[tuple[int, Array]]:
    """Tiles of Q with their first rows. Each is the caller's to change, until the next overwrites it."""
    layout, columns = Layout.of(weight.codes), weight.used_columns
    unpack, shifts = _unpacker(layout.bits, layout.size, layout.count, layout.offset), np.array(layout.shifts)
    height = min(max(weights_a_tile // columns, 1), weight.shape[0])
    codes = np.empty((height, ceil_div(columns, layout.count) * layout.count), np.uint8)
    values, cells, table = np.empty((height, columns)), cell_of_column(weight), level_table(weight)
    width = 1 if weight.scheme.reordered else weight.scheme.cell_columns or columns
    divides = weight.global_scale is not None and weight.global_scale.divides
    for band in read_bands(weight, _BAND_WEIGHTS):
        lines = band.lines if band.lines.dtype == np.uint8 else _transposed(band.lines.T).view(np.uint8)
        if (missing := layout.line_bytes(columns) - lines.shape[1]) > 0:
            lines = np.pad(lines, ((0, 0), (0, missing)))
        parts = (
            *(_NO_ROW if part is None else part for part in (table, band.factors)),
            *(_NO_CELLS if part is None else part for part in (band.scales, band.zeros, band.centers)),
        )
        for first, last in spans(0, band.stop - band.start, height):
            tile = values[: last - first]
            unpack(lines, shifts, first, codes[: last - first])
            _evaluate(codes, *parts, band.cell_row, cells, width, divides, first, tile)
            if band.start + last == weight.shape[0]:
                witness(weight, tile[-WITNESSED_ROWS:])
            yield band.start + first, tile


@cache
def _unpacker(bits: int, size: int, count: int, offset: int) -> Kernel:
    @kernel(bits, size, count, offset)
    def reference_codes(lines: Array, shifts: Array, first: int, codes: Array) -> None:
        for row in range(len(codes)):
            line, target = lines[(first + row) // len(shifts)], codes[row]
            shift = shifts[(first + row) % len(shifts)] if count == 1 else 0
            for index in range(len(target) // count):
                integer = np.int64(0)
                for byte in range(size):
                    integer |= np.int64(line[index * size + byte]) << 8 * byte
                for place in range(count):
                    target[index * count + place] = ((integer >> shift + place * bits) + offset) % (1 << bits)

    return reference_codes


@kernel()
def _transposed(words: Array) -> Array:
    """A cache line of the result at a time, which NumPy's copy does not do."""
    result = np.empty((words.shape[1], len(words)), np.int32)
    for first in range(0, len(words), 16):
        block = words[first : first + 16]
        for column in range(words.shape[1]):
            target = result[column, first : first + 16]
            for row in range(len(block)):
                target[row] = block[row, column]
    return result


@kernel()
def _evaluate(
    codes: Array,
    table: Array,
    factors: Array,
    scales: Array,
    zeros: Array,
    centers: Array,
    cell_row: Array,
    cells: Array,
    width: int,
    divides: bool,
    first: int,
    tile: Array,
) -> None:
    """The formula of `Weight`, where runs of `width` columns share a cell. Parts that it lacks are empty."""
    for row in range(len(tile)):
        values, own, at = tile[row], codes[row], cell_row[first + row]
        if len(table):
            for column in range(len(values)):
                values[column] = table[own[column]]
        else:
            for column in range(len(values)):
                values[column] = own[column]
        if width == 1:
            for column in range(len(values)):
                cell = np.uint64(cells[column])
                value = (values[column] - (zeros[at, cell] if len(zeros) else 0.0)) * scales[at, cell]
                values[column] = value + (centers[at, cell] if len(centers) else 0.0)
        else:
            for start in range(0, len(values), width):
                scale = scales[at, cells[start]]
                zero = zeros[at, cells[start]] if len(zeros) else 0.0
                center = centers[at, cells[start]] if len(centers) else 0.0
                # Unsigned, or Numba would test each index for being negative.
                for place in range(np.uint64(start), np.uint64(min(start + width, len(values)))):
                    values[place] = (values[place] - zero) * scale + center
        if len(factors):
            factor = factors[first + row]
            for column in range(len(values)):
                values[column] = values[column] / factor if divides else values[column] * factor


@kernel()
def count_apart(found: Array, exact: Array, relative: float, absolute: float) -> int:
    """How many of `found` are not nearer to `exact` than the sum of both margins. NaN is never near."""
    near = 0
    for row in range(len(exact)):
        own, wanted = found[row], exact[row]
        for column in range(len(wanted)):
            near += abs(own[column] - wanted[column]) < abs(wanted[column]) * relative + absolute
    return exact.size - near
