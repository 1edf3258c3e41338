"""The fused kernel that holds codes against the nearest codes for a dense original.

The lanes are eight rows. So the sums of a cell need no step across lanes, whatever its width, and a
column order costs nothing.
"""

from functools import cache

import numpy as np

from weighbridge.ir.dtypes import Array
from weighbridge.ir.scheme import Element
from weighbridge.kernels.cpu.jit import Kernel, helper, kernel
from weighbridge.kernels.cpu.lanes import absolute, lane_max, larger, smaller
from weighbridge.kernels.cpu.simd import (
    LANES,
    Vector,
    address_of,
    bits_of,
    floats,
    from_bits,
    gather,
    load_floats,
    multiply_add,
    select,
    store_floats,
    transpose_block,
    words,
)
from weighbridge.kernels.encode import least_exponent

_VECTOR = 4 * LANES
# Adding this and taking it away again rounds a float32 to a whole number.
_ROUNDER = 1.5 * 2**23
# FP4's finest. FP8's levels crowd around zero, where a count of steps would say nothing of an error's size.
_FINEST_SPACING = 0.5
# Double quantization moves even a scale at its offset, as if it were this share of the offset away.
_NEAR_OFFSET = 0.15
# One cell's clipping is no noise for the rest of its row beyond this many times its rounding.
_MOST_CLIPPING = 4.0
# One wild value must not pass for the noise of its column.
_MOST_NOISE = 1000.0


@helper
def _add(address: int, slot: int, values: Vector) -> None:
    store_floats(address + slot * _VECTOR, load_floats(address + slot * _VECTOR) + values)


