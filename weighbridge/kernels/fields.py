"""Bit fields in plain NumPy, for zero points and other data too small to repay loading Numba."""

from functools import cache

import numpy as np

from weighbridge.ir.dtypes import Array, ceil_div, round_up
from weighbridge.ir.tensor import Computed, Tensor

# The row that each nibble of an interleaved word belongs to, lowest nibble first.
INTERLEAVE = (0, 2, 4, 6, 1, 3, 5, 7)
INTERLEAVE_TILE = 128
# Up to this size the number of NumPy calls is what takes the time, and a table needs only one.
_LOOKUP_BYTES = 16 << 10


def fit_width(rows: Array, width: int) -> Array:
    """The matrix cut, or padded with zeros, to `width` columns."""
    if rows.shape[1] >= width:
        return np.ascontiguousarray(rows[:, :width])
    result = np.zeros((len(rows), width), rows.dtype)
    result[:, : rows.shape[1]] = rows
    return result


def unpack_fields(stream: Array, bits: int, count: int) -> Array:
    """The first `count` fields of each row's bit stream, as uint8."""
    stream = np.ascontiguousarray(stream).view(np.uint8)
    rows, top = len(stream), (1 << bits) - 1
    if 8 % bits == 0 and stream.size <= _LOOKUP_BYTES:
        fields = _fields_of_bytes(bits).take(stream).view(np.uint8)
    elif 8 % bits == 0:
        fields = np.empty((*stream.shape, 8 // bits), np.uint8)
        for index in range(8 // bits):
            np.bitwise_and(stream >> index * bits, top, out=fields[..., index])
    else:
        groups = fit_width(stream, ceil_div(count, 8) * bits).reshape(-1, bits)
        joined = fit_width(groups, 8).view(np.uint64)[:, 0]
        fields = np.empty((len(groups), 8), np.uint8)
        for index in range(8):
            fields[:, index] = (joined >> np.uint64(index * bits)) & np.uint64(top)
    return fields.reshape(rows, -1)[:, :count]


@cache
def _fields_of_bytes(bits: int) -> Array:
    """For each byte, its fields as the bytes of one word."""
    fields = np.arange(256)[:, None] >> np.arange(0, 8, bits) & (1 << bits) - 1
    return fields.astype(np.uint8).view(f"u{8 // bits}")[:, 0]


def pack_fields(fields: Array, bits: int, row_bytes: int) -> Array:
    """Each row of uint8 fields as a bit stream of `row_bytes` bytes, padded with zero bits."""
    run = 8 // bits if 8 % bits == 0 else 8
    groups = fit_width(fields.astype(np.uint8, copy=False), round_up(fields.shape[1], run))
    if 8 % bits == 0:
        # With a byte's fields as the bytes of a word, one product moves each to its place in the top byte.
        gather = _gathering_factor(bits)
        return fit_width((groups.view(gather.dtype) * gather).view(np.uint8)[:, run - 1 :: run], row_bytes)
    groups = groups.reshape(-1, run)
    joined = groups[:, 0].astype(np.uint64)
    for index in range(1, run):
        joined |= groups[:, index].astype(np.uint64) << index * bits
    stream = joined.view(np.uint8).reshape(len(groups), -1)[:, :bits]
    return fit_width(stream.reshape(len(fields), -1), row_bytes)


@cache
def _gathering_factor(bits: int) -> Array:
    run = 8 // bits
    return np.array(sum(1 << 8 * (run - 1) - index * (8 - bits) for index in range(run)), f"u{run}")


def word_count(fields: int, bits: int) -> int:
    return ceil_div(fields * bits, 32)


class PackedDownColumns(Tensor):
    """Unsigned numbers `[rows, columns]`, stored as one bit stream down each column of 32-bit words."""

    __slots__ = ("bits", "padded", "words")

    def __init__(self, words: Tensor, bits: int, rows: int, padded: bool = False) -> None:
        super().__init__("U8", (rows, words.shape[1]))
        self.words, self.bits, self.padded = words, bits, padded

    def read_rows(self, start: int, stop: int) -> Array:
        gapless = not self.padded and 32 % self.bits != 0
        # A run is the least number of fields that ends on a word border.
        run, run_words = (32, self.bits) if gapless else (32 // self.bits, 1)
        first, last = start // run, ceil_div(stop, run)
        words = self.words.read_rows(first * run_words, min(last * run_words, self.words.shape[0])).view(
            np.uint32
        )
        if gapless:
            fields = unpack_fields(words.T, self.bits, stop - first * run).T
        else:
            shifts = np.arange(run, dtype=np.uint32)[:, None] * np.uint32(self.bits)
            fields = (words[:, None, :] >> shifts).astype(np.uint8).reshape(-1, self.shape[1])
            fields &= (1 << self.bits) - 1
        return np.ascontiguousarray(fields[start - first * run : stop - first * run])


def pack_down_columns(fields: Tensor, bits: int) -> Tensor:
    """The inverse of `PackedDownColumns`, gapless. Fields that are stored that way already are passed on."""
    if isinstance(fields, PackedDownColumns) and fields.bits == bits and not fields.padded:
        return fields.words
    height = word_count(fields.shape[0], bits)

    def produce(start: int, stop: int) -> Array:
        first, last = start // bits, ceil_div(stop, bits)
        band = fields.read_rows(32 * first, min(32 * last, fields.shape[0]))
        words = pack_fields(band.T, bits, 4 * bits * (last - first)).view(np.int32).T
        return np.ascontiguousarray(words[start - first * bits : stop - first * bits])

    return Computed("I32", (height, fields.shape[1]), produce)
