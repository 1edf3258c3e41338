"""Writing tensors into a file at known offsets, from several threads at once."""

import ctypes
import errno
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from weighbridge.ir.dtypes import ITEM_BYTES, Array, as_bytes, same_bytes
from weighbridge.ir.rearranged import leaves
from weighbridge.ir.tensor import TILE_BYTES, ComputedByColumns, Tensor, spans
from weighbridge.storage.containers.safetensors import lay_out
from weighbridge.storage.containers.stored import StoredTensor, open_for_reading, read_range, shrank

PIECE_BYTES = 32 << 20
_NO_KERNEL_COPY = (errno.EXDEV, errno.ENOSYS, errno.EINVAL, errno.EOPNOTSUPP, errno.EPERM, errno.EBADF)
_SYNC_FILE_RANGE_WRITE = 2


@dataclass(frozen=True, slots=True)
class Piece:
    """Rows of a tensor that begins at `offset` in its file; columns, for one computed by columns."""

    tensor: Tensor
    offset: int
    start: int
    stop: int

    @property
    def nbytes(self) -> int:
        axis = 1 if isinstance(self.tensor, ComputedByColumns) else 0
        return self.tensor.nbytes * (self.stop - self.start) // (self.tensor.shape or (1,))[axis]

    def chunks(self) -> Iterator[tuple[int, Array]]:
        """The piece's bytes, as runs with their file offsets."""
        tensor = self.tensor
        if not isinstance(tensor, ComputedByColumns):
            position = self.offset + self.start * tensor.row_bytes
            for tile in tensor.tiles(self.start, self.stop):
                yield position, as_bytes(tile)
                position += tile.nbytes
        elif self.stop - self.start == tensor.shape[1]:
            yield self.offset, as_bytes(tensor.read_columns(self.start, self.stop))
        else:
            position = self.offset + self.start * ITEM_BYTES[tensor.dtype]
            for index, row in enumerate(tensor.read_columns(self.start, self.stop)):
                yield position + index * tensor.row_bytes, as_bytes(row)


@dataclass(frozen=True, slots=True)
class FilePlan:
    """Every byte of one output file: a header, and tensors at their offsets."""

    header: bytes
    placed: tuple[tuple[Tensor, int], ...]

    @staticmethod
    def safetensors(tensors: Mapping[str, Tensor], library: str = "pt") -> "FilePlan":
        header, offsets = lay_out(tensors, library)
        return FilePlan(header, tuple((tensors[name], offset) for name, offset in offsets.items()))

    @property
    def size(self) -> int:
        return len(self.header) + sum(tensor.nbytes for tensor, _ in self.placed)

    def create(self, path: Path) -> None:
        with path.open("wb") as file:
            file.write(self.header)
            file.truncate(self.size)

    def finish(self, path: Path) -> None:
        """Write what depends on the tensors' bytes, once every piece is in the file. Safe to repeat."""

    def _leaves(self) -> Iterator[tuple[Tensor, int]]:
        """A stack is written part by part, so that each part is copied or computed in its own best way."""
        for tensor, offset in self.placed:
            for part in leaves(tensor):
                yield part, offset
                offset += part.nbytes

    def pieces(self) -> Iterator[Piece]:
        for tensor, offset in self._leaves():
            if tensor.nbytes == 0:
                continue
            if isinstance(tensor, ComputedByColumns):
                column_bytes = tensor.nbytes // tensor.shape[1]
                step = max(PIECE_BYTES // column_bytes // tensor.column_multiple, 1) * tensor.column_multiple
                extent = tensor.shape[1]
            else:
                if isinstance(tensor, StoredTensor) or tensor.row_bytes > TILE_BYTES:
                    tensor = tensor.view("U8", (tensor.nbytes,))
                extent, step = tensor.row_count, PIECE_BYTES // tensor.row_bytes
            yield from (Piece(tensor, offset, start, stop) for start, stop in spans(0, extent, step))


def write_pieces(path: Path, pieces: list[Piece]) -> None:
    descriptor = os.open(path, os.O_WRONLY)
    try:
        for piece in pieces:
            if not (
                isinstance(piece.tensor, StoredTensor) and _copy_in_kernel(descriptor, piece.tensor, piece)
            ):
                for position, data in piece.chunks():
                    write_at(descriptor, position, data)
        if (
            not isinstance(pieces[-1].tensor, ComputedByColumns)
            or pieces[-1].stop == pieces[-1].tensor.shape[1]
        ):
            _start_writeback(descriptor, pieces)
    finally:
        os.close(descriptor)


def holds_pieces(path: Path, pieces: list[Piece]) -> bool:
    """Whether the file already has exactly the bytes that writing these pieces would give it."""
    chunks = (chunk for piece in pieces for chunk in piece.chunks())
    return all(same_bytes(read_range(str(path), position, data.size), data) for position, data in chunks)


def write_at(descriptor: int, position: int, data: Array) -> None:
    done = 0
    while done < data.size:
        done += os.pwrite(descriptor, data[done:].data, position + done)


def flush(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # some network file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)


def _copy_in_kernel(descriptor: int, tensor: StoredTensor, piece: Piece) -> bool:
    if not hasattr(os, "copy_file_range"):
        return False
    position, end = piece.start * tensor.row_bytes, piece.stop * tensor.row_bytes
    source = open_for_reading(tensor.path)
    try:
        while position < end:
            count = os.copy_file_range(
                source, descriptor, end - position, tensor.offset + position, piece.offset + position
            )
            if count == 0:
                if os.fstat(source).st_size < tensor.offset + end:
                    raise shrank(tensor.path)
                return False
            position += count
    except OSError as error:
        if error.errno in _NO_KERNEL_COPY:
            return False
        raise
    finally:
        os.close(source)
    return True


@cache
def _sync_file_range() -> Callable[[int, int, int, int], int] | None:
    function = getattr(ctypes.CDLL(None), "sync_file_range", None)
    if function is not None:
        function.argtypes = (ctypes.c_int, ctypes.c_int64, ctypes.c_int64, ctypes.c_uint)
    return function


def _start_writeback(descriptor: int, pieces: list[Piece]) -> None:
    # The disk then works while the next pieces are computed, and the final fsync has little left to do.
    if start := _sync_file_range():
        first, last = pieces[0], pieces[-1]
        begin = first.offset + (
            0 if isinstance(first.tensor, ComputedByColumns) else first.start * first.tensor.row_bytes
        )
        rows = last.tensor.row_count if isinstance(last.tensor, ComputedByColumns) else last.stop
        start(descriptor, begin, last.offset + rows * last.tensor.row_bytes - begin, _SYNC_FILE_RANGE_WRITE)
