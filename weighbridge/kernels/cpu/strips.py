"""Eight rows side by side, so that a vector holds one column of them.

Work on a cell then needs no step across lanes, whatever its width, and its sums have one order on any CPU.
"""

from weighbridge.ir.dtypes import Array
from weighbridge.kernels.cpu.jit import helper
from weighbridge.kernels.cpu.lanes import BFLOAT16, FLOAT16, FLOAT32, widen
from weighbridge.kernels.cpu.simd import (
    LANES,
    address_of,
    from_bits,
    load_unsigned,
    load_words,
    store_floats,
    store_unsigned,
    transpose_block,
)

VECTOR = 4 * LANES
# So many columns stay in the cache, and their codes of any width fill whole vectors.
RUN = 256
# A strip needs room for this many vectors past its last column.
SPARE_COLUMNS = 4 * LANES


@helper
def turn_block(source: int, stride: int, available: int, target: int, target_stride: int) -> None:
    """Eight words of eight rows, as eight vectors. Only `available` bytes of each row are read."""
    if available < VECTOR:
        for row in range(LANES):
            for index in range(VECTOR):
                byte = load_unsigned(source + row * stride + index, 1) if index < available else 0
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
def aligned(buffer: Array) -> int:
    """The first address in a buffer from which vectors cross no cache line. It skips up to one vector."""
    return int((address_of(buffer) + VECTOR - 1) & -VECTOR)
