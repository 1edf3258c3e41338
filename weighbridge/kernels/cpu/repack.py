"""Kernels that move packed codes between layouts and widths."""

from functools import cache

import numpy as np

from weighbridge.ir.dtypes import Array
from weighbridge.kernels.cpu.jit import Kernel, helper, kernel
from weighbridge.kernels.cpu.lanes import lane_max, larger
from weighbridge.kernels.cpu.simd import (
    LANES,
    Vector,
    address_of,
    load_codes,
    load_unsigned,
    load_words,
    store_unsigned,
    store_words,
    transpose_block,
    words,
)
from weighbridge.kernels.fields import INTERLEAVE, INTERLEAVE_TILE


def _repeated(value: int, spacing: int, count: int) -> int:
    """`value` in `count` fields, as a signed 64-bit number."""
    total = sum(value << (index * spacing) for index in range(count))
    return total - (1 << 64) if total >= 1 << 63 else total


@cache
def recode_kernel(source_bits: int, target_bits: int) -> Kernel:
    """Adds an offset to each code and changes its width, eight codes to a machine word.

    Three steps close or open the gaps: between single codes, between pairs, and between fours.
    """
    wide, slim = max(source_bits, target_bits), min(source_bits, target_bits)
    gap = wide - slim
    ones = _repeated(1, wide, 8)
    singles, pairs, fours = (_repeated((1 << run * slim) - 1, 2 * run * wide, 4 // run) for run in (1, 2, 4))

    @kernel(source_bits, target_bits)
    def recode(source: Array, target: Array, groups: int, offset: int) -> None:
        for row in range(source.shape[0]):
            reading = address_of(source) + row * source.strides[0]
            writing = address_of(target) + row * target.strides[0]
            for group in range(groups):
                codes = load_unsigned(reading + group * source_bits, source_bits)
                if source_bits < target_bits:
                    codes = (codes & fours) | ((codes & (fours << 4 * slim)) << 4 * gap)
                    codes = (codes & pairs) | ((codes & (pairs << 2 * slim)) << 2 * gap)
                    codes = (codes & singles) | ((codes & (singles << slim)) << gap)
                codes += offset * ones
                if source_bits > target_bits:
                    codes = (codes & singles) | ((codes >> gap) & (singles << slim))
                    codes = (codes & pairs) | ((codes >> 2 * gap) & (pairs << 2 * slim))
                    codes = (codes & fours) | ((codes >> 4 * gap) & (fours << 4 * slim))
                store_unsigned(writing + group * target_bits, target_bits, codes)

    return recode


@cache
def range_kernel(bits: int) -> Kernel:
    """The lowest and highest code of a flat stream of `groups` times eight codes, with three spare bytes."""
    top = (1 << bits) - 1

    @kernel(bits)
    def code_range(stream: Array, groups: int) -> tuple[int, int]:
        low, high = top, 0
        if 8 % bits == 0:
            for shift in range(0, 8, bits):
                mask = np.uint8(top << shift)
                least, most = mask, np.uint8(0)
                for index in range(groups * bits):
                    field = np.uint8(stream[index] & mask)
                    least, most = min(least, field), max(most, field)
                low, high = min(low, int(np.int64(least)) >> shift), max(high, int(np.int64(most)) >> shift)
            return low, high
        highest, inverted = words(0), words(0)
        for group in range(groups):
            codes = load_codes(address_of(stream) + group * bits, bits)
            highest, inverted = larger(highest, codes), larger(inverted, codes ^ top)
        return top - int(np.int64(lane_max(inverted))), int(np.int64(lane_max(highest)))

    return code_range


@kernel()
def close_gaps(padded: Array, target: Array, used_bits: int) -> None:
    """Joins the low `used_bits` of each word of a row into one stream. `target` is as wide as `padded`."""
    mask = (1 << used_bits) - 1
    for row in range(padded.shape[0]):
        writing = address_of(target) + row * target.strides[0]
        pending, count = 0, 0
        for column in range(padded.shape[1]):
            pending |= (padded[row, column] & mask) << count
            count += used_bits
            store_unsigned(writing, 4, pending)
            full = count & 32
            writing += full >> 3
            pending >>= full
            count -= full
        if count:
            store_unsigned(writing, 4, pending)


@helper
def _transpose(
    source: int, source_stride: int, target: int, target_stride: int, rows: int, columns: int
) -> None:
    even_rows, even_columns = rows - rows % LANES, columns - columns % LANES
    # Sixteen words are one cache line, so a band uses each line that it touches whole.
    for band in range(0, even_columns, 16):
        for row in range(0, even_rows, LANES):
            for column in range(band, min(band + 16, even_columns), LANES):
                reading = source + row * source_stride + 4 * column
                transpose_block(
                    reading, source_stride, target + column * target_stride + 4 * row, target_stride
                )
    for row in range(rows):
        for column in range(even_columns if row < even_rows else 0, columns):
            word = load_unsigned(source + row * source_stride + 4 * column, 4)
            store_unsigned(target + column * target_stride + 4 * row, 4, word)


@kernel()
def transpose_words(source: Array, target: Array) -> None:
    """Both are uint32 matrices with contiguous rows, which may lie apart."""
    rows, columns = source.shape
    _transpose(address_of(source), source.strides[0], address_of(target), target.strides[0], rows, columns)


@helper
def _swap_fields(low: Vector, high: Vector, shift: int, mask: int) -> tuple[Vector, Vector]:
    moved = ((low >> shift) ^ high) & mask
    return low ^ (moved << shift), high ^ moved


@helper
def _load_four(address: int, stride: int) -> tuple[Vector, Vector, Vector, Vector]:
    """Four vectors, with the nibbles of each half word transposed among them."""
    a, b = _swap_fields(load_words(address), load_words(address + stride), 4, 0x0F0F0F0F)
    c, d = _swap_fields(load_words(address + 2 * stride), load_words(address + 3 * stride), 4, 0x0F0F0F0F)
    a, c = _swap_fields(a, c, 8, 0x00FF00FF)
    b, d = _swap_fields(b, d, 8, 0x00FF00FF)
    return a, b, c, d


@helper
def _transpose_nibbles(source: int, source_stride: int, target: int, target_stride: int) -> None:
    """In each lane of eight vectors, nibble j of vector i becomes nibble i of vector j."""
    first, second = _load_four(source, source_stride), _load_four(source + 4 * source_stride, source_stride)
    for index in range(4):
        low, high = _swap_fields(first[index], second[index], 16, 0x0000FFFF)
        store_words(target + index * target_stride, low)
        store_words(target + (index + 4) * target_stride, high)


@cache
def interleave_kernel(to_rows: bool) -> Kernel:
    """Between interleaved words `[columns, rows / 8]` and rows of 4-bit codes `[rows, columns / 8]`.

    Both are whole tiles of 128 x 128 codes, and `rows` are those from `first_row` on. A tile uses each cache
    line that it touches whole, on both sides. `planes` is room for one, uint32 `[8, 16, 16]`: by nibble, then
    by run of eight columns, then by run of eight rows.
    """

    @kernel(to_rows)
    def interleave(interleaved: Array, first_row: int, rows: Array, planes: Array) -> None:
        column_stride, row_stride = interleaved.strides[0], rows.strides[0]
        plane_stride, line = planes.strides[0], planes.strides[1]
        for column in range(0, len(interleaved), INTERLEAVE_TILE):
            for row in range(0, len(rows), INTERLEAVE_TILE):
                corner = address_of(interleaved) + column * column_stride + (first_row + row) // 2
                row_corner = address_of(rows) + row * row_stride + column // 2
                for nibble in range(0 if to_rows else 8):
                    reading = row_corner + INTERLEAVE[nibble] * row_stride
                    _transpose(
                        reading, 8 * row_stride, address_of(planes) + nibble * plane_stride, line, 16, 16
                    )
                for run in range(16):
                    for half in (0, 32):
                        outside = corner + 8 * run * column_stride + half
                        inside = address_of(planes) + run * line + half
                        if to_rows:
                            _transpose_nibbles(outside, column_stride, inside, plane_stride)
                        else:
                            _transpose_nibbles(inside, plane_stride, outside, column_stride)
                for nibble in range(8 if to_rows else 0):
                    writing = row_corner + INTERLEAVE[nibble] * row_stride
                    _transpose(
                        address_of(planes) + nibble * plane_stride, line, writing, 8 * row_stride, 16, 16
                    )

    return interleave
