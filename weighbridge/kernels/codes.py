"""Packed codes in any packing, read as bit streams and written back as any other packing."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from weighbridge.ir.dtypes import NUMPY, Array, ceil_div, round_up
from weighbridge.ir.tensor import (
    RUN_BYTES,
    TILE_BYTES,
    ComputedByColumns,
    Tensor,
    spans,
)
from weighbridge.ir.weight import Codes, Packing, code_out_of_range
from weighbridge.kernels.fields import INTERLEAVE_TILE, fit_width, pack_fields, unpack_fields

# Reading rows of a transposed packing touches the whole stored tensor, so it is done in few, large bands.
_BAND_BYTES = 8 << 20
# Where a task has no other large buffer. Most matrices then fit, and are read once from end to end.
_ONLY_BAND_BYTES = 32 << 20
# Below this size NumPy is done before Numba would have loaded.
_SMALL_BYTES = 1 << 12
_TRANSPOSED = (Packing.COLUMN_STREAM, Packing.INTERLEAVED)


def band_rows(codes: Codes) -> int:
    """How many rows are best read at once."""
    if _is_transposed(codes):
        return round_up(max(_BAND_BYTES // codes.stream_bytes, 1), INTERLEAVE_TILE)
    return round_up(max(TILE_BYTES // codes.stream_bytes, 1), 32)


def run_rows(*sides: Codes) -> int:
    """A step for `stream_runs` that suits all of these."""
    rows = max(RUN_BYTES // max(codes.stream_bytes for codes in sides), 1)
    return round_up(rows, INTERLEAVE_TILE if any(map(_is_transposed, sides)) else 32)


def stream_runs(codes: Codes, start: int, stop: int, step: int, alone: bool = False) -> Iterator[Array]:
    """What `read_stream` gives, `step` rows at a time. `alone`: the caller holds no large buffer."""
    if codes.packing in _TRANSPOSED:
        rows = (_ONLY_BAND_BYTES if alone else _BAND_BYTES) // codes.stream_bytes
        for band in spans(start, stop, stop - start if stop - start <= rows else max(rows // step, 1) * step):
            yield from _runs_of_band(codes, *band, step)
    elif codes.packing is Packing.STREAM:
        yield from (np.ascontiguousarray(run).view(np.uint8) for run in codes.tensor.runs(start, stop, step))
    else:
        yield from (read_stream(codes, *run) for run in spans(start, stop, step))


def paired_runs(first: Codes, second: Codes) -> Iterator[tuple[Array, Array]]:
    """The same rows of both, as bit streams."""
    if first.rows * first.columns <= RUN_BYTES:
        return iter([(read_stream(first, 0, first.rows), read_stream(second, 0, second.rows))])
    reading = 0, first.rows, run_rows(first, second), not (_is_transposed(first) and _is_transposed(second))
    return zip(stream_runs(first, *reading), stream_runs(second, *reading), strict=True)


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
        case Packing.COLUMN_STREAM | Packing.INTERLEAVED:
            return next(_runs_of_band(codes, start, stop, stop - start))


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

    def change(stream: Array) -> Array:
        return fit_width(recode(stream, min(columns, codes.columns), codes.bits, bits, offset), row_bytes)

    return Codes(_FromStream(codes, "U8", row_bytes, change), Packing.STREAM, bits, codes.rows, columns)


def code_range(codes: Codes, enough: int | None = None) -> tuple[int, int]:
    """The lowest and the highest code. Stops early, with what it has seen, once they are `enough` apart."""
    enough = (1 << codes.bits) - 1 if enough is None else enough
    low, high = _stream_range(_first_codes(codes), min(codes.columns, _SMALL_BYTES), codes.bits)
    is_all_seen = codes.rows * codes.stream_bytes <= _SMALL_BYTES and codes.columns <= _SMALL_BYTES
    if is_all_seen or high - low >= enough:
        return low, high
    for stream in stream_runs(codes, 0, codes.rows, run_rows(codes), alone=True):
        least, most = _stream_range(stream, codes.columns, codes.bits)
        low, high = min(low, least), max(high, most)
        if high - low >= enough:
            break
    return low, high


def as_stream(codes: Codes, dtype: str, width: int) -> Tensor:
    """The codes as `[rows, width]` of `dtype`. Where they are stored that way, writing it is a file copy."""
    row_bytes = width * NUMPY[dtype].itemsize
    if codes.packing is Packing.STREAM and codes.tensor.row_bytes == row_bytes:
        return codes.tensor.view(dtype, (codes.rows, width))
    return _FromStream(codes, dtype, width, lambda stream: fit_width(stream, row_bytes).view(NUMPY[dtype]))


def as_signed_bytes(codes: Codes) -> Tensor:
    if codes.packing is Packing.SIGNED_BYTES:
        return codes.tensor

    def change(unsigned: Array) -> Array:
        if codes.bits < 8:
            unsigned = recode(unsigned, codes.columns, codes.bits, 8, 0)
        return (unsigned[:, : codes.columns] - np.uint8(1 << (codes.bits - 1))).view(np.int8)

    return _FromStream(codes, "I8", codes.columns, change)


def as_column_stream(codes: Codes) -> Tensor:
    if codes.packing is Packing.COLUMN_STREAM:
        return codes.tensor
    words = ceil_div(codes.stream_bytes, 4)

    def produce(start: int, stop: int) -> Array:
        result, step = np.empty((words, stop - start), np.uint32), run_rows(codes)
        for index, stream in enumerate(stream_runs(codes, start, stop, step)):
            rows = fit_width(stream, 4 * words).view(np.uint32)
            _transpose_into(rows, result[:, index * step : index * step + len(rows)])
        return result.view(np.int32)

    return ComputedByColumns("I32", (words, codes.rows), produce, column_multiple=32)


def as_interleaved(codes: Codes) -> Tensor:
    if codes.packing is Packing.INTERLEAVED:
        return codes.tensor
    return ComputedByColumns("I32", (codes.columns, codes.rows // 8), partial(_to_interleaved, codes), 16)


class _FromStream(Tensor):
    """Each row is a function of the same row of some codes."""

    __slots__ = ("change", "codes")

    def __init__(self, codes: Codes, dtype: str, width: int, change: Callable[[Array], Array]) -> None:
        super().__init__(dtype, (codes.rows, width))
        self.codes, self.change = codes, change

    def read_rows(self, start: int, stop: int) -> Array:
        return self.change(read_stream(self.codes, start, stop))

    def runs(self, start: int, stop: int, step: int) -> Iterator[Array]:
        return map(self.change, stream_runs(self.codes, start, stop, step))

    def tiles(self, start: int = 0, stop: int | None = None) -> Iterator[Array]:
        stop = self.row_count if stop is None else stop
        return map(self.change, stream_runs(self.codes, start, stop, run_rows(self.codes), alone=True))


def _is_transposed(codes: Codes) -> bool:
    tensor = codes.tensor
    return codes.packing in _TRANSPOSED or (isinstance(tensor, _FromStream) and _is_transposed(tensor.codes))


def _runs_of_band(codes: Codes, start: int, stop: int, step: int) -> Iterator[Array]:
    """Each run is transposed when it is needed, so that it is still in cache when it is used."""
    if codes.packing is Packing.COLUMN_STREAM:
        words = codes.tensor.read_columns(start, stop).view(np.uint32)
        return (_transposed(words[:, a:b]).view(np.uint8) for a, b in spans(0, stop - start, step))
    words, lead = codes.tensor.read_columns(start // 8, ceil_div(stop, 8)).view(np.uint32), start % 8
    return (_from_interleaved(words, *run) for run in spans(lead, lead + stop - start, step))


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


def _interleave(to_rows: bool, words: Array, first_row: int, rows: Array) -> None:
    from weighbridge.kernels.cpu.repack import interleave_kernel

    if first_row + len(rows) > 8 * words.shape[1] or len(words) != 8 * rows.shape[1]:
        raise ValueError(f"{words.shape} words do not hold {rows.shape} from row {first_row}")
    interleave_kernel(to_rows)(words, first_row, rows, np.empty((8, 16, 16), np.uint32))


def _from_interleaved(words: Array, start: int, stop: int) -> Array:
    columns, first, last = len(words), start // 8, ceil_div(stop, 8)
    height = round_up(8 * (last - first), INTERLEAVE_TILE)
    if columns % INTERLEAVE_TILE or first + height // 8 > words.shape[1] or not words.flags.c_contiguous:
        words, first = _in_whole_tiles(words[:, first:last]), 0
    rows = np.empty((height, len(words) // 8), np.uint32)
    _interleave(True, words, 8 * first, rows)
    return fit_width(rows[start % 8 :][: stop - start], ceil_div(columns, 8)).view(np.uint8)


def _to_interleaved(codes: Codes, start: int, stop: int) -> Array:
    row_bytes, step = (
        round_up(codes.columns, INTERLEAVE_TILE) // 2,
        round_up(run_rows(codes), INTERLEAVE_TILE),
    )
    words = np.empty((2 * row_bytes, round_up(stop - start, INTERLEAVE_TILE // 8)), np.uint32)
    for index, stream in enumerate(stream_runs(codes, 8 * start, 8 * stop, step)):
        _interleave(False, words, index * step, _in_whole_tiles(fit_width(stream, row_bytes).view(np.uint32)))
    return fit_width(words[: codes.columns], stop - start).view(np.int32)
