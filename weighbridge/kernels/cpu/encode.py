"""The kernel that takes dense rows to scales and packed codes. `kernels.encode` states its arithmetic."""

from functools import cache
from typing import NamedTuple

import numpy as np

from weighbridge.ir.dtypes import Array
from weighbridge.kernels.cpu.jit import Kernel, helper, kernel
from weighbridge.kernels.cpu.lanes import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    absolute,
    lane_max,
    larger,
    narrow,
    smaller,
    widen,
)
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
    load_unsigned,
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
_INTEGER, _FLOAT, _CODEBOOK = range(3)

# Adding this and taking it away again rounds a float32 to a whole number, ties to even.
_ROUNDER = 1.5 * 2**23
_SIGN, _EXPONENT = 0x80000000, 0x7F800000
# A candidate is five vectors, and these are their offsets.
_STORED, _STEP, _ZERO, _CENTER, _INVERSE, _CANDIDATE = range(0, 6 * VECTOR, VECTOR)
_ERROR = _INVERSE


class Settings(NamedTuple):
    """Numbers that the kernel reads as it runs, so that few variants of it need compiling."""

    source_kind: int
    columns: int
    # Columns of a cell, and of the run of cells that is worked on at once: all, or a multiple of 256.
    width: int
    run: int
    # Rows that share a row of given parameters.
    height: int
    bits: int
    midpoint: int
    mantissa_bits: int
    least_exponent: int
    has_zeros: bool
    scale_kind: int
    largest: np.float32
    reach: np.float32
    multiplier: np.float32
    least_scale: np.float32
    most_scale: np.float32


@kernel()
def block_extremes(patterns: Array, height: int, width: int, extremes: Array) -> None:
    """The bits of each block's lowest and highest float, zero included, from signed integers of their size.

    Floats of one sign have the order of their bits, in which infinity and NaN come last.
    """
    rows, columns = patterns.shape
    narrowed = patterns.dtype.type
    sign = narrowed(np.iinfo(patterns.dtype).min)
    for block in range(extremes.shape[0]):
        extremes[block] = 0
        for row in range(block * height, min((block + 1) * height, rows)):
            for cell in range(extremes.shape[1]):
                below, above = extremes[block, cell, 0], extremes[block, cell, 1]
                for column in range(np.uint64(cell * width), np.uint64(min((cell + 1) * width, columns))):
                    pattern = patterns[row, column]
                    below, above = max(below, narrowed(pattern ^ sign)), max(above, pattern)
                extremes[block, cell, 0], extremes[block, cell, 1] = below, above
        for cell in range(extremes.shape[1]):
            extremes[block, cell, 0] ^= sign


@helper
def _rounder(magnitudes: Vector, mantissa_bits: int, least_exponent: int) -> Vector:
    """At this size one float32 step is one step of the minifloat, so adding it rounds."""
    binade = larger(bits_of(magnitudes) & _EXPONENT, words(least_exponent << 23))
    return from_bits(binade + ((23 - mantissa_bits) << 23))


@helper
def _minifloat(magnitudes: Vector, mantissa_bits: int, least_exponent: int) -> tuple[Vector, Vector]:
    """The codes and the values of the nearest minifloats, for magnitudes in their range."""
    rounder = _rounder(magnitudes, mantissa_bits, least_exponent)
    first = (least_exponent + 23 - mantissa_bits) << mantissa_bits
    steps = bits_of(magnitudes + rounder) - bits_of(rounder)
    return steps + (bits_of(rounder) >> (23 - mantissa_bits)) - first, (magnitudes + rounder) - rounder


@helper
def _nearest_scales(wanted: Vector, kind: int) -> tuple[Vector, Vector]:
    """The bits and the values, for positive scales in range. Powers of two round up, so as not to clip."""
    pattern = bits_of(wanted)
    if kind == BFLOAT16:
        pattern = pattern + 0x7FFF + ((pattern >> 16) & 1)
        return pattern >> 16, from_bits(pattern & 0xFFFF0000)
    if kind == E4M3:
        return _minifloat(wanted, 3, 121)
    if kind == FLOAT16:
        return _minifloat(wanted, 10, 113)
    if kind == E8M0:
        return (pattern + 0x7FFFFF) >> 23, from_bits((pattern + 0x7FFFFF) & _EXPONENT)
    return pattern, wanted


