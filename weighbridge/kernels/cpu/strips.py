"""Sixteen rows side by side, so that a vector holds one column of them.

Work on a cell then needs no step across lanes, whatever its width, and its sums have one order on any CPU.
LLVM splits the vectors where registers are narrower.
"""

from weighbridge.ir.dtypes import Array
from weighbridge.kernels.cpu import simd
from weighbridge.kernels.cpu.jit import helper
from weighbridge.kernels.cpu.lanes import BFLOAT16, FLOAT16, FLOAT32, widen
from weighbridge.kernels.cpu.simd import (
    address_of,
    from_bits,
    load_unsigned,
    store_floats,
    store_unsigned,
    store_words,
)

LANES, floats, words = simd.WIDE_LANES, simd.wide_floats, simd.wide_words
load_floats, load_words, transpose_block = (
    simd.load_wide_floats,
    simd.load_wide_words,
    simd.transpose_wide_block,
)
VECTOR = 4 * LANES
# So many columns stay in the first cache.
RUN = 256
# A strip needs room for this many vectors past its last column.
SPARE_COLUMNS = 2 * LANES


@helper
def turn_block(source: int, stride: int, available: int, target: int, target_stride: int) -> None:
    """A vector's bytes of each row, as columns of words. Only `available` bytes of each row are read."""
    if available < VECTOR:
        for row in range(LANES):
            store_words(target + row * target_stride, words(0))
        for index in range(available):
            for row in range(LANES):
                byte = load_unsigned(source + row * stride + index, 1)
                store_unsigned(target + row * target_stride + index, 1, byte)
        source, stride = target, target_stride
    transpose_block(source, stride, target, target_stride)


@helper
def load_strip(rows: int, stride: int, kind: int, left: int, count: int, strip: int) -> None:
    """`count` columns from `left` on, as float32. `stride` is also the length of a row, in bytes."""
    size = 4 if kind == FLOAT32 else 2
    for column in range(0, count, LANES if kind == FLOAT32 else 2 * LANES):
        offset, target = size * (left + column), strip + VECTOR * column
        turn_block(rows + offset, stride, stride - offset, target, VECTOR * 4 // size)
        if kind == BFLOAT16:
            for pair in range(LANES):
                at = target + 2 * VECTOR * pair
                halves = load_words(at)
                store_floats(at, from_bits(halves << 16))
                store_floats(at + VECTOR, from_bits(halves & 0xFFFF0000))
        elif kind == FLOAT16:
            for pair in range(LANES):
                at = target + 2 * VECTOR * pair
                halves = load_words(at)
                store_floats(at, widen(halves & 0xFFFF, FLOAT16))
                store_floats(at + VECTOR, widen(halves >> 16, FLOAT16))


@helper
def ahead_of(rows: int, stride: int, kind: int, column: int) -> tuple[int, int]:
    """Where to `prefetch` during work on a column, and how far to move on with each.

    That reads the next strip's bytes in order. No CPU foresees the reads of sixteen rows at once.
    """
    pace = LANES * (4 if kind == FLOAT32 else 2)
    return rows + LANES * stride + pace * column, pace


@helper
def aligned(buffer: Array) -> int:
    """The first address in a buffer from which vectors cross no cache line. It skips up to one vector."""
    return int((address_of(buffer) + VECTOR - 1) & -VECTOR)
