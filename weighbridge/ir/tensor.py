"""Tensors that are described now and read later, a range of rows at a time."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from weighbridge.ir.cores import usable_cores
from weighbridge.ir.dtypes import ITEM_BYTES, NUMPY, Array, as_bytes, ceil_div, round_to, to_float

# Small enough to stay in cache between a read, a kernel and a write.
TILE_BYTES = 1 << 20
# Longer, for work that is one call without temporaries. Threads queue for the GIL after each call, which
# on many cores costs more than leaving the cache does.
RUN_BYTES = (2 if usable_cores() <= 4 else 8) << 20

RangeReader = Callable[[int, int], Array]


def spans(start: int, stop: int, step: int) -> Iterator[tuple[int, int]]:
    step = max(step, 1)
    return ((first, min(first + step, stop)) for first in range(start, stop, step))


class Tensor(ABC):
    """A row is an index along the first axis; a scalar counts as one row."""

    __slots__ = ("dtype", "shape")

    def __init__(self, dtype: str, shape: tuple[int, ...]) -> None:
        self.dtype = dtype
        self.shape = shape

    @abstractmethod
    def read_rows(self, start: int, stop: int) -> Array:
        """Rows `start` to `stop`. Callers must not change the result in place."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ITEM_BYTES[self.dtype]

    @property
    def row_count(self) -> int:
        return self.shape[0] if self.shape else 1

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * ITEM_BYTES[self.dtype]

    @property
    def file(self) -> str | None:
        """The file that holds the tensor, for messages."""
        return None

    def describe(self) -> str:
        return f"{self.dtype} {list(self.shape)}"

    def read(self) -> Array:
        return self.read_rows(0, self.row_count).reshape(self.shape)

    def read_floats(self, precision: type = np.float32) -> Array:
        return to_float(self.read(), self.dtype, precision)

    def read_columns(self, start: int, stop: int) -> Array:
        """Columns `start` to `stop` of a matrix."""
        return np.concatenate([tile[:, start:stop].copy() for tile in self.tiles()] or [self.read()])

    def read_bytes(self, begin: int, end: int) -> Array:
        """A range of the tensor's bytes, as a flat array."""
        row_bytes = max(self.row_bytes, 1)
        first = begin // row_bytes
        data = as_bytes(self.read_rows(first, ceil_div(end, row_bytes)))
        return data[begin - first * row_bytes : end - first * row_bytes]

    def in_short_rows(self) -> "Tensor":
        """For work on each element alone: flat, unless it is a matrix of which a row fits in a tile."""
        return self if len(self.shape) == 2 and self.row_bytes <= TILE_BYTES else self.reshape(self.size)

    def tiles(self, start: int = 0, stop: int | None = None) -> Iterator[Array]:
        """The rows from `start` to `stop`, in cache-sized runs."""
        stop = self.row_count if stop is None else stop
        return self.runs(start, stop, max(TILE_BYTES // max(self.row_bytes, 1), 1))

    def runs(self, start: int, stop: int, step: int) -> Iterator[Array]:
        """The rows from `start` to `stop`, `step` at a time."""
        return (self.read_rows(*run) for run in spans(start, stop, step))

    def pick_rows(self, rows: Sequence[int]) -> Array:
        """A few rows, which lie far apart."""
        return np.concatenate([self.read_rows(row, row + 1) for row in rows])

    def view(self, dtype: str, shape: tuple[int, ...] | None = None) -> "Tensor":
        """The same bytes under another type or shape."""
        shape = self.shape if shape is None else shape
        if (dtype, shape) == (self.dtype, self.shape):
            return self
        if math.prod(shape) * ITEM_BYTES[dtype] != self.nbytes:
            raise ValueError(f"cannot view {self.describe()} as {dtype} {list(shape)}")
        return self._window(dtype, shape, 0)

    def reshape(self, *shape: int) -> "Tensor":
        return self.view(self.dtype, shape)

    def slice_rows(self, start: int, stop: int) -> "Tensor":
        if not 0 <= start <= stop <= self.row_count:
            raise ValueError(f"rows {start}:{stop} are outside {self.describe()}")
        return self._window(self.dtype, (stop - start, *self.shape[1:]), start * self.row_bytes)

    def _window(self, dtype: str, shape: tuple[int, ...], offset: int) -> "Tensor":
        return _Window(dtype, shape, self, offset)


class _Window(Tensor):
    """Some of another tensor's bytes. A window of a window skips it, since its rows may be vast."""

    __slots__ = ("offset", "source")

    def __init__(self, dtype: str, shape: tuple[int, ...], source: Tensor, offset: int) -> None:
        super().__init__(dtype, shape)
        self.source, self.offset = source, offset

    @property
    def file(self) -> str | None:
        return self.source.file

    def read_rows(self, start: int, stop: int) -> Array:
        data = self.read_bytes(start * self.row_bytes, stop * self.row_bytes)
        return data.view(NUMPY[self.dtype]).reshape(stop - start, *self.shape[1:])

    def read_bytes(self, begin: int, end: int) -> Array:
        return self.source.read_bytes(self.offset + begin, self.offset + end)

    def _window(self, dtype: str, shape: tuple[int, ...], offset: int) -> Tensor:
        if (dtype, shape) == (self.source.dtype, self.source.shape):
            return self.source
        return _Window(dtype, shape, self.source, self.offset + offset)


class InMemory(Tensor):
    __slots__ = ("values",)

    def __init__(self, dtype: str, values: object) -> None:
        self.values = round_to(np.asarray(values), dtype)
        super().__init__(dtype, self.values.shape)

    def read_rows(self, start: int, stop: int) -> Array:
        return np.ascontiguousarray(np.atleast_1d(self.values)[start:stop])


class Computed(Tensor):
    """A tensor whose rows a function produces on demand."""

    __slots__ = ("_produce",)

    def __init__(self, dtype: str, shape: tuple[int, ...], produce: RangeReader) -> None:
        super().__init__(dtype, shape)
        self._produce = produce

    def read_rows(self, start: int, stop: int) -> Array:
        return self._produce(start, stop)


class ComputedByColumns(Tensor):
    """A matrix that is cheap to produce a range of columns at a time, as a transposed one is."""

    __slots__ = ("_produce", "column_multiple")

    def __init__(
        self, dtype: str, shape: tuple[int, int], produce: RangeReader, column_multiple: int = 1
    ) -> None:
        super().__init__(dtype, shape)
        self._produce = produce
        self.column_multiple = column_multiple

    def read_rows(self, start: int, stop: int) -> Array:
        return self._produce(0, self.shape[1])[start:stop]

    def read_columns(self, start: int, stop: int) -> Array:
        return self._produce(start, stop)


def constant(dtype: str, shape: tuple[int, ...], value: float) -> Tensor:
    return Computed(dtype, shape, partial(_fill, dtype, shape[1:], value))


def mapped(source: Tensor, dtype: str, function: Callable[[Array], Array]) -> Tensor:
    """`function` applied to each element, and the result rounded to `dtype`."""
    rows = source.in_short_rows()
    return Computed(dtype, rows.shape, partial(_map_rows, rows, dtype, function)).reshape(*source.shape)


def cast(source: Tensor, dtype: str) -> Tensor:
    if source.dtype == dtype:
        return source
    precision = np.float64 if "F64" in (dtype, source.dtype) else np.float32
    return mapped(source, dtype, partial(to_float, dtype=source.dtype, precision=precision))


def _fill(dtype: str, row_shape: tuple[int, ...], value: float, start: int, stop: int) -> Array:
    return np.full((stop - start, *row_shape), value, NUMPY[dtype])


def _map_rows(source: Tensor, dtype: str, function: Callable[[Array], Array], start: int, stop: int) -> Array:
    return round_to(function(source.read_rows(start, stop)), dtype)