@helper
def _nearest(
    scaled: Vector, zero: Vector, codebook: int, kind: int, settings: Settings
) -> tuple[Vector, Vector]:
    """The nearest codes, and their levels less the zero point. Minifloats take magnitudes."""
    if kind == _FLOAT:
        bounded = smaller(scaled, floats(settings.largest))
        return _minifloat(bounded, settings.mantissa_bits, settings.least_exponent)
    if kind == _INTEGER:
        level = (smaller(larger(scaled, 0.0 - zero), settings.largest - zero) + _ROUNDER) - _ROUNDER
        return to_words(level + zero), level
    code = words(0)
    for border in range(LANES, 2 * LANES - 1):
        code = select(scaled > from_bits(load_unsigned(codebook + 4 * border, 4)), code + 1, code)
    return code, look_up(load_floats(codebook), code)


@helper
def _propose(
    cell: int,
    count: int,
    table: int,
    trials: Array,
    codebook: int,
    kind: int,
    centered: bool,
    settings: Settings,
) -> Vector:
    """Writes a candidate for each trial, and returns the bits of the cell's largest magnitudes."""
    below, above, total = words(0), words(0), floats(0.0)
    for column in range(count):
        pattern = load_words(cell + column * VECTOR)
        below, above = larger(pattern ^ _SIGN, below), larger(pattern, above)
        total = total + from_bits(pattern)
    depth, highest, mean, squares = from_bits(below), from_bits(above), total / count, floats(0.0)
    ideal = (highest + depth if settings.has_zeros else from_bits(larger(above, below))) / settings.reach
    for column in range(count if kind == _CODEBOOK else 0):
        gap = load_floats(cell + column * VECTOR) - mean
        squares = squares + gap * gap
    for trial in range(len(trials)):
        gain, factor = trials[trial, 0], trials[trial, 1]
        if kind == _CODEBOOK:
            ideal = highest + depth if factor else square_root(squares / count)
        wanted = smaller(larger(ideal * gain, floats(settings.least_scale)), floats(settings.most_scale))
        stored, scale = _nearest_scales(wanted, settings.scale_kind)
        step, zero, center = scale * settings.multiplier, floats(settings.midpoint), floats(0.0)
        if kind == _INTEGER and settings.has_zeros:
            zero = (smaller(depth * factor / step, floats(settings.largest)) + _ROUNDER) - _ROUNDER
        if kind == _CODEBOOK:
            levels = load_floats(codebook)
            ends = highest - lane(levels, LANES - 1) * step, (0.0 - depth) - lane(levels, 0) * step
            center = select(highest - mean > mean + depth, ends[0], ends[1]) if factor else mean
        elif centered:
            # Whole steps from zero, so that the codes can go on to a format with zero points.
            center, zero = step * zero * -1.0, floats(0.0)
        if centered and settings.scale_kind != FLOAT32:
            center = widen(narrow(center, settings.scale_kind), settings.scale_kind)
        at = table + trial * _CANDIDATE
        store_words(at + _STORED, stored)
        store_floats(at + _STEP, step)
        store_floats(at + _ZERO, zero)
        store_floats(at + _CENTER, center)
        store_floats(at + _INVERSE, 1.0 / step)
    return larger(below, above)


@helper
def _squared_errors(
    values: Vector, candidate: int, codebook: int, kind: int, centered: bool, settings: Settings
) -> Vector:
    step, inverse = load_floats(candidate + _STEP), load_floats(candidate + _INVERSE)
    if kind == _FLOAT:
        values, step, inverse = absolute(values), absolute(step), absolute(inverse)
    if centered:
        values = values - load_floats(candidate + _CENTER)
    error = (
        _nearest(values * inverse, load_floats(candidate + _ZERO), codebook, kind, settings)[1] * step
        - values
    )
    return error * error


