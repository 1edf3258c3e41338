"""A stream for each running task, with buffers that are allocated once and then reused.

A task reads a file into one half of its pinned buffer while the other is on the bus, and the transfers and
kernels of different tasks overlap.
"""

import ctypes
import math
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np

from weighbridge.ir.dtypes import ITEM_BYTES, NUMPY, Array, as_bytes, round_up
from weighbridge.ir.tensor import Tensor, spans
from weighbridge.kernels.gpu.driver import Driver
from weighbridge.storage.containers.stored import StoredTensor, read_into

Holder = TypeVar("Holder")

# Each read and each wait gives up the GIL, and among many threads getting it back takes half a millisecond.
_STAGING_BYTES = 16 << 20
_SMALLEST_BLOCK = 1 << 16
# Programs take narrow floats as their bits, and widen them themselves.
_POINTERS = {"F32": "*fp32", "I32": "*i32", "BF16": "*u16", "F16": "*u16"}


@dataclass(frozen=True, eq=False)
class Buffer:
    """An array on the GPU, for the stream that made it."""

    address: int
    dtype: str
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ITEM_BYTES[self.dtype]


class _Pool:
    """Blocks of four sizes to an octave. A block comes back when the object around it is collected."""

    def __init__(self, allocate: Callable[[int], int], free: Callable[[int], None]) -> None:
        self._allocate, self._free = allocate, free
        self._idle: defaultdict[int, list[int]] = defaultdict(list)

    def lend(self, size: int, wrap: Callable[[int], Holder]) -> Holder:
        size = round_up(size or 1, max(1 << size.bit_length() >> 3, _SMALLEST_BLOCK))
        idle = self._idle[size]
        try:
            address = idle.pop()
        except IndexError:
            address = self._allocate(size)
        holder = wrap(address)
        weakref.finalize(holder, idle.append, address).atexit = False
        return holder

    def release(self) -> None:
        for idle in list(self._idle.values()):
            with suppress(IndexError):
                while True:
                    self._free(idle.pop())


class Stream:
    """Work runs in the order of the calls, so a block can be lent again while a kernel still reads it."""

    def __init__(self, card: "Card") -> None:
        self._card, self._driver = card, card.driver
        self._handle = card.driver.new_stream()
        self._memory = _Pool(card.driver.allocate, card.driver.free)
        self._staging: Array | None = None
        # So many bytes of it may still be on the bus.
        self._staged = 0

    def empty(self, dtype: str, *shape: int) -> Buffer:
        size = math.prod(shape) * ITEM_BYTES[dtype]
        return self._memory.lend(size, partial(Buffer, dtype=dtype, shape=shape))

    def zeros(self, dtype: str, *shape: int) -> Buffer:
        buffer = self.empty(dtype, *shape)
        self._driver.clear(self._handle, buffer.address, buffer.nbytes)
        return buffer

    def upload(self, values: Array, dtype: str) -> Buffer:
        buffer = self.empty(dtype, *values.shape)
        self._send(buffer, 0, values.nbytes, partial(_copy_from, as_bytes(values)))
        return buffer

    def upload_rows(self, tensor: Tensor, start: int, stop: int) -> Buffer:
        buffer = self.empty(tensor.dtype, stop - start, *tensor.shape[1:])
        if isinstance(tensor, StoredTensor):
            first = tensor.offset + start * tensor.row_bytes
            self._send(buffer, 0, buffer.nbytes, lambda at, room: read_into(tensor.path, first + at, room))
            return buffer
        done = 0
        for tile in tensor.tiles(start, stop):
            self._send(buffer, done, tile.nbytes, partial(_copy_from, as_bytes(tile)))
            done += tile.nbytes
        return buffer

    def download(self, *buffers: Buffer) -> list[Array]:
        """Waits for the stream. The arrays lie in pinned memory, so they are not to be kept for long."""
        arrays = [self._pinned_bytes(buffer.nbytes) for buffer in buffers]
        for array, buffer in zip(arrays, buffers, strict=True):
            self._driver.copy(self._handle, array.ctypes.data, buffer.address, buffer.nbytes)
        self._driver.wait(self._handle)
        self._staged = 0
        return [a.view(NUMPY[b.dtype]).reshape(b.shape) for a, b in zip(arrays, buffers, strict=True)]

    def run(self, program: Any, programs: int, *arguments: Buffer | float, **constants: object) -> None:
        """Sizes are arguments and not constants, so that one compilation serves every shape."""
        function = self._card.function(program, tuple(map(_type_of, arguments)), constants)
        values = [each.address if isinstance(each, Buffer) else each for each in arguments]
        self._driver.launch(self._handle, function, programs, values)

    def release(self) -> None:
        self._driver.wait(self._handle)
        self._staging = None
        self._memory.release()

    def _send(self, target: Buffer, offset: int, size: int, fill: Callable[[int, Array], None]) -> None:
        if self._staging is None:
            self._staging = self._pinned_bytes(_STAGING_BYTES)
        for begin, end in spans(0, size, _STAGING_BYTES // 2):
            if self._staged + end - begin > _STAGING_BYTES:
                self._driver.wait(self._handle)
                self._staged = 0
            room = self._staging[self._staged : self._staged + end - begin]
            fill(begin, room)
            self._driver.copy(self._handle, target.address + offset + begin, room.ctypes.data, end - begin)
            self._staged += end - begin

    def _pinned_bytes(self, size: int) -> Array:
        return self._card.pinned.lend(size, partial(_bytes_at, size))


class Card:
    """A GPU with its streams and its compiled programs."""

    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        # Shared by the streams, since a result outlives its task's hold on one.
        self.pinned = _Pool(driver.allocate_pinned, driver.free_pinned)
        self._functions: dict[tuple[object, ...], Any] = {}
        self._idle: list[Stream] = []
        self._compiling, self._lending = threading.Lock(), threading.Lock()

    @contextmanager
    def stream(self) -> Iterator[Stream]:
        """One that no other task holds. There are only as many as were ever needed at once."""
        with self.driver.attached():
            with self._lending:
                idle = self._idle.pop() if self._idle else None
            stream = idle or Stream(self)
            try:
                yield stream
            finally:
                self._idle.append(stream)

    def function(self, program: Any, types: tuple[str, ...], constants: dict[str, object]) -> Any:
        key = (program.__name__, types, *constants.values())
        if key not in self._functions:
            with self._compiling:
                if key not in self._functions:
                    named = dict(zip(program.arg_names, types, strict=False))
                    self._functions[key] = self.driver.load(program, named, constants)
        return self._functions[key]

    def release(self) -> None:
        """Gives back the memory that no task is using."""
        with self.driver.attached(), self._lending:
            for stream in self._idle:
                stream.release()
            self.pinned.release()


def _bytes_at(size: int, address: int) -> Array:
    return np.asarray((ctypes.c_uint8 * size).from_address(address))


def _copy_from(data: Array, begin: int, room: Array) -> None:
    room[:] = data[begin : begin + len(room)]


def _type_of(argument: Buffer | float) -> str:
    if isinstance(argument, Buffer):
        return _POINTERS.get(argument.dtype, "*u8")
    return "fp32" if isinstance(argument, float) else "i32"
