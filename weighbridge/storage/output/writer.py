"""Writing tensors into a file at known offsets, in pieces that can be taken in any order."""

import errno
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import groupby, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from weighbridge.execution.slots import taking_turns
from weighbridge.ir.dtypes import ITEM_BYTES, Array, as_bytes, same_bytes
from weighbridge.ir.rearranged import leaves
from weighbridge.ir.tensor import TILE_BYTES, ComputedByColumns, Tensor, spans
from weighbridge.storage.containers.safetensors import lay_out
from weighbridge.storage.containers.stored import SMALL_BYTES, StoredTensor, read_range, reading_ahead
from weighbridge.storage.output.shared_file import SharedFile

PIECE_BYTES = 32 << 20
# A larger module is better computed twice by many threads than once by one.
_MOST_BYTES_TOGETHER = 256 << 20
_LEAST_WRITEBACK_BYTES = 1 << 20


class Piece(NamedTuple):
    """Rows of a tensor that begins at `offset` in its file; columns, for one computed by columns."""

    tensor: Tensor
    offset: int
    start: int
    stop: int
    nbytes: int

    def completed(self) -> tuple[int, int]:
        """The range of the file that is final once this piece, and those before it, are written."""
        tensor, offset = self.tensor, self.offset
        if isinstance(tensor, ComputedByColumns):
            return offset, offset + tensor.nbytes * (self.stop == tensor.shape[1])
        return offset + self.start * tensor.row_bytes, offset + self.stop * tensor.row_bytes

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
    # The lengths of runs of `placed` that one task writes, since they are computed together.
    runs: tuple[int, ...] | None = field(default=None, kw_only=True)

    @staticmethod
    def safetensors(tensors: Mapping[str, Tensor], library: str = "pt") -> "FilePlan":
        header, offsets = lay_out(tensors, library)
        return FilePlan(header, tuple((tensors[name], offset) for name, offset in offsets.items()))

    @staticmethod
    def safetensors_by_module(tensors: Mapping[str, Tensor], library: str) -> "FilePlan":
        """The same bytes, written a module at a time with its largest tensor first. Modules come together."""
        header, offsets = lay_out(tensors, library)
        modules = [
            sorted(names, key=lambda name: -tensors[name].nbytes)
            for _, names in groupby(tensors, lambda name: name.rpartition(".")[0])
        ]
        placed = tuple((tensors[name], offsets[name]) for names in modules for name in names)
        return FilePlan(header, placed, runs=tuple(map(len, modules)))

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

    def units(self) -> Iterator[list[Piece]]:
        """The pieces, in the smallest lists that a task may take."""
        placed = iter(self.placed)
        for length in self.runs or (len(self.placed),):
            pieces = FilePlan(b"", run := tuple(islice(placed, length))).pieces()
            if self.runs and run[0][0].nbytes <= _MOST_BYTES_TOGETHER:
                yield list(pieces)
            else:
                yield from ([piece] for piece in pieces)

    def pieces(self) -> Iterator[Piece]:
        for tensor, offset in self._leaves():
            if (size := tensor.nbytes) == 0:
                continue
            if isinstance(tensor, ComputedByColumns):
                column_bytes = tensor.nbytes // tensor.shape[1]
                step = max(PIECE_BYTES // column_bytes // tensor.column_multiple, 1) * tensor.column_multiple
                extent = tensor.shape[1]
            elif size <= SMALL_BYTES:
                yield Piece(tensor, offset, 0, tensor.row_count, size)
                continue
            else:
                if isinstance(tensor, StoredTensor) or tensor.row_bytes > TILE_BYTES:
                    tensor = tensor.view("U8", (tensor.nbytes,))
                extent, step = tensor.row_count, PIECE_BYTES // tensor.row_bytes
            for start, stop in spans(0, extent, step):
                yield Piece(tensor, offset, start, stop, size // extent * (stop - start))


def write_pieces(path: Path, pieces: list[Piece]) -> None:
    write_into(SharedFile(path), pieces)


def write_into(file: SharedFile, pieces: list[Piece]) -> None:
    begin = end = 0
    # Small tensors share their system calls, in reading and in writing.
    small: dict[int, bytes] = {}
    with taking_turns([piece.nbytes for piece in pieces]), reading_ahead(), file:
        for piece in pieces:
            tensor = piece.tensor
            if piece.nbytes <= SMALL_BYTES and piece.nbytes == tensor.nbytes:
                small[piece.offset] = tensor.read_bytes(0, piece.nbytes).tobytes()
                first, last = piece.offset, piece.offset + piece.nbytes
            else:
                _write_piece(file, piece)
                first, last = piece.completed()
            begin, end = (begin if first == end else first), last
            if end - begin >= _LEAST_WRITEBACK_BYTES:
                _write_joined(file, small)
                file.start_writeback(begin, end)
                begin = end
        _write_joined(file, small)


def _write_piece(file: SharedFile, piece: Piece) -> None:
    if isinstance(tensor := piece.tensor, StoredTensor):
        skipped = piece.start * tensor.row_bytes
        file.copy(piece.offset + skipped, tensor.path, tensor.offset + skipped, piece.nbytes)
    else:
        for position, data in piece.chunks():
            file.write(position, data)


def _write_joined(file: SharedFile, by_position: dict[int, bytes]) -> None:
    """Empties `by_position`, with one write for each run of neighbours."""
    for position in sorted(by_position):
        run = bytearray()
        while data := by_position.pop(position + len(run), None):
            run += data
        if run:
            file.write(position, np.frombuffer(run, np.uint8))


def holds_pieces(path: Path, pieces: list[Piece]) -> bool:
    """Whether the file already has exactly the bytes that writing these pieces would give it."""
    chunks = (chunk for piece in pieces for chunk in piece.chunks())
    with taking_turns([piece.nbytes for piece in pieces]), reading_ahead():
        return all(same_bytes(read_range(str(path), position, data.size), data) for position, data in chunks)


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