@helper
def _choose(
    cell: int,
    count: int,
    table: int,
    candidates: int,
    codebook: int,
    kind: int,
    centered: bool,
    settings: Settings,
) -> None:
    """Moves each lane's best candidate to the first place, with its error in place of its inverse."""
    stored, step = load_words(table + _STORED), load_floats(table + _STEP)
    zero, center, least = load_floats(table + _ZERO), load_floats(table + _CENTER), floats(np.inf)
    # In pairs, since one sum alone would wait for its own additions.
    for index in range(0, candidates, 2):
        first, second = table + index * _CANDIDATE, table + min(index + 1, candidates - 1) * _CANDIDATE
        one, other = floats(0.0), floats(0.0)
        for column in range(count):
            values = load_floats(cell + column * VECTOR)
            one = one + _squared_errors(values, first, codebook, kind, centered, settings)
            other = other + _squared_errors(values, second, codebook, kind, centered, settings)
        for at, total in ((first, one), (second, other)):
            is_better = total < least
            least, stored = smaller(total, least), select(is_better, load_words(at + _STORED), stored)
            step = select(is_better, load_floats(at + _STEP), step)
            if kind == _INTEGER:
                zero = select(is_better, load_floats(at + _ZERO), zero)
            if centered:
                center = select(is_better, load_floats(at + _CENTER), center)
    store_words(table + _STORED, stored)
    store_floats(table + _STEP, step)
    store_floats(table + _ZERO, zero)
    store_floats(table + _CENTER, center)
    store_floats(table + _ERROR, least)


@helper
def _encode(
    cell: int, count: int, table: int, codebook: int, kind: int, centered: bool, settings: Settings
) -> None:
    """Replaces the values by their codes under the first candidate."""
    step, zero, center = load_floats(table + _STEP), load_floats(table + _ZERO), load_floats(table + _CENTER)
    divisor = select(step == 0.0, np.inf, step)
    for column in range(count):
        values = load_floats(cell + column * VECTOR)
        scaled = (values - center if centered else values) / divisor
        code = _nearest(absolute(scaled) if kind == _FLOAT else scaled, zero, codebook, kind, settings)[0]
        if kind == _FLOAT:
            code = code | select(scaled < 0.0, words(settings.midpoint), 0)
        store_words(cell + column * VECTOR, code)


@helper
def _pack(strip: int, count: int, bits: int) -> None:
    """Replaces each 32 codes by `bits` words, from the start of the strip on."""
    writing = strip
    for first in range(0, count, 32):
        word, filled = words(0), 0
        for column in range(32):
            code = load_words(strip + (first + column) * VECTOR)
            word, filled = word | (code << filled), filled + bits
            if filled >= 32:
                store_words(writing, word)
                filled, writing = filled - 32, writing + VECTOR
                word = code >> (bits - filled) if filled else words(0)


@helper
def _scatter(address: int, stride: int, size: int, values: Vector) -> None:
    """One number of `size` bytes into each of eight rows."""
    if size == 1:
        for row in range(LANES):
            store_unsigned(address + row * stride, 1, lane(values, row))
    elif size == 2:
        for row in range(LANES):
            store_unsigned(address + row * stride, 2, lane(values, row))
    elif size == 4:
        for row in range(LANES):
            store_unsigned(address + row * stride, 4, lane(values, row))


