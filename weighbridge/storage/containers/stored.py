"""A tensor that is a range of bytes in a file."""

import mmap
import os

import numpy as np

from weighbridge.ir.dtypes import NUMPY, Array
from weighbridge.ir.findings import CheckpointError, damaged
from weighbridge.ir.tensor import Tensor, spans
from weighbridge.storage.changes import StampedPath, changed, stamp_of
from weighbridge.storage.text import unreadable

# Mapped pages count as resident memory, so a strided read maps only this much at a time.
_MAPPED_BYTES = 8 << 20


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
        row_bytes = self.row_bytes
        data = read_range(self.path, self.offset + start * row_bytes, (stop - start) * row_bytes)
        return data.view(NUMPY[self.dtype]).reshape(stop - start, *self.shape[1:])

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
    descriptor = open_for_reading(path)
    try:
        done = 0
        while done < length:
            count = os.preadv(descriptor, [data[done:].data], offset + done)
            if count == 0:
                raise shrank(path)
            done += count
    except OSError as error:
        raise unreadable(path, error) from error
    finally:
        os.close(descriptor)
    return data


def shrank(path: str) -> CheckpointError:
    return damaged(
        "file-truncated",
        "the file became shorter while it was being read",
        file=path,
        fix="Wait for whatever is writing it, then run again.",
    )
