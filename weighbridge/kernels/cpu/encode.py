"""The kernel that takes dense rows to scales and packed codes. `kernels.encode` states its arithmetic."""

from functools import cache

import numpy as np

from weighbridge.ir.dtypes import Array
from weighbridge.kernels.cpu.jit import Kernel, helper, kernel
from weighbridge.kernels.cpu.lanes import FLOAT32, absolute, larger, narrow, smaller, widen
from weighbridge.kernels.cpu.simd import (
    LANES,
    Vector,
    address_of,
    bits_of,
    floats,
    from_bits,
    gather,
    lane,
    load_floats,
    load_words,
    look_up,
    select,
    square_root,
    store_floats,
    store_unsigned,
    store_words,
    to_words,
    transpose_block,
    words,
)
from weighbridge.kernels.cpu.strips import SPARE_COLUMNS, VECTOR, aligned, load_strip

# Kinds of scales, after the dense ones.
E4M3, E8M0 = 3, 4

# Adding this and taking it away again rounds a float32 to a whole number, ties to even.
_ROUNDER = 1.5 * 2**23
_SIGN, _EXPONENT = 0x80000000, 0x7F800000
# A candidate is five vectors, and these are their offsets.
_STORED, _STEP, _ZERO, _CENTER, _INVERSE, _CANDIDATE = range(0, 6 * VECTOR, VECTOR)


@kernel()
def block_extremes(patterns: Array, height: int, width: int, extremes: Array) -> None:
    """The bits of each block's lowest and highest float, zero included, from signed integers of their size.

    Floats of one sign have the order of their bits, in which infinity and NaN come last.
    """
    rows, columns = patterns.shape
    below, above = np.empty(columns, patterns.dtype), np.empty(columns, patterns.dtype)
    sign = np.iinfo(patterns.dtype).min
    narrowed = patterns.dtype.type
    for block in range(extremes.shape[0]):
        for column in range(columns):
            below[column] = above[column] = 0
        for row in range(block * height, min((block + 1) * height, rows)):
            for column in range(columns):
                below[column] = max(below[column], narrowed(patterns[row, column] ^ sign))
                above[column] = max(above[column], patterns[row, column])
        for cell in range(extremes.shape[1]):
            lowest = highest = narrowed(0)
            for column in range(cell * width, min((cell + 1) * width, columns)):
                lowest, highest = max(lowest, below[column]), max(highest, above[column])
            extremes[block, cell, 0], extremes[block, cell, 1] = lowest ^ sign, highest


@helper
def _stored(values: Vector, kind: int) -> tuple[Vector, Vector]:
    """The bits and the values of the nearest numbers of a kind. Powers of two round up, so as not to clip."""
    pattern = bits_of(values)
    if kind == FLOAT32:
        return pattern, values
    if kind == E8M0:
        return (pattern + 0x7FFFFF) >> 23, from_bits((pattern + 0x7FFFFF) & _EXPONENT)
    if kind == E4M3:
        rounder = _rounder(values, 3, 121)
        return _minifloat_code(values, rounder, 3, 121), (values + rounder) - rounder
    halves = narrow(values, kind)
    return halves, widen(halves, kind)


@helper
def _rounder(magnitudes: Vector, mantissa_bits: int, least_exponent: int) -> Vector:
    """At this size one float32 step is one step of the minifloat, so adding it rounds."""
    binade = larger(bits_of(magnitudes) & _EXPONENT, words(least_exponent << 23))
    return from_bits(binade + ((23 - mantissa_bits) << 23))


@helper
def _minifloat_code(magnitudes: Vector, rounder: Vector, mantissa_bits: int, least_exponent: int) -> Vector:
    steps = bits_of(magnitudes + rounder) - bits_of(rounder)
    first = (least_exponent + 23 - mantissa_bits) << mantissa_bits
    return steps + (bits_of(rounder) >> (23 - mantissa_bits)) - first


@helper
def _codebook_code(scaled: Vector, borders: Vector) -> Vector:
    """How many of seven ascending borders lie below."""
    code = select(scaled > lane(borders, 3), words(4), 0)
    code = code | select(scaled > look_up(borders, code | 1), words(2), 0)
    return code | select(scaled > look_up(borders, code), words(1), 0)


