"""Kernels between a stream of 4-bit codes and blocks whose byte j holds codes j and j + half the block."""

from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from weighbridge.ir.dtypes import Array
from weighbridge.kernels.cpu.jit import Kernel, helper, kernel
from weighbridge.kernels.cpu.simd import address_of, load_unsigned, store_unsigned

_ONES, _LOWS = 0x0101010101010101, 0x0F0F0F0F0F0F0F0F


def _mover(run_bytes: int, to_blocks: bool) -> Any:
    """Moves one run from an address to an address. Both directions swap the same nibbles."""
    half, byte = run_bytes // 2, ir.IntType(8)
    whole_type, half_type = ir.VectorType(byte, run_bytes), ir.VectorType(byte, half)
    in_order = list(range(run_bytes))
    sides = (in_order[:half], in_order[half:]) if to_blocks else (in_order[::2], in_order[1::2])
    joined = [i // 2 + i % 2 * half for i in in_order] if to_blocks else in_order

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        def pick(first: Any, second: Any, lanes: list[int]) -> Any:
            return builder.shuffle_vector(first, second, ir.VectorType(ir.IntType(32), len(lanes))(lanes))

        source, target = (builder.inttoptr(address, whole_type.as_pointer()) for address in arguments)
        run = builder.load(source, align=1, typ=whole_type)
        left, right = (pick(run, run, side) for side in sides)
        four, low, high = (half_type([value] * half) for value in (4, 0x0F, 0xF0))
        lows = builder.or_(builder.and_(left, low), builder.shl(right, four))
        highs = builder.or_(builder.lshr(left, four), builder.and_(right, high))
        builder.store(pick(lows, highs, joined), target, align=1)
        return context.get_dummy_value()

    return intrinsic(lambda context, source, target: (types.void(types.int64, types.int64), generate))


_to_16, _from_16, _to_8, _from_8 = (_mover(size, way) for size in (16, 8) for way in (True, False))


@cache
def nibble_kernel(run_bytes: int, to_blocks: bool) -> Kernel:
    """Both arrays are uint8 `[blocks, bytes]` with contiguous rows, which may lie apart."""

    @kernel(run_bytes, to_blocks)
    def move_nibbles(source: Array, target: Array) -> None:
        for start in range(0, source.shape[1], run_bytes):
            reading, writing = address_of(source) + start, address_of(target) + start
            for _ in range(len(source)):
                if run_bytes == 16 and to_blocks:
                    _to_16(reading, writing)
                elif run_bytes == 16:
                    _from_16(reading, writing)
                elif to_blocks:
                    _to_8(reading, writing)
                else:
                    _from_8(reading, writing)
                reading += source.strides[0]
                writing += target.strides[0]

    return move_nibbles


@kernel()
def scaled_blocks(stream: Array, scales: Array, repeats: int, target: Array) -> None:
    """Blocks of a 16-bit scale and 32 codes, in one pass. Each scale serves `repeats` blocks."""
    reading, writing = address_of(stream), address_of(target)
    for scale in scales:
        for _ in range(repeats):
            store_unsigned(writing, 2, scale)
            _to_16(reading, writing + 2)
            reading += 16
            writing += 18


@kernel()
def five_bit_blocks(stream: Array, scales: Array, zeros: Array, repeats: int, target: Array) -> None:
    """As `scaled_blocks`, for `code - zero + 16`. The fifth bits of a block lie in a word after its scale."""
    reading, writing = address_of(stream), address_of(target)
    for cell in range(len(scales)):
        added = (16 - np.int64(zeros[cell])) * _ONES
        for _ in range(repeats):
            store_unsigned(writing, 2, scales[cell])
            _to_16(reading, writing + 6)
            fifths = 0
            for half in (0, 8):
                both = load_unsigned(writing + 6 + half, 8)
                low, high = (both & _LOWS) + added, (both >> 4 & _LOWS) + added
                store_unsigned(writing + 6 + half, 8, low & _LOWS | (high & _LOWS) << 4)
                fifths |= (_fifth_bits(low) | _fifth_bits(high) << 16) << half
            store_unsigned(writing + 2, 4, fifths)
            reading += 16
            writing += 22


@helper
def _fifth_bits(codes: int) -> int:
    """Of eight bytes. The product moves the bit of byte i to place 56 + i."""
    product = np.uint64(codes >> 4 & _ONES) * np.uint64(0x0102040810204080)  # a signed one may not overflow
    return int(np.int64(product >> np.uint64(56)))
