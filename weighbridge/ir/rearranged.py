"""Lazy tensors that hold the values of others in another order."""

import threading
from bisect import bisect_right
from collections.abc import Sequence
from functools import partial
from itertools import accumulate

import numpy as np

from weighbridge.ir.dtypes import NUMPY, Array, ceil_div
from weighbridge.ir.tensor import TILE_BYTES, Computed, ComputedByColumns, Tensor, spans

# Any rows of a transposed matrix touch the whole of its source, so they are read in few, large bands.
_BAND_BYTES = 8 << 20
# A comparison reads two tensors in turn.
_BANDS_KEPT = 2
_STRIP_ROWS, _STRIP_BYTES = 64, 256 << 10


class Concatenated(Tensor):
    """The bytes of `parts`, one after the other. A reader of a few bytes touches only their parts."""

    __slots__ = ("_ends", "parts")

    def __init__(self, shape: tuple[int, ...], parts: Sequence[Tensor]) -> None:
        super().__init__(parts[0].dtype, shape)
        self.parts = [leaf for part in parts for leaf in leaves(part)]
        self._ends = list(accumulate(part.nbytes for part in self.parts))
        if self._ends[-1] != self.nbytes or any(part.dtype != self.dtype for part in parts):
            raise ValueError(f"the parts do not add up to {self.describe()}")

    @property
    def file(self) -> str | None:
        return self.parts[0].file

    def read_rows(self, start: int, stop: int) -> Array:
        data = self.read_bytes(start * self.row_bytes, stop * self.row_bytes)
        return data.view(NUMPY[self.dtype]).reshape(stop - start, *self.shape[1:])

    def read_bytes(self, begin: int, end: int) -> Array:
        runs, index = [np.empty(0, np.uint8)], bisect_right(self._ends, begin)
        while begin < end:
            part, last = self.parts[index], self._ends[index]
            first = last - part.nbytes
            runs.append(part.read_bytes(begin - first, min(end, last) - first))
            begin, index = last, index + 1
        return runs[1] if len(runs) == 2 else np.concatenate(runs)


def leaves(tensor: Tensor) -> list[Tensor]:
    """The tensors whose bytes make up this one's, in their order."""
    return tensor.parts if isinstance(tensor, Concatenated) else [tensor]


class _Bands(threading.local):
    def __init__(self) -> None:
        self.kept: list[tuple[Tensor, int, Array]] = []


_bands = _Bands()


class _Transposed(ComputedByColumns):
    __slots__ = ("source",)

    def __init__(self, source: Tensor) -> None:
        super().__init__(source.dtype, (source.shape[1], source.shape[0]), partial(_read_across, source))
        self.source = source

    @property
    def file(self) -> str | None:
        return self.source.file

    def read_rows(self, start: int, stop: int) -> Array:
        height = _BAND_BYTES // max(self.row_bytes, 1)
        if self.nbytes <= TILE_BYTES or not 0 < stop - start < height:
            return _transpose(self.source.read_columns(start, stop))
        runs = [
            self._band(top, height)[max(start - top, 0) : stop - top]
            for top in range(start - start % height, stop, height)
        ]
        return runs[0] if len(runs) == 1 else np.concatenate(runs)

    def _band(self, top: int, height: int) -> Array:
        for tensor, first, band in _bands.kept:
            if tensor is self and first == top:
                return band
        others = [entry for entry in _bands.kept if entry[0] is not self]
        band = _transpose(self.source.read_columns(top, min(top + height, self.row_count)))
        _bands.kept = [(self, top, band), *others[: _BANDS_KEPT - 1]]
        return band


def transposed(matrix: Tensor) -> Tensor:
    if isinstance(matrix, _Transposed):
        return matrix.source
    return matrix.reshape(*matrix.shape[::-1]) if 1 in matrix.shape else _Transposed(matrix)


def in_any_order(tensor: Tensor) -> Tensor:
    """The same values, in the order that is cheapest to read."""
    return tensor.source if isinstance(tensor, _Transposed) else tensor


def interleaved(parts: Sequence[Tensor]) -> Tensor:
    """The first row of each part, then the second of each, and so on."""
    shape = (len(parts) * parts[0].row_count, *parts[0].shape[1:])
    return Computed(parts[0].dtype, shape, partial(_read_in_turn, parts))


def every_nth_row(tensor: Tensor, first: int, step: int) -> Tensor:
    shape = (tensor.row_count // step, *tensor.shape[1:])
    return Computed(tensor.dtype, shape, partial(_read_every_nth, tensor, first, step))


def _read_across(source: Tensor, start: int, stop: int) -> Array:
    return _transpose(source.read_rows(start, stop))


def _transpose(values: Array) -> Array:
    """In strips that stay in cache, and as integers, which NumPy copies fastest."""
    bits = values.view(f"u{values.itemsize}")
    result = np.empty(bits.shape[::-1], bits.dtype)
    for first, last in spans(0, len(bits), max(_STRIP_ROWS, _STRIP_BYTES // max(bits[:1].nbytes, 1))):
        result[:, first:last] = bits[first:last].T
    return result.view(values.dtype)


def _read_in_turn(parts: Sequence[Tensor], start: int, stop: int) -> Array:
    count = len(parts)
    rows = np.stack([part.read_rows(start // count, ceil_div(stop, count)) for part in parts], axis=1)
    return rows.reshape(-1, *parts[0].shape[1:])[start % count :][: stop - start]


def _read_every_nth(tensor: Tensor, first: int, step: int, start: int, stop: int) -> Array:
    return np.ascontiguousarray(tensor.read_rows(start * step, stop * step)[first::step])
