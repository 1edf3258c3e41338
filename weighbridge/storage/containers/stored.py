"""A tensor that is a range of bytes in a file."""

import math
import mmap
import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from weighbridge.ir.dtypes import NUMPY, Array
from weighbridge.ir.findings import CheckpointError, damaged
from weighbridge.ir.tensor import Tensor, spans
from weighbridge.storage.changes import Stamp, StampedPath, changed, stamp_of
from weighbridge.storage.text import unreadable

# Mapped pages count as resident memory, so a strided read maps only this much at a time.
_MAPPED_BYTES = 8 << 20
# Reading a tensor up to this size costs less than opening its file.
SMALL_BYTES = 16 << 10
_BLOCK_BYTES, _BLOCKS_KEPT = 64 << 10, 32
_Place = tuple[str, Stamp, int]


class _Ahead(threading.local):
    # None: this thread does not read ahead.
    blocks: dict[_Place, Array] | None = None


_ahead = _Ahead()


@contextmanager
def reading_ahead() -> Iterator[None]:
    """Within it, this thread reads small tensors together with their neighbours in the file.

    Nothing is kept afterwards, so each pass over a checkpoint sees what is in its files.
    """
    outer, _ahead.blocks = _ahead.blocks, {}
    try:
        yield
    finally:
        _ahead.blocks = outer


class StoredTensor(Tensor):
    """Holds no open file, so it can be sent to another process."""

    __slots__ = ("offset", "path")

    def __init__(self, dtype: str, shape: tuple[int, ...], path: str, offset: int) -> None:
        self.dtype = dtype
        self.shape = shape
        self.path = path
        self.offset = offset

    @property
    def file(self) -> str:
        return str(self.path)

    def read_rows(self, start: int, stop: int) -> Array:
        row, dtype = self.shape[1:], NUMPY[self.dtype]
        row_bytes = math.prod(row) * dtype.itemsize
        return np.ndarray((stop - start, *row), dtype, self.read_bytes(start * row_bytes, stop * row_bytes))

    def read_bytes(self, begin: int, end: int) -> Array:
        blocks, offset = _ahead.blocks, self.offset + begin
        # Only a stamped file is known not to be one that is still being written.
        if blocks is not None and type(self.path) is StampedPath and self.nbytes <= SMALL_BYTES:
            within = offset % _BLOCK_BYTES
            place = (self.path, self.path.stamp, offset - within)
            block = blocks[place] if place in blocks else _read_block(blocks, place)
            if within + end - begin <= len(block):
                return block[within : within + end - begin].copy()
        return read_range(self.path, offset, end - begin)

    def runs(self, start: int, stop: int, step: int) -> Iterator[Array]:
        if stop - start <= step:
            return super().runs(start, stop, step)
        return self._read_each(spans(start, stop, step))

    def pick_rows(self, rows: Sequence[int]) -> Array:
        if len(rows) == 1:
            return self.read_rows(rows[0], rows[0] + 1)
        return np.concatenate(list(self._read_each((row, row + 1) for row in rows)))

    def _read_each(self, runs: Iterable[tuple[int, int]]) -> Iterator[Array]:
        """Opens the file once: that saves calls, and the kernel reads ahead only for an open file."""
        descriptor, row_bytes = open_for_reading(self.path), self.row_bytes
        try:
            for start, stop in runs:
                data = np.empty((stop - start) * row_bytes, np.uint8)
                _fill(data, descriptor, self.path, self.offset + start * row_bytes)
                yield np.ndarray((stop - start, *self.shape[1:]), NUMPY[self.dtype], data)
        finally:
            os.close(descriptor)

    def read_columns(self, start: int, stop: int) -> Array:
        if stop - start == self.shape[1]:
            return self.read()
        if self.nbytes <= mmap.ALLOCATIONGRANULARITY * 16:
            return super().read_columns(start, stop)
        result = np.empty((self.shape[0], stop - start), NUMPY[self.dtype])
        descriptor = open_for_reading(self.path)
        try:
            if os.fstat(descriptor).st_size < self.offset + self.nbytes:
                raise shrank(self.path)
            for first, last in spans(0, self.shape[0], _MAPPED_BYTES // self.row_bytes):
                begin = self.offset + first * self.row_bytes
                lead = begin % mmap.ALLOCATIONGRANULARITY
                length = lead + (last - first) * self.row_bytes
                with mmap.mmap(descriptor, length, access=mmap.ACCESS_READ, offset=begin - lead) as window:
                    band: Array = np.ndarray((last - first, self.shape[1]), result.dtype, window, lead)
                    result[first:last] = band[:, start:stop]
                    del band
        finally:
            os.close(descriptor)
        return result

    def _window(self, dtype: str, shape: tuple[int, ...], offset: int) -> Tensor:
        return StoredTensor(dtype, shape, self.path, self.offset + offset)


def open_for_reading(path: str) -> int:
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except OSError as error:
        raise unreadable(path, error) from error
    if isinstance(path, StampedPath) and stamp_of(os.fstat(descriptor)) != path.stamp:
        os.close(descriptor)
        raise changed(path)
    return descriptor


def read_range(path: str, offset: int, length: int) -> Array:
    data = np.empty(length, np.uint8)
    read_into(path, offset, data)
    return data


def read_into(path: str, offset: int, data: Array) -> None:
    """Fill a flat uint8 array."""
    descriptor = open_for_reading(path)
    try:
        _fill(data, descriptor, path, offset)
    finally:
        os.close(descriptor)


def _fill(data: Array, descriptor: int, path: str, offset: int) -> None:
    try:
        done = 0
        while done < len(data):
            count = os.preadv(descriptor, [data[done:].data], offset + done)
            if count == 0:
                raise shrank(path)
            done += count
    except OSError as error:
        raise unreadable(path, error) from error


def _read_block(blocks: dict[_Place, Array], place: _Place) -> Array:
    """Blocks overlap, so that a small tensor lies wholly in the one that it begins in."""
    if len(blocks) >= _BLOCKS_KEPT:
        del blocks[next(iter(blocks))]
    path, (size, _, _), offset = place
    blocks[place] = read_range(path, offset, max(min(_BLOCK_BYTES + SMALL_BYTES, size - offset), 0))
    return blocks[place]


def shrank(path: str) -> CheckpointError:
    return damaged(
        "file-truncated",
        "the file became shorter while it was being read",
        file=path,
        fix="Wait for whatever is writing it, then run again.",
    )
