"""One cell of a strip: the scales that it tries, the best of them, and its codes under that."""

from typing import Any, NamedTuple

import numpy as np

from weighbridge.ir.dtypes import Array
from weighbridge.kernels.cpu.jit import helper
from weighbridge.kernels.cpu.lanes import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    absolute,
    larger,
    narrow,
    smaller,
    widen,
)
from weighbridge.kernels.cpu.simd import (
    Vector,
    bits_of,
    from_bits,
    load_unsigned,
    prefetch,
    select,
    square_root,
    store_floats,
    store_words,
    to_words,
)
from weighbridge.kernels.cpu.strips import (
    VECTOR,
    floats,
    load_floats,
    load_words,
    words,
)

# Kinds of scales, after the dense ones.
E4M3, E8M0 = 3, 4
INTEGER, FLOAT, CODEBOOK = range(3)
# Of a codebook.
ENTRIES = 8

# Adding this and taking it away again rounds a float32 to a whole number, ties to even.
_ROUNDER = 1.5 * 2**23
_SIGN, _EXPONENT = 0x80000000, 0x7F800000
# A candidate is five vectors, and these are their offsets.
STORED, STEP, ZERO, CENTER, INVERSE, CANDIDATE = range(0, 6 * VECTOR, VECTOR)
ERROR = INVERSE
# Two vectors: codes, and their values.
_Rounded = Any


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


@helper
def _rounder(magnitudes: Vector, mantissa_bits: int, least_exponent: int) -> Vector:
    """At this size one float32 step is one step of the minifloat, so adding it rounds."""
    binade = larger(bits_of(magnitudes) & _EXPONENT, words(least_exponent << 23))
    return from_bits(binade + ((23 - mantissa_bits) << 23))


@helper
def _minifloat(magnitudes: Vector, mantissa_bits: int, least_exponent: int) -> _Rounded:
    """The codes and the values of the nearest minifloats, for magnitudes in their range."""
    rounder = _rounder(magnitudes, mantissa_bits, least_exponent)
    first = (least_exponent + 23 - mantissa_bits) << mantissa_bits
    steps = bits_of(magnitudes + rounder) - bits_of(rounder)
    return steps + (bits_of(rounder) >> (23 - mantissa_bits)) - first, (magnitudes + rounder) - rounder


@helper
def _nearest_scales(wanted: Vector, kind: int) -> _Rounded:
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
def _entry(codebook: int, index: int) -> Vector:
    return from_bits(words(load_unsigned(codebook + 4 * index, 4)))


@helper
def _nearest(scaled: Vector, zero: Vector, codebook: int, kind: int, settings: Settings) -> _Rounded:
    """The nearest codes, and their levels less the zero point. Minifloats take magnitudes."""
    if kind == FLOAT:
        bounded = smaller(scaled, floats(settings.largest))
        return _minifloat(bounded, settings.mantissa_bits, settings.least_exponent)
    if kind == INTEGER:
        level = (smaller(larger(scaled, 0.0 - zero), settings.largest - zero) + _ROUNDER) - _ROUNDER
        return to_words(level + zero), level
    code, level = words(0), _entry(codebook, 0)
    for index in range(1, ENTRIES):
        is_past = scaled > _entry(codebook, ENTRIES + index - 1)
        code, level = select(is_past, code + 1, code), select(is_past, _entry(codebook, index), level)
    return code, level


