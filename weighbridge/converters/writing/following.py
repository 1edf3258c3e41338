"""Opening the output before it is written, so that the read-back can follow the writer shard by shard.

A shard is then read while it is still in the page cache, and while the disk takes the next.
"""

import threading
from collections.abc import Iterator
from pathlib import Path

from weighbridge.converters.writing.shards import Writing, is_laid_out
from weighbridge.ir.findings import Finding
from weighbridge.ir.tensor import Tensor
from weighbridge.storage.containers.stored import StoredTensor
from weighbridge.storage.output.writer import FilePlan, holds_pieces, write_pieces
from weighbridge.storage.source import Source


class Follower:
    """Makes the tensors of `source`, whose shards are `writing`'s, wait for their bytes.

    A reader looks at a few small tensors as it opens a checkpoint, such as shapes and global scales. Until
    `hand_over`, a tensor that is read is therefore written first.
    """

    def __init__(self, source: Source, writing: Writing) -> None:
        self._writing, self._lock = writing, threading.Lock()
        root = source.origin.root
        self._shards = {
            str(root / name): _Shard(self, root / name, plan) for name, plan in writing.pending.items()
        }
        self._is_opening = True
        for name, tensor in source.tensors.items():
            if isinstance(tensor, StoredTensor) and (shard := self._shards.get(tensor.file)):
                source.tensors[name] = _Awaited(
                    tensor.dtype, tensor.shape, tensor.offset, shard, tensor.offset
                )

    def hand_over(self) -> None:
        """Call it before the writer starts."""
        self._is_opening = False

    def late_changes(self) -> Iterator[Finding]:
        """What was read before the writer ran must still be in the files after it."""
        while self._shards:
            shard = self._shards.pop(next(iter(self._shards)))
            early = FilePlan(b"", tuple((shard.placed[offset], offset) for offset in sorted(shard.early)))
            is_sound = is_laid_out(shard.path, shard.plan) and holds_pieces(shard.path, list(early.pieces()))
            del shard.plan, shard.placed, shard.early  # its tensors live on, and need only its path
            if not is_sound:
                message = "the shard does not hold the bytes that were written to it"
                yield Finding("shard-rejected", "error", message, shard.path.name)

    def path_of(self, shard: "_Shard", tensor_offset: int) -> str:
        if not self._is_opening:
            return self._writing.wait_for(shard.path)
        with self._lock:
            if tensor_offset in shard.placed and tensor_offset not in shard.early:
                for piece in FilePlan(b"", ((shard.placed[tensor_offset], tensor_offset),)).pieces():
                    write_pieces(shard.path, [piece])
                shard.early.add(tensor_offset)
        return str(shard.path)


class _Shard:
    def __init__(self, follower: Follower, path: Path, plan: FilePlan) -> None:
        self.follower, self.path, self.plan = follower, path, plan
        self.placed = {offset: tensor for tensor, offset in plan.placed if tensor.nbytes}
        self.early: set[int] = set()


class _Awaited(StoredTensor):
    """Every way to a stored tensor's bytes goes through its `path`, so that is where this one waits."""

    __slots__ = ("_shard", "_whole_offset")

    def __init__(
        self, dtype: str, shape: tuple[int, ...], offset: int, shard: _Shard, whole_offset: int
    ) -> None:
        self.dtype, self.shape, self.offset = dtype, shape, offset
        self._shard, self._whole_offset = shard, whole_offset

    @property
    def path(self) -> str:  # type: ignore[override]
        return self._shard.follower.path_of(self._shard, self._whole_offset)

    @property
    def file(self) -> str:
        return str(self._shard.path)

    def _window(self, dtype: str, shape: tuple[int, ...], offset: int) -> Tensor:
        return _Awaited(dtype, shape, self.offset + offset, self._shard, self._whole_offset)