@cache
def encode_kernel(element_kind: str, centered: bool) -> Kernel:
    """Returns the bits of the largest magnitude, and of the largest scale, if there are trials.

    `source` holds the bytes of a multiple of eight rows. A cell's candidates are its entry in `given`, if
    that is not empty, and one for each of `trials`. `given` is [scale bits, step, zero, center] by [row of
    cells, cell]. A trial is a gain and a factor. `levels` is a codebook and its borders. The outputs are
    bytes by row, and those without columns are left out. The rows of `stream` are whole vectors.
    """
    kind = {"int": _INTEGER, "float": _FLOAT, "codebook": _CODEBOOK}[element_kind]

    @kernel(element_kind, centered)
    def encode(
        source: Array,
        settings: Settings,
        given: Array,
        trials: Array,
        levels: Array,
        stream: Array,
        scales: Array,
        zeros: Array,
        centers: Array,
        errors: Array,
    ) -> tuple[int, int]:
        columns, width, run, bits = settings.columns, settings.width, settings.run, settings.bits
        cells, codebook = (columns + width - 1) // width, address_of(levels)
        scale_size, rivals = scales.shape[1] // cells, min(given.shape[1], 1)
        candidates = rivals + len(trials)
        table_size, cells_of_run = candidates * _CANDIDATE, (run + width - 1) // width
        buffer = np.zeros((run + SPARE_COLUMNS + 2) * VECTOR + cells_of_run * table_size, np.uint8)
        picks = aligned(buffer)
        tables = picks + VECTOR
        strip = tables + cells_of_run * table_size
        peak, top_scale = words(0), words(0)
        for top in range(0, len(source), LANES):
            rows = address_of(source) + top * source.shape[1]
            for row in range(LANES * rivals):
                given_row = min((top + row) // settings.height, given.shape[1] - 1)
                store_unsigned(picks + 4 * row, 4, given_row * given.shape[2])
            for left in range(0, columns, run):
                length, first = min(run, columns - left), left // width
                present = (length + width - 1) // width
                load_strip(rows, source.shape[1], settings.source_kind, left, length, strip)
                # Each step goes over all cells of the run, so that the CPU overlaps their divisions.
                for index in range(present * rivals):
                    table, at = tables + index * table_size, 4 * min(first + index, given.shape[2] - 1)
                    for part in range(4):
                        entries = gather(address_of(given) + part * given.strides[0] + at, picks)
                        store_floats(table + part * VECTOR, entries)
                    step = load_floats(table + _STEP)
                    store_floats(table + _INVERSE, select(step == 0.0, 0.0, 1.0 / step))
                for index in range(present if len(trials) else 0):
                    cell, count = strip + index * width * VECTOR, min(width, length - index * width)
                    table = tables + index * table_size + rivals * _CANDIDATE
                    peak = larger(
                        _propose(cell, count, table, trials, codebook, kind, centered, settings), peak
                    )
                for index in range(present if candidates > 1 or errors.shape[1] else 0):
                    cell, count = strip + index * width * VECTOR, min(width, length - index * width)
                    _choose(
                        cell,
                        count,
                        tables + index * table_size,
                        candidates,
                        codebook,
                        kind,
                        centered,
                        settings,
                    )
                for index in range(present):
                    table, place = tables + index * table_size, top * cells + first + index
                    stored = load_words(table + _STORED)
                    top_scale = larger(stored, top_scale)
                    _scatter(address_of(scales) + place * scale_size, scales.shape[1], scale_size, stored)
                    if zeros.shape[1]:
                        _scatter(address_of(zeros) + place, cells, 1, to_words(load_floats(table + _ZERO)))
                    if centered:
                        center = load_floats(table + _CENTER)
                        stored = bits_of(center) if scale_size == 4 else narrow(center, settings.scale_kind)
                        _scatter(
                            address_of(centers) + place * scale_size, scales.shape[1], scale_size, stored
                        )
                    if errors.shape[1]:
                        _scatter(address_of(errors) + 4 * place, 4 * cells, 4, load_words(table + _ERROR))
                if not bits:
                    continue
                for index in range(present):
                    cell, count = strip + index * width * VECTOR, min(width, length - index * width)
                    _encode(cell, count, tables + index * table_size, codebook, kind, centered, settings)
                for column in range(length, (length + 31) & -32):
                    store_words(strip + column * VECTOR, words(0))
                # As constants, the usual widths unroll.
                if bits == 4:
                    _pack(strip, length, 4)
                elif bits == 8:
                    _pack(strip, length, 8)
                else:
                    _pack(strip, length, bits)
                target = address_of(stream) + top * stream.shape[1] + left * bits // 8
                for word in range(0, (length * bits + 31) // 32, LANES):
                    transpose_block(strip + word * VECTOR, VECTOR, target + 4 * word, stream.shape[1])
        buffer[0] = 0  # keeps the buffer alive while it is read by address
        return lane_max(peak), lane_max(top_scale)

    return encode