@cache
def deviations_kernel(element: Element) -> Kernel:
    """`kernels.deviations` explains the sums. Both sides of `levels` and `wanted` are multiples of eight.

    `order` lists the columns cell by cell, and `starts` each cell's first place in it. `grid` holds the
    scales, zero points and centers as [3, rows, cells]. The outputs are [sums, cells, rows], [sums, rows]
    and [columns, sums, 8]. The last is added to, and in a wide layer leaves the cache: so its offsets and
    its noise are summed only on request.
    """
    is_integer, is_codebook = element.kind == "int", element.kind == "codebook"
    mantissa_bits = element.mantissa_bits
    least_normal = least_exponent(element)

    @kernel(element.kind, 0 if is_integer or is_codebook else element)
    def deviations(
        levels: Array,
        wanted: Array,
        grid: Array,
        codebook: Array,
        order: Array,
        starts: Array,
        column_noise: Array,
        settings: tuple[float, ...],
        has_offsets: bool,
        learns: bool,
        by_cell: Array,
        by_row: Array,
        by_column: Array,
    ) -> None:
        lowest, highest, slack, range_slack, least_scale, drift, middle, least_step = settings
        rows, width = levels.shape
        cells, stride = len(starts) - 1, 4 * width
        # For each column: the levels and then the deviations, the weights, and the rounding noise.
        strip = np.empty((width, 3, LANES), np.float32)
        picks = (np.arange(LANES) * cells).astype(np.uint32)
        for top in range(0, rows, LANES):
            for column in range(0, width, LANES):
                source, target = top * stride + 4 * column, address_of(strip) + 3 * _VECTOR * column
                transpose_block(address_of(levels) + source, stride, target, 3 * _VECTOR)
                transpose_block(address_of(wanted) + source, stride, target + _VECTOR, 3 * _VECTOR)

            errors, worst, misses, row_noise = floats(0.0), floats(0.0), floats(0.0), floats(0.0)
            peak = floats(0.0)
            for cell in range(cells):
                at = address_of(grid) + 4 * (top * cells + cell)
                scale = gather(at, address_of(picks))
                zero = gather(at + grid.strides[0], address_of(picks))
                center = gather(at + 2 * grid.strides[0], address_of(picks))
                unit = absolute(scale)
                inverse = select(unit > 1e-37, 1.0 / scale, 0.0)
                moved = least_scale + drift * (absolute(scale - middle) + _NEAR_OFFSET * middle)
                share = slack + moved * absolute(inverse)
                size, clipped, rounding, noise = floats(0.0), floats(0.0), floats(0.0), floats(0.0)
                least, most, excess = floats(0.0), floats(0.0), floats(0.0)
                for place in range(starts[cell], starts[cell + 1]):
                    at = address_of(strip) + 3 * _VECTOR * int(order[place])
                    level, weight = load_floats(at), load_floats(at + _VECTOR)
                    ideal = multiply_add(weight - center, inverse, zero)
                    ideal = smaller(larger(ideal, floats(lowest)), floats(highest))
                    if is_integer:
                        nearest, spacing = (ideal + _ROUNDER) - _ROUNDER, floats(1.0)
                    elif is_codebook:
                        below, above = floats(codebook[0]), floats(codebook[1])
                        for entry in range(1, len(codebook) - 1):
                            is_past = ideal > codebook[entry]
                            below = select(is_past, floats(codebook[entry]), below)
                            above = select(is_past, floats(codebook[entry + 1]), above)
                        nearest, spacing = select(ideal - below < above - ideal, below, above), above - below
                    else:
                        exponent = larger(bits_of(absolute(ideal)) >> 23, words(least_normal))
                        spacing = from_bits((exponent - mantissa_bits) << 23)
                        nearest = (ideal + spacing * _ROUNDER) - spacing * _ROUNDER
                        spacing = larger(spacing, floats(_FINEST_SPACING))
                    error = multiply_add(level - zero, scale, center) - weight
                    plain = multiply_add(nearest - zero, scale, center) - weight
                    reached = multiply_add(ideal - zero, scale, center)
                    beyond = absolute(level - ideal) - absolute(nearest - ideal)
                    beyond = (beyond - multiply_add(share, absolute(ideal - zero), range_slack)) * unit
                    beyond = beyond - 2 * least_scale
                    step = larger(spacing * unit, floats(least_step))
                    is_miss = beyond > 0.0
                    variance = step * step * (1 / 12)
                    store_floats(at, select(is_miss, (level - nearest) * scale, 0.0))
                    store_floats(at + _VECTOR, reached)
                    store_floats(at + 2 * _VECTOR, variance)
                    misses = misses + select(is_miss, floats(1.0), 0.0)
                    excess = larger(beyond if is_integer else beyond / step, excess)
                    least, most = smaller(weight, least), larger(weight, most)
                    size, noise = multiply_add(weight, weight, size), noise + variance
                    clipped = multiply_add(reached - weight, reached - weight, clipped)
                    rounding = multiply_add(plain, plain, rounding)
                    errors, worst = multiply_add(error, error, errors), larger(absolute(error), worst)
                if is_integer:
                    excess = excess / larger(unit, floats(least_step))
                at = address_of(by_cell) + 4 * (cell * rows + top)
                for slot, values in enumerate((size, clipped, least, most, excess)):
                    store_floats(at + slot * by_cell.strides[0], values)
                row_noise = row_noise + smaller(rounding, noise * _MOST_CLIPPING)
                peak = larger(larger(most, 0.0 - least), peak)
            row_noise = row_noise / len(order)
            for slot, values in enumerate((errors, worst, peak, misses, row_noise)):
                store_floats(address_of(by_row) + 4 * (slot * rows + top), values)
            if lane_max(misses) == 0:
                continue

            for cell in range(cells):
                along, sizes, offset = floats(0.0), floats(0.0), floats(0.0)
                total, energy = floats(0.0), floats(0.0)
                for place in range(starts[cell], starts[cell + 1]):
                    column = int(order[place])
                    at = address_of(strip) + 3 * _VECTOR * column
                    gap, reached = load_floats(at), load_floats(at + _VECTOR)
                    variance = load_floats(at + 2 * _VECTOR)
                    typical = (variance + row_noise) * 0.5
                    trust = 1.0 / multiply_add(typical, column_noise[column], variance)
                    trusted = trust * gap
                    terms = trusted * reached, trust * reached * reached, trusted, trust, trusted * gap
                    along, sizes, offset = along + terms[0], sizes + terms[1], offset + terms[2]
                    total, energy = total + terms[3], energy + terms[4]
                    at = address_of(by_column) + column * by_column.strides[0]
                    _add(at, 0, terms[0])
                    _add(at, 1, terms[1])
                    _add(at, 2, terms[4])
                    _add(at, 3, select(gap != 0.0, floats(1.0), 0.0))
                    if has_offsets:
                        _add(at, 4, trusted)
                        _add(at, 5, trust)
                    if learns:
                        _add(at, 6, smaller(gap * gap / typical, floats(_MOST_NOISE)))
                at = address_of(by_cell) + 4 * (cell * rows + top)
                for slot, values in enumerate((along, sizes, offset, total, energy)):
                    store_floats(at + (5 + slot) * by_cell.strides[0], values)
        strip[0, 0, 0] = picks[0] = 0  # keeps the buffers alive while they are read by address

    return deviations
