"""Packed codes in any packing, read as bit streams and written back as any other packing."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from weighbridge.ir.dtypes import NUMPY, Array, ceil_div, round_up
from weighbridge.ir.tensor import TILE_BYTES, Computed, ComputedByColumns, RangeReader, Tensor, spans
from weighbridge.ir.weight import Codes, Packing, code_out_of_range
from weighbridge.kernels.fields import INTERLEAVE_TILE, fit_width, pack_fields, unpack_fields

# Reading rows of a transposed packing touches the whole stored tensor, so it is done in few, large bands.
_BAND_BYTES = 8 << 20
# Below this size NumPy is done before Numba would have loaded.
_SMALL_BYTES = 1 << 12


def band_rows(codes: Codes) -> int:
    """How many rows are best read at once."""
    if _is_transposed(codes):
        return round_up(max(_BAND_BYTES // codes.stream_bytes, 1), INTERLEAVE_TILE)
    return round_up(max(TILE_BYTES // codes.stream_bytes, 1), 32)


def read_stream(codes: Codes, start: int, stop: int) -> Array:
    """Rows of codes as uint8 bit streams, at least `codes.stream_bytes` wide."""
    match codes.packing:
        case Packing.STREAM:
            return np.ascontiguousarray(codes.tensor.read_rows(start, stop)).view(np.uint8)
        case Packing.SIGNED_BYTES:
            return _from_signed_bytes(codes, codes.tensor.read_rows(start, stop).view(np.uint8))
        case Packing.PADDED_WORDS:
            from weighbridge.kernels.cpu.repack import close_gaps

            padded = codes.tensor.read_rows(start, stop).view(np.uint32)
            stream = np.zeros_like(padded)
            close_gaps(padded, stream, 32 // codes.bits * codes.bits)
            return stream.view(np.uint8)
        case Packing.COLUMN_STREAM:
            return _transposed(codes.tensor.read_columns(start, stop).view(np.uint32)).view(np.uint8)
        case Packing.INTERLEAVED:
            words = codes.tensor.read_columns(start // 8, ceil_div(stop, 8)).view(np.uint32)
            return _from_interleaved(words)[start % 8 :][: stop - start].view(np.uint8)


def recode(stream: Array, columns: int, source_bits: int, target_bits: int, offset: int) -> Array:
    """Add `offset` to each code and give it `target_bits`. Every result must fit that width."""
    row_bytes = ceil_div(columns * target_bits, 8)
    if columns % 8 or stream.size < _SMALL_BYTES:
        shifted = unpack_fields(stream, source_bits, columns) + np.uint8(offset % 256)
        return pack_fields(shifted, target_bits, row_bytes)
    from weighbridge.kernels.cpu.repack import recode_kernel

    if stream.shape[1] * 8 < columns * source_bits:
        raise ValueError(f"rows of {stream.shape[1]} bytes do not hold {columns} codes of {source_bits} bits")
    target = np.empty((len(stream), row_bytes), np.uint8)
    recode_kernel(source_bits, target_bits)(np.ascontiguousarray(stream), target, columns // 8, offset)
    return target


def recoded(codes: Codes, bits: int, offset: int, columns: int | None = None) -> Codes:
    """The codes plus `offset` at another width, with columns cut or added (as code 0) at the end."""
    columns = columns or codes.columns
    if (bits, offset, columns) == (codes.bits, 0, codes.columns):
        return codes
    row_bytes = ceil_div(columns * bits, 8)

    def produce(start: int, stop: int) -> Array:
        stream = recode(
            read_stream(codes, start, stop), min(columns, codes.columns), codes.bits, bits, offset
        )
        return fit_width(stream, row_bytes)

    return Codes(_lazy(codes, "U8", row_bytes, produce), Packing.STREAM, bits, codes.rows, columns)


def code_range(codes: Codes, enough: int | None = None) -> tuple[int, int]:
    """The lowest and the highest code. Stops early, with what it has seen, once they are `enough` apart."""
    enough = (1 << codes.bits) - 1 if enough is None else enough
    low, high = _stream_range(_first_codes(codes), min(codes.columns, _SMALL_BYTES), codes.bits)
    for start, stop in spans(0, codes.rows, band_rows(codes)):
        if high - low >= enough:
            break
        least, most = _stream_range(read_stream(codes, start, stop), codes.columns, codes.bits)
        low, high = min(low, least), max(high, most)
    return low, high


def as_stream(codes: Codes, dtype: str, width: int) -> Tensor:
    """The codes as `[rows, width]` of `dtype`. Where they are stored that way, writing it is a file copy."""
    row_bytes = width * NUMPY[dtype].itemsize
    if codes.packing is Packing.STREAM and codes.tensor.row_bytes == row_bytes:
        return codes.tensor.view(dtype, (codes.rows, width))

    def produce(start: int, stop: int) -> Array:
        return fit_width(read_stream(codes, start, stop), row_bytes).view(NUMPY[dtype])

    return _lazy(codes, dtype, width, produce)


def as_signed_bytes(codes: Codes) -> Tensor:
    if codes.packing is Packing.SIGNED_BYTES:
        return codes.tensor

    def produce(start: int, stop: int) -> Array:
        unsigned = read_stream(codes, start, stop)
        if codes.bits < 8:
            unsigned = recode(unsigned, codes.columns, codes.bits, 8, 0)
        return (unsigned[:, : codes.columns] - np.uint8(1 << (codes.bits - 1))).view(np.int8)

    return _lazy(codes, "I8", codes.columns, produce)


def as_column_stream(codes: Codes) -> Tensor:
    if codes.packing is Packing.COLUMN_STREAM:
        return codes.tensor
    words = ceil_div(codes.stream_bytes, 4)

    def produce(start: int, stop: int) -> Array:
        result = np.empty((words, stop - start), np.uint32)
        for first, last in spans(start, stop, band_rows(codes)):
            rows = fit_width(read_stream(codes, first, last), 4 * words).view(np.uint32)
            _transpose_into(rows, result[:, first - start : last - start])
        return result.view(np.int32)

    return ComputedByColumns("I32", (words, codes.rows), produce, column_multiple=32)


def as_interleaved(codes: Codes) -> Tensor:
    if codes.packing is Packing.INTERLEAVED:
        return codes.tensor
    return ComputedByColumns("I32", (codes.columns, codes.rows // 8), partial(_to_interleaved, codes), 16)


class _Banded(Computed):
    """Rows that come from a transposed packing."""

    __slots__ = ()

    def tiles(self, start: int = 0, stop: int | None = None) -> Iterator[Array]:
        step = round_up(max(_BAND_BYTES // self.row_bytes, 1), INTERLEAVE_TILE)
        for first, last in spans(start, self.row_count if stop is None else stop, step):
            yield self.read_rows(first, last)


def _is_transposed(codes: Codes) -> bool:
    return codes.packing in (Packing.COLUMN_STREAM, Packing.INTERLEAVED) or isinstance(codes.tensor, _Banded)


def _lazy(codes: Codes, dtype: str, width: int, produce: RangeReader) -> Tensor:
    return (_Banded if _is_transposed(codes) else Computed)(dtype, (codes.rows, width), produce)


def _first_codes(codes: Codes) -> Array:
    """A few rows' first codes. Nearly every module shows its whole range in them."""
    rows = min(max(_SMALL_BYTES // codes.stream_bytes, 1), codes.rows)
    return read_stream(codes, 0, rows)[:, : _SMALL_BYTES * codes.bits // 8]


def _stream_range(stream: Array, columns: int, bits: int) -> tuple[int, int]:
    if columns % 8 or stream.size <= 2 * _SMALL_BYTES:
        fields = unpack_fields(stream, bits, columns)
        return int(fields.min()), int(fields.max())
    from weighbridge.kernels.cpu.repack import range_kernel

    flat = fit_width(stream, columns * bits // 8).reshape(-1)
    # The kernel reads a little past its codes, so the last few groups go through NumPy.
    groups = flat.size // bits - 4
    low, high = range_kernel(bits)(flat, groups)
    tail = unpack_fields(flat[None, groups * bits :], bits, 32)
    return min(low, int(tail.min())), max(high, int(tail.max()))


def _from_signed_bytes(codes: Codes, stored: Array) -> Array:
    unsigned: Array = stored + np.uint8(1 << (codes.bits - 1))
    if codes.bits == 8:
        return unsigned
    if int(unsigned.max()) >> codes.bits:
        raise code_out_of_range(codes)
    return recode(unsigned, codes.columns, 8, codes.bits, 0)


def _transpose_into(source: Array, target: Array) -> None:
    if source.nbytes < _SMALL_BYTES or min(source.shape) < 8:
        target[...] = source.T
        return
    from weighbridge.kernels.cpu.repack import transpose_words

    if source.shape != target.shape[::-1] or (source.strides[1], target.strides[1]) != (4, 4):
        raise ValueError(f"cannot transpose {source.shape} into {target.shape}")
    transpose_words(source, target)


def _transposed(words: Array) -> Array:
    result = np.empty(words.shape[::-1], np.uint32)
    _transpose_into(words, result)
    return result


def _in_whole_tiles(words: Array) -> Array:
    height, width = round_up(len(words), INTERLEAVE_TILE), round_up(words.shape[1], INTERLEAVE_TILE // 8)
    if (height, width) == words.shape:
        return np.ascontiguousarray(words)
    return np.pad(words, ((0, height - len(words)), (0, width - words.shape[1])))


def _from_interleaved(words: Array) -> Array:
    from weighbridge.kernels.cpu.repack import interleave_kernel

    tiled = _in_whole_tiles(words)
    rows = np.empty((8 * tiled.shape[1], len(tiled) // 8), np.uint32)
    interleave_kernel(True)(tiled, rows)
    return fit_width(rows[: 8 * words.shape[1]], ceil_div(len(words), 8))


def _to_interleaved(codes: Codes, start: int, stop: int) -> Array:
    from weighbridge.kernels.cpu.repack import interleave_kernel

    row_bytes = round_up(codes.columns, INTERLEAVE_TILE) // 2
    words = np.empty((2 * row_bytes, round_up(stop - start, INTERLEAVE_TILE // 8)), np.uint32)
    for first, last in spans(start, stop, round_up(band_rows(codes), INTERLEAVE_TILE) // 8):
        rows = _in_whole_tiles(fit_width(read_stream(codes, 8 * first, 8 * last), row_bytes).view(np.uint32))
        interleave_kernel(False)(words[:, first - start :], rows)
    return fit_width(words[: codes.columns], stop - start).view(np.int32)