@helper
def propose(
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
    for column in range(count if kind == CODEBOOK else 0):
        gap = load_floats(cell + column * VECTOR) - mean
        squares = squares + gap * gap
    for trial in range(len(trials)):
        gain, factor = trials[trial, 0], trials[trial, 1]
        if kind == CODEBOOK:
            ideal = highest + depth if factor else square_root(squares / count)
        wanted = smaller(larger(ideal * gain, floats(settings.least_scale)), floats(settings.most_scale))
        stored, scale = _nearest_scales(wanted, settings.scale_kind)
        step, zero, center = scale * settings.multiplier, floats(settings.midpoint), floats(0.0)
        if kind == INTEGER and settings.has_zeros:
            zero = (smaller(depth * factor / step, floats(settings.largest)) + _ROUNDER) - _ROUNDER
        if kind == CODEBOOK:
            ends = highest - _entry(codebook, ENTRIES - 1) * step, (0.0 - depth) - _entry(codebook, 0) * step
            center = select(highest - mean > mean + depth, ends[0], ends[1]) if factor else mean
        elif centered:
            # Whole steps from zero, so that the codes can go on to a format with zero points.
            center, zero = step * zero * -1.0, floats(0.0)
        if centered and settings.scale_kind != FLOAT32:
            center = widen(narrow(center, settings.scale_kind), settings.scale_kind)
        at = table + trial * CANDIDATE
        store_words(at + STORED, stored)
        store_floats(at + STEP, step)
        store_floats(at + ZERO, zero)
        store_floats(at + CENTER, center)
        store_floats(at + INVERSE, 1.0 / step)
    return larger(below, above)


@helper
def _squared_errors(
    values: Vector, candidate: int, codebook: int, kind: int, centered: bool, settings: Settings
) -> Vector:
    step, inverse = load_floats(candidate + STEP), load_floats(candidate + INVERSE)
    if kind == FLOAT:
        values, step, inverse = absolute(values), absolute(step), absolute(inverse)
    if centered:
        values = values - load_floats(candidate + CENTER)
    error = (
        _nearest(values * inverse, load_floats(candidate + ZERO), codebook, kind, settings)[1] * step - values
    )
    return error * error


@helper
def choose(
    cell: int,
    count: int,
    table: int,
    candidates: int,
    ahead: int,
    pace: int,
    codebook: int,
    kind: int,
    centered: bool,
    settings: Settings,
) -> None:
    """Moves each lane's best candidate to the first place, with its error in place of its inverse."""
    stored, step = load_words(table + STORED), load_floats(table + STEP)
    zero, center, least = load_floats(table + ZERO), load_floats(table + CENTER), floats(np.inf)
    # In pairs, since one sum alone would wait for its own additions.
    for index in range(0, candidates, 2):
        first, second = table + index * CANDIDATE, table + min(index + 1, candidates - 1) * CANDIDATE
        one, other = floats(0.0), floats(0.0)
        for column in range(count):
            values = load_floats(cell + column * VECTOR)
            prefetch(ahead + pace * column)
            one = one + _squared_errors(values, first, codebook, kind, centered, settings)
            other = other + _squared_errors(values, second, codebook, kind, centered, settings)
        for at, total in ((first, one), (second, other)):
            is_better = total < least
            least, stored = smaller(total, least), select(is_better, load_words(at + STORED), stored)
            step = select(is_better, load_floats(at + STEP), step)
            if kind == INTEGER:
                zero = select(is_better, load_floats(at + ZERO), zero)
            if centered:
                center = select(is_better, load_floats(at + CENTER), center)
    store_words(table + STORED, stored)
    store_floats(table + STEP, step)
    store_floats(table + ZERO, zero)
    store_floats(table + CENTER, center)
    store_floats(table + ERROR, least)


@helper
def to_codes(
    cell: int,
    count: int,
    table: int,
    ahead: int,
    pace: int,
    codebook: int,
    kind: int,
    centered: bool,
    settings: Settings,
) -> None:
    """Replaces the values by their codes under the first candidate."""
    step, zero, center = load_floats(table + STEP), load_floats(table + ZERO), load_floats(table + CENTER)
    divisor = select(step == 0.0, np.inf, step)
    for column in range(count):
        values = load_floats(cell + column * VECTOR)
        prefetch(ahead + pace * column)
        scaled = (values - center if centered else values) / divisor
        code = _nearest(absolute(scaled) if kind == FLOAT else scaled, zero, codebook, kind, settings)[0]
        if kind == FLOAT:
            code = code | select(scaled < 0.0, words(settings.midpoint), 0)
        store_words(cell + column * VECTOR, code)
