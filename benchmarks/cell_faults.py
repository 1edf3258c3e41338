"""Single faults to plant in a quantized layer. `benchmarks.cells` and the tests share them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from weighbridge.ir.dtypes import Array, round_to, to_float
from weighbridge.ir.reference import levels
from weighbridge.ir.tensor import InMemory
from weighbridge.ir.weight import Codes, Packing, Weight
from weighbridge.kernels.codes import read_stream, recode


@dataclass
class Parts:
    """A weight's codes, scales and zero points as arrays to change, and a random place in it."""

    weight: Weight
    codes: Array
    scales: Array
    zeros: Array | None
    rng: np.random.Generator
    row: int
    column: int

    @property
    def cell(self):
        """The place, as an index into the scales."""
        scheme, index = self.weight.scheme, self.weight.group_index
        group = self.column // (scheme.cell_columns or self.codes.shape[1])
        return self.row // (scheme.cell_rows or len(self.codes)), index.read()[
            self.column
        ] if index else group

    def run(self, width):
        """The aligned run of columns that holds the place."""
        return slice(self.column - self.column % width, self.column - self.column % width + width)

    def other(self, count, own):
        return (own + self.rng.integers(1, count)) % count


def plant(weight: Weight, fault: Callable[[Parts], object], rng: np.random.Generator) -> Weight | None:
    """None where the scheme has no room for the fault, or the fault changes nothing."""
    stored = weight.codes
    codes = recode(read_stream(stored, 0, stored.rows), stored.columns, stored.bits, 8, 0)
    scales, zeros = weight.scales.read_floats(), weight.zeros and weight.zeros.read_floats()
    place = map(int, rng.integers(weight.shape))
    parts = Parts(weight, codes.copy(), scales.copy(), None if zeros is None else zeros.copy(), rng, *place)
    fault(parts)
    # Eight-bit scales have no room above their largest, and powers of two no sign.
    with np.errstate(all="ignore"):
        rounded = to_float(round_to(parts.scales, weight.scales.dtype), weight.scales.dtype)
    parts.scales = np.where(np.isfinite(rounded), rounded, scales)
    if all(map(np.array_equal, (parts.codes, parts.scales, parts.zeros), (codes, scales, zeros))):
        return None
    stream = InMemory("U8", recode(parts.codes, stored.columns, 8, stored.bits, 0))
    return replace(
        weight,
        codes=Codes(stream, Packing.STREAM, stored.bits, stored.rows, stored.columns),
        scales=InMemory(weight.scales.dtype, parts.scales),
        zeros=weight.zeros and InMemory(weight.zeros.dtype, parts.zeros),
    )


def one_scale(factor, parts):
    parts.scales[parts.cell] *= factor


def rows_scaled(count, factor, parts):
    if parts.weight.scheme.cell_rows != 1:
        return
    first = min(parts.row, max(len(parts.scales) - count, 0))
    parts.scales[first : first + count] *= factor


def group_scaled(factor, parts):
    parts.scales[:, parts.cell[1]] *= factor


def layer_scaled(factor, parts):
    parts.scales *= factor


def scales_shifted(axis, parts):
    parts.scales = np.roll(parts.scales, 1, axis)


def scales_transposed(parts):
    parts.scales = parts.scales.T.reshape(parts.scales.shape)


def groups_of_scales_swapped(parts):
    if parts.scales.shape[1] == 1:
        return
    pair = [parts.cell[1], parts.other(parts.scales.shape[1], parts.cell[1])]
    parts.scales[:, pair] = parts.scales[:, pair[::-1]]


def two_scales_swapped(parts):
    row, group = parts.cell
    pair = [group, (group + 1) % parts.scales.shape[1]]
    parts.scales[row, pair] = parts.scales[row, pair[::-1]]


def rows_swapped(parts):
    pair = [parts.row, parts.other(len(parts.codes), parts.row)]
    by_row = [parts.scales, parts.zeros] if parts.weight.scheme.cell_rows == 1 else []
    for array in (parts.codes, *(each for each in by_row if each is not None)):
        array[pair] = array[pair[::-1]]


def columns_swapped(parts):
    pair = [parts.column, parts.other(parts.codes.shape[1], parts.column)]
    parts.codes[:, pair] = parts.codes[:, pair[::-1]]


def nibbles_swapped(parts):
    parts.codes = np.ascontiguousarray(parts.codes[:, np.arange(parts.codes.shape[1]) ^ 1])


def last_word_zeroed(parts):
    parts.codes[:, -(32 // parts.weight.codes.bits) :] = 0


def one_word_zeroed(parts):
    parts.codes[parts.row, parts.run(32 // parts.weight.codes.bits)] = 0


def cell_scrambled(parts):
    cell = parts.codes[parts.row, parts.run(parts.weight.scheme.cell_columns or 64)]
    parts.rng.shuffle(cell)


def cell_of_random_codes(parts):
    cell, element = (
        parts.codes[parts.row, parts.run(parts.weight.scheme.cell_columns or 64)],
        parts.weight.scheme.element,
    )
    cell[:] = parts.rng.choice(np.flatnonzero(np.isfinite(levels(element))), len(cell))


def column_negated(parts):
    element, column = parts.weight.scheme.element, parts.codes[:, parts.column]
    column ^= element.midpoint if element.kind == "float" else (1 << element.bits) - 1


def bit_flipped(highest, parts):
    parts.codes[parts.row, parts.column] ^= parts.weight.scheme.element.midpoint if highest else 1


def zero_points_moved(everywhere, parts):
    if parts.zeros is None:
        return
    place = ... if everywhere else parts.cell
    parts.zeros[place] = np.abs(parts.zeros[place] - 1)


FAULTS = {
    **{f"one scale times {f:g}": partial(one_scale, f) for f in (2, 1.5, 1.25, 1.1, 1.05, 0.67, 0, -1)},
    "two neighbouring scales swapped": two_scales_swapped,
    "one zero point off by one": partial(zero_points_moved, False),
    "one cell's codes random": cell_of_random_codes,
    "one cell's codes shuffled": cell_scrambled,
    "one word of codes zeroed": one_word_zeroed,
    "one code's highest bit flipped": partial(bit_flipped, True),
    "one code's lowest bit flipped": partial(bit_flipped, False),
    **{f"one row times {f:g}": partial(rows_scaled, 1, f) for f in (1.5, 1.1, 1.05)},
    "64 rows times 1.5": partial(rows_scaled, 64, 1.5),
    "two rows swapped": rows_swapped,
    **{f"one run of columns times {f:g}": partial(group_scaled, f) for f in (1.5, 1.1, 1.05)},
    "two columns swapped": columns_swapped,
    "one column negated": column_negated,
    "last word of every row zeroed": last_word_zeroed,
    "scales shifted by a group": partial(scales_shifted, 1),
    "scales shifted by a row": partial(scales_shifted, 0),
    "scales transposed": scales_transposed,
    "two groups' scales swapped in every row": groups_of_scales_swapped,
    "neighbouring codes swapped throughout": nibbles_swapped,
    "all zero points off by one": partial(zero_points_moved, True),
    **{f"all scales times {f:g}": partial(layer_scaled, f) for f in (0.875, 1.05, 0.97, 1.02, 1.01)},
}