@helper
def _scatter(address: int, stride: int, size: int, values: Vector) -> None:
    """One number of `size` bytes into each of eight rows."""
    if size == 1:
        for row in range(LANES):
            store_unsigned(address + row * stride, 1, lane(values, row))
    elif size == 2:
        for row in range(LANES):
            store_unsigned(address + row * stride, 2, lane(values, row))
    else:
        for row in range(LANES):
            store_unsigned(address + row * stride, 4, lane(values, row))


@cache
def encode_kernel(kind: str, has_centers: bool) -> Kernel:
    """Returns the bits of the largest magnitude, and of the largest scale, among cells that had trials.

    `source` holds the bytes of a multiple of eight rows. A cell's candidates are its entry in `given`, if
    that is not empty, and one for each of `trials`. `given` is [scale bits, step, zero, center] by [rows of
    cells, cells], and a row of its cells serves `height` rows. A trial is a gain and a factor. `codebook` is
    eight levels and their borders. The outputs are bytes by row, and those without columns are left out;
    the rows of `stream` are whole vectors.
    """
    is_integer, is_codebook, is_float = kind == "int", kind == "codebook", kind == "float"

    @kernel(kind, has_centers)
    def encode(
        source: Array,
        layout: tuple[int, ...],
        settings: tuple[float, ...],
        given: Array,
        trials: Array,
        codebook: Array,
        stream: Array,
        scales: Array,
        zeros: Array,
        centers: Array,
        errors: Array,
    ) -> tuple[int, int]:
        source_kind, columns, height, width, scale_kind, bits, midpoint, mantissa_bits, least_exponent = (
            layout
        )
        largest, reach, multiplier, least_scale, most_scale = settings
        cells = (columns + width - 1) // width
        has_zeros, scale_size = zeros.shape[1] > 0, scales.shape[1] // cells
        first_trial = 1 if given.shape[1] else 0
        candidates, packed_words = first_trial + len(trials), stream.shape[1] // 4
        buffer = np.empty((width + SPARE_COLUMNS + packed_words + 5 * candidates + 4) * VECTOR, np.uint8)
        picks = aligned(buffer)
        table = picks + VECTOR
        strip = table + candidates * _CANDIDATE
        packed = strip + (width + SPARE_COLUMNS) * VECTOR
        levels, borders = load_floats(address_of(codebook)), load_floats(address_of(codebook) + VECTOR)
        peak, top_scale = words(0), words(0)
        for top in range(0, len(source), LANES):
            for row in range(LANES * first_trial):
                given_row = min((top + row) // height, given.shape[1] - 1)
                store_unsigned(picks + 4 * row, 4, given_row * given.shape[2])
            rows = address_of(source) + top * source.shape[1]
            word, filled, writing = words(0), 0, packed
            for cell in range(cells):
                count = min(width, columns - cell * width)
                load_strip(rows, source.shape[1], source_kind, cell * width, count, strip)
                for part in range(4 * first_trial):
                    at = address_of(given) + part * given.strides[0] + 4 * min(cell, given.shape[2] - 1)
                    store_floats(table + part * VECTOR, gather(at, picks))
                if first_trial:
                    step = load_floats(table + _STEP)
                    store_floats(table + _INVERSE, select(step == 0.0, 0.0, 1.0 / step))

                if len(trials):
                    below, above, total = words(0), words(0), floats(0.0)
                    for column in range(count):
                        pattern = load_words(strip + column * VECTOR)
                        below, above = larger(pattern ^ _SIGN, below), larger(pattern, above)
                        if is_codebook:
                            total = total + from_bits(pattern)
                    peak = larger(larger(below, above), peak)
                    depth, highest = from_bits(below), from_bits(above)
                    ideal = (highest + depth if has_zeros else larger(highest, depth)) / reach
                    if is_codebook:
                        mean, total = total / count, floats(0.0)
                        for column in range(count):
                            gap = load_floats(strip + column * VECTOR) - mean
                            total = total + gap * gap
                        deviation = square_root(total / count)
                    for trial in range(len(trials)):
                        gain, factor = trials[trial, 0], trials[trial, 1]
                        if is_codebook:
                            ideal = highest + depth if factor else deviation
                        wanted = smaller(larger(ideal * gain, floats(least_scale)), floats(most_scale))
                        stored, scale = _stored(wanted, scale_kind)
                        step, zero, center = scale * multiplier, floats(midpoint), floats(0.0)
                        if is_integer and has_zeros:
                            zero = (smaller(depth * factor / step, floats(largest)) + _ROUNDER) - _ROUNDER
                        if is_codebook:
                            is_high = highest - mean > mean + depth
                            ends = highest - lane(levels, 7) * step, (0.0 - depth) - lane(levels, 0) * step
                            center = select(is_high, ends[0], ends[1]) if factor else mean
                        elif has_centers:
                            # Whole steps from zero, so that the codes can go on to a format with zero points.
                            center, zero = step * zero * -1.0, floats(0.0)
                        at = table + (first_trial + trial) * _CANDIDATE
                        store_words(at + _STORED, stored)
                        store_floats(at + _STEP, step)
                        store_floats(at + _ZERO, zero)
                        store_floats(at + _CENTER, _stored(center, scale_kind)[1] if has_centers else center)
                        store_floats(at + _INVERSE, 1.0 / step)

                stored, step = load_words(table + _STORED), load_floats(table + _STEP)
                zero, center, least = load_floats(table + _ZERO), load_floats(table + _CENTER), floats(np.inf)
                for candidate in range(candidates if candidates > 1 or errors.shape[1] else 0):
                    at = table + candidate * _CANDIDATE
                    its_step, its_zero = load_floats(at + _STEP), load_floats(at + _ZERO)
                    its_center, inverse = load_floats(at + _CENTER), load_floats(at + _INVERSE)
                    size, total = absolute(its_step), floats(0.0)
                    if is_float:
                        inverse = absolute(inverse)
                    for column in range(count):
                        value = load_floats(strip + column * VECTOR)
                        if has_centers:
                            value = value - its_center
                        if is_integer:
                            bounded = smaller(larger(value * inverse, 0.0 - its_zero), largest - its_zero)
                            error = ((bounded + _ROUNDER) - _ROUNDER) * its_step - value
                        elif is_codebook:
                            error = (
                                look_up(levels, _codebook_code(value * inverse, borders)) * its_step - value
                            )
                        else:
                            value = absolute(value)
                            bounded = smaller(value * inverse, floats(largest))
                            rounder = _rounder(bounded, mantissa_bits, least_exponent)
                            error = ((bounded + rounder) - rounder) * size - value
                        total = total + error * error
                    is_better = total < least
                    least, step = select(is_better, total, least), select(is_better, its_step, step)
                    stored = select(is_better, load_words(at + _STORED), stored)
                    zero, center = select(is_better, its_zero, zero), select(is_better, its_center, center)

                top_scale = larger(stored, top_scale)
                for slot in range(4):
                    output = (scales, zeros, centers, errors)[slot]
                    if output.shape[1]:
                        values, item = stored, scale_size
                        if slot == 1:
                            values, item = to_words(zero), 1
                        elif slot == 2 and has_centers:
                            values = _stored(center, scale_kind)[0]
                        elif slot == 3:
                            values, item = bits_of(least), 4
                        stride = output.shape[1]
                        _scatter(address_of(output) + top * stride + cell * item, stride, item, values)

                divisor = select(step == 0.0, np.inf, step)
                for column in range(count if packed_words else 0):
                    value = load_floats(strip + column * VECTOR)
                    scaled = (value - center if has_centers else value) / divisor
                    if is_integer:
                        bounded = smaller(larger(scaled, 0.0 - zero), largest - zero)
                        code = to_words(((bounded + _ROUNDER) - _ROUNDER) + zero)
                    elif is_codebook:
                        code = _codebook_code(scaled, borders)
                    else:
                        bounded = smaller(absolute(scaled), floats(largest))
                        rounder = _rounder(bounded, mantissa_bits, least_exponent)
                        code = _minifloat_code(bounded, rounder, mantissa_bits, least_exponent)
                        code = code | select(scaled < 0.0, words(midpoint), 0)
                    word, filled = word | (code << filled), filled + bits
                    if filled >= 32:
                        store_words(writing, word)
                        filled, writing = filled - 32, writing + VECTOR
                        word = code >> (bits - filled)

            store_words(writing, word)
            for index in range(0, packed_words, LANES):
                target = address_of(stream) + top * stream.shape[1] + 4 * index
                transpose_block(packed + index * VECTOR, VECTOR, target, stream.shape[1])
        buffer[0] = 0  # keeps the buffer alive while it is read by address
        most = most_stored = 0
        for row in range(LANES):
            most, most_stored = max(most, int(lane(peak, row))), max(most_stored, int(lane(top_scale, row)))
        return most, most_stored

    return encode
