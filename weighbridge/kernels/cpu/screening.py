"""The kernel behind `kernels.screening`: packed codes against dense rows as stored, a strip at a time."""

from functools import cache
from typing import NamedTuple

import numpy as np

from weighbridge.ir.dtypes import Array
from weighbridge.kernels.cpu.jit import Kernel, helper, kernel
from weighbridge.kernels.cpu.lanes import absolute, larger, smaller
from weighbridge.kernels.cpu.simd import (
    address_of,
    bits_of,
    from_bits,
    load_at,
    multiply_add,
    prefetch,
    select,
    store_floats,
    store_unsigned,
    store_words,
    to_floats,
)
from weighbridge.kernels.cpu.strips import (
    LANES,
    RUN,
    SPARE_COLUMNS,
    VECTOR,
    ahead_of,
    aligned,
    floats,
    load_floats,
    load_strip,
    load_words,
    turn_block,
    words,
)

_SIGN, _EXPONENT = 0x80000000, 0x7F800000
_STRIP = (RUN + SPARE_COLUMNS) * VECTOR


class Settings(NamedTuple):
    source_kind: int
    columns: int
    width: int
    bits: int
    mantissa_bits: int
    least_exponent: int
    largest: np.float32
    slack: np.float32
    most_error: np.float32
    of_peak: np.float32
    of_size: np.float32


@helper
def _unpack(packed: int, count: int, bits: int, codes: int) -> None:
    """Each `bits` words become 32 codes."""
    for first in range(0, count, 32):
        for column in range(32):
            at, shift = packed + (first // 32 * bits + column * bits // 32) * VECTOR, column * bits % 32
            code = load_words(at) >> shift
            if shift + bits > 32:
                code = code | (load_words(at + VECTOR) << (32 - shift))
            store_words(codes + (first + column) * VECTOR, code & ((1 << bits) - 1))


@cache
def screen_kernel(element_kind: str) -> Kernel:
    """Writes `RowSums` from row `start` on, for the bytes of at least sixteen rows in `source`.

    The other arrays are those of a `Band`, from the same row on. Centers count only with `row_factors`.
    """
    is_integer = element_kind == "int"

    @kernel(element_kind)
    def screen(
        source: Array,
        stream: Array,
        scales: Array,
        zeros: Array,
        centers: Array,
        row_factors: Array,
        settings: Settings,
        sums: Array,
        start: int,
    ) -> None:
        columns, width, bits = settings.columns, settings.width, settings.bits
        largest, mantissa_bits, least_exponent = (
            settings.largest,
            settings.mantissa_bits,
            settings.least_exponent,
        )
        buffer = np.empty(3 * _STRIP + VECTOR, np.uint8)
        strip = aligned(buffer)
        codes, packed = strip + _STRIP, strip + 2 * _STRIP
        for row in range(LANES):
            store_unsigned(strip + 4 * row, 4, row * scales.shape[1])
        picks = load_words(strip)
        for group in range(0, len(source), LANES):
            top = min(group, len(source) - LANES)
            errors = sizes = worst = peaks = rounding = beyond = floats(0.0)
            error = size = peak = scale = inverse = zero = center = floats(0.0)
            cell = cell_start = cell_stop = 0
            for left in range(0, columns, RUN):
                length, row_bytes = min(RUN, columns - left), stream.shape[1]
                rows = address_of(source) + top * source.shape[1]
                load_strip(rows, source.shape[1], settings.source_kind, left, length, strip)
                ahead, pace = ahead_of(rows, source.shape[1], settings.source_kind, left)
                for word in range(0, (length * bits + 31) // 32, LANES):
                    offset = left * bits // 8 + 4 * word
                    rows = address_of(stream) + top * row_bytes + offset
                    for row in range(LANES):
                        prefetch(rows + (LANES + row) * row_bytes)
                    turn_block(rows, row_bytes, row_bytes - offset, packed + word * VECTOR, VECTOR)
                # As constants, the usual widths unroll.
                if bits == 4:
                    _unpack(packed, length, 4, codes)
                elif bits == 8:
                    _unpack(packed, length, 8, codes)
                else:
                    _unpack(packed, length, bits, codes)
                done = left
                while done < left + length:
                    if done == cell_stop:
                        at = 4 * (top * scales.shape[1] + cell)
                        scale = load_at(address_of(scales) + at, picks)
                        if is_integer:
                            zero = load_at(address_of(zeros) + at, picks)
                        if len(row_factors):
                            factor = load_floats(address_of(row_factors) + 4 * top)
                            scale, center = (
                                scale * factor,
                                load_at(address_of(centers) + at, picks) * factor,
                            )
                        inverse = select(absolute(scale) > 1e-37, 1.0 / scale, 0.0)
                        error = size = peak = floats(0.0)
                        cell, cell_start, cell_stop = cell + 1, done, min(done + width, columns)
                    stop = min(cell_stop, left + length)
                    for column in range(done - left, stop - left):
                        prefetch(ahead + pace * column)
                        weight, code = (
                            load_floats(strip + column * VECTOR),
                            load_words(codes + column * VECTOR),
                        )
                        size, peak = multiply_add(weight, weight, size), larger(absolute(weight), peak)
                        if is_integer:
                            level = to_floats(code) - zero
                            ideal = smaller(larger((weight - center) * inverse, 0.0 - zero), largest - zero)
                            # Past the middle of two levels, one gains what the other loses.
                            further = multiply_add(absolute(level - ideal), 2.0, -1.0)
                            gap = multiply_add(level, scale, center) - weight
                        else:
                            # The weight takes the code's sign. Codes of NaN decode to more than `largest`.
                            code = code << (32 - bits)
                            weight = from_bits(bits_of(weight) ^ (code & _SIGN))
                            magnitude = (code & (_SIGN - 1)) >> (9 - bits + mantissa_bits)
                            normal = from_bits(magnitude + ((least_exponent - 1) << 23))
                            level = smaller(
                                normal,
                                multiply_add(normal, 2.0, from_bits(words(_SIGN | least_exponent << 23))),
                            )
                            ideal = smaller(weight * inverse, floats(largest))
                            binade = larger(bits_of(ideal) & _EXPONENT, words(least_exponent << 23))
                            rounder = from_bits(binade + ((23 - mantissa_bits) << 23 | 1 << 22))
                            further = absolute(level - ideal) - absolute(
                                ((ideal + rounder) - rounder) - ideal
                            )
                            gap = level * scale - weight
                        beyond = larger(multiply_add(absolute(ideal), -settings.slack, further), beyond)
                        error, worst = multiply_add(gap, gap, error), larger(absolute(gap), worst)
                    done = stop
                    if done == cell_stop:
                        beyond = larger(error - settings.most_error * size, beyond)
                        plain = (
                            peak * peak * ((done - cell_start) * settings.of_peak) + settings.of_size * size
                        )
                        errors, sizes, peaks = errors + error, sizes + size, larger(peak, peaks)
                        rounding = rounding + smaller(plain, size)
            # A sum that is not finite makes this NaN.
            suspect = beyond + (errors - errors) + (sizes - sizes)
            for slot, values in enumerate((errors, sizes, worst, peaks, rounding, suspect)):
                store_floats(address_of(sums) + slot * sums.strides[0] + 4 * (start + top), values)
        buffer[0] = 0  # keeps the buffer alive while it is read by address

    return screen
