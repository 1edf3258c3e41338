"""A file that several threads write at once."""

import ctypes
import mmap
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Self

import numpy as np

from weighbridge.ir.dtypes import Array
from weighbridge.ir.tensor import TILE_BYTES, spans
from weighbridge.storage.containers.stored import open_for_reading, read_into, read_range

_SYNC_FILE_RANGE_WRITE = 2
_MADV_POPULATE_WRITE = 23
_TMPFS = 0x01021994
# Mapped pages count as resident memory, so a thread holds this many bytes of them at most.
_MAPPED_BYTES = 4 << 20
# Below this, mapping the pages costs more than waiting for the file's lock.
_LEAST_MAPPED_BYTES = 64 << 10


class SharedFile:
    """An existing file of its final size. It is open while any thread is inside a `with` block on it.

    The system lets one thread at a time write to a file. A disk is slower than that thread, but memory is
    not: on a tmpfs, a thread that finds the file busy writes through a mapping instead.
    """

    def __init__(self, path: Path) -> None:
        self._path, self._users, self._descriptor = path, 0, -1
        self._mapping: Array | None = None
        self._counting, self._busy = threading.Lock(), threading.Lock()

    def __enter__(self) -> Self:
        with self._counting:
            if not self._users:
                self._descriptor = os.open(self._path, os.O_RDWR)
                self._mapping = _map_if_in_memory(self._descriptor)
            self._users += 1
        return self

    def __exit__(self, *_: object) -> None:
        with self._counting:
            self._users -= 1
            if not self._users:
                descriptor, self._descriptor, self._mapping = self._descriptor, -1, None
                os.close(descriptor)

    def write(self, position: int, data: Array) -> None:
        def fill(done: int, target: Array) -> None:
            target[:] = data[done : done + len(target)]

        self._write(position, data.size, fill, lambda: write_at(self._descriptor, position, data))

    def copy(self, position: int, path: str, offset: int, size: int) -> None:
        """Write a range of another file."""

        def fill(done: int, target: Array) -> None:
            read_into(path, offset + done, target)

        def call_system() -> None:
            copied = _copy_in_kernel(self._descriptor, position, path, offset, size)
            for begin, end in spans(copied, size, TILE_BYTES):
                write_at(self._descriptor, position + begin, read_range(path, offset + begin, end - begin))

        self._write(position, size, fill, call_system)

    def start_writeback(self, begin: int, end: int) -> None:
        """The disk then works while the next bytes are computed, and the final fsync has little to do."""
        if sys.platform == "linux":
            _linux().sync_file_range(self._descriptor, begin, end - begin, _SYNC_FILE_RANGE_WRITE)

    def _write(
        self, position: int, size: int, fill: Callable[[int, Array], None], call_system: Callable[[], None]
    ) -> None:
        if self._mapping is None or size < _LEAST_MAPPED_BYTES:
            call_system()
        elif self._busy.acquire(blocking=False):
            try:
                call_system()
            finally:
                self._busy.release()
        elif not _fill_mapped(self._mapping[position : position + size], fill):
            call_system()


def write_at(descriptor: int, position: int, data: Array) -> None:
    done = 0
    while done < data.size:
        done += os.pwrite(descriptor, data[done:].data, position + done)


def _copy_in_kernel(descriptor: int, position: int, path: str, offset: int, size: int) -> int:
    """How many of the bytes it copied. File systems refuse the call with many errors, even EIO and ENOENT.

    Reading and writing the rest meets any true fault again, and says which of the two files has it.
    """
    done, source = 0, open_for_reading(path)
    with suppress(OSError):
        while done < size and hasattr(os, "copy_file_range"):
            if not (
                count := os.copy_file_range(source, descriptor, size - done, offset + done, position + done)
            ):
                break
            done += count
    os.close(source)
    return done


@cache
def _linux() -> ctypes.CDLL:
    """Python's own `madvise` keeps the GIL, and it has no binding for the other two."""
    library = ctypes.CDLL(None)
    library.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    library.sync_file_range.argtypes = (ctypes.c_int, ctypes.c_int64, ctypes.c_int64, ctypes.c_uint)
    return library


def _map_if_in_memory(descriptor: int) -> Array | None:
    status = (ctypes.c_long * 32)()
    if sys.platform != "linux" or _linux().fstatfs(descriptor, status) or status[0] != _TMPFS:
        return None
    try:
        return np.frombuffer(mmap.mmap(descriptor, 0), np.uint8)
    except OSError:  # a limit on the address space, or on open files
        return None


def _fill_mapped(target: Array, fill: Callable[[int, Array], None]) -> bool:
    """The pages are asked for first: touching one that a full tmpfs cannot give would kill the process."""
    advise, base = _linux().madvise, target.ctypes.data
    for begin, end in spans(0, len(target), _MAPPED_BYTES):
        lead = (base + begin) % mmap.PAGESIZE
        pages = base + begin - lead, lead + end - begin
        if advise(*pages, _MADV_POPULATE_WRITE):
            return False
        fill(begin, target[begin:end])
        advise(*pages, mmap.MADV_DONTNEED)
    return True
