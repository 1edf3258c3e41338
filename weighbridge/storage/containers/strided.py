"""A tensor in a file whose elements are not in row-major order, as `torch.save` leaves a transposed one."""

import mmap
import os
from collections.abc import Iterator

import numpy as np

from weighbridge.ir.dtypes import ITEM_BYTES, NUMPY, Array
from weighbridge.ir.rearranged import Concatenated
from weighbridge.ir.tensor import Tensor, spans
from weighbridge.storage.containers.stored import open_for_reading, shrank

# Mapped pages count as resident memory, so only about this much is mapped at a time.
_WINDOW_BYTES = 8 << 20


def extent(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    """How far the last element lies from the first, in the unit of `strides`."""
    return sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))


class StridedTensor(Tensor):
    """Has at least one axis. `offset` and `strides` count bytes."""

    __slots__ = ("offset", "path", "strides")

    def __init__(
        self, dtype: str, shape: tuple[int, ...], path: str, offset: int, strides: tuple[int, ...]
    ) -> None:
        super().__init__(dtype, shape)
        self.path, self.offset, self.strides = path, offset, strides

    @property
    def file(self) -> str:
        return self.path

    def read_rows(self, start: int, stop: int) -> Array:
        item = ITEM_BYTES[self.dtype]
        result = np.empty((stop - start, *self.shape[1:]), f"u{item}")
        widest = max(range(result.ndim), key=lambda axis: (result.shape[axis] > 1) * self.strides[axis])
        stride = self.strides[widest]
        descriptor = open_for_reading(self.path)
        try:
            for first, last in spans(0, result.size and result.shape[widest], _WINDOW_BYTES // (stride or 1)):
                part = result[(slice(None),) * widest + (slice(first, last),)]
                begin = self.offset + start * self.strides[0] + first * stride
                lead, length = begin % mmap.ALLOCATIONGRANULARITY, extent(part.shape, self.strides) + item
                if os.fstat(descriptor).st_size < begin + length:
                    raise shrank(self.path)
                with mmap.mmap(
                    descriptor, lead + length, access=mmap.ACCESS_READ, offset=begin - lead
                ) as run:
                    part[...] = np.ndarray(part.shape, part.dtype, run, lead, self.strides)
        finally:
            os.close(descriptor)
        return result.view(NUMPY[self.dtype])

    def _window(self, dtype: str, shape: tuple[int, ...], offset: int) -> Tensor:
        if len(self.shape) < 3 or self.row_bytes <= _WINDOW_BYTES:
            return super()._window(dtype, shape, offset)
        starts = (self.offset + row * self.strides[0] for row in range(self.row_count))
        rows = [StridedTensor(self.dtype, self.shape[1:], self.path, at, self.strides[1:]) for at in starts]
        return Concatenated(self.shape, rows)._window(dtype, shape, offset)

    def tiles(self, start: int = 0, stop: int | None = None) -> Iterator[Array]:
        # Any run of rows may touch the whole tensor, so the runs are few and long.
        stop = self.row_count if stop is None else stop
        for first, last in spans(start, stop, _WINDOW_BYTES // max(self.row_bytes, 1)):
            yield self.read_rows(first, last)
