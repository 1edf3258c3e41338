"""A Hub model whose weights are fetched piece by piece as they are read, and never stored whole."""

import os
import tempfile
import threading
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from weighbridge.ir.findings import CheckpointError, UnsupportedError, WeighbridgeError
from weighbridge.ir.tensor import Tensor
from weighbridge.storage import inventory
from weighbridge.storage.hub import snapshots
from weighbridge.storage.hub.listing import list_files
from weighbridge.storage.hub.remote import Fetch, RemoteFile, read_remote_header, remote_files
from weighbridge.storage.source import Source, find_local, open_listed, read_listed

# Weights come in large chunks; shapes and global scales, which lie scattered, in small ones.
_LARGE_CHUNK, _SMALL_CHUNK = 8 << 20, 64 << 10
_LARGE_CHUNKS_KEPT, _SMALL_CHUNKS_KEPT = 256, 4096


class _ChunkCache:
    """The most recently used chunks, in a file without a name: not even a crash leaves it behind."""

    def __init__(self, descriptor: int, chunk_bytes: int, slots: int) -> None:
        self._descriptor, self._chunk_bytes = descriptor, chunk_bytes
        self._free = list(range(slots - 1, -1, -1))
        self._slots: OrderedDict[tuple[str, int], int] = OrderedDict()
        self._lock = threading.Lock()
        self._fetching = [threading.Lock() for _ in range(64)]

    def read(self, remote: RemoteFile, offset: int, length: int) -> bytes:
        parts, end = [], offset + length
        while offset < end:
            index, within = divmod(offset, self._chunk_bytes)
            count = min(end - offset, self._chunk_bytes - within)
            parts.append(self._read_chunk(remote, index, within, count))
            offset += count
        return b"".join(parts)

    def _read_chunk(self, remote: RemoteFile, index: int, within: int, count: int) -> bytes:
        key, start = (remote.url, index), index * self._chunk_bytes
        # Threads that want the same chunk wait for one download.
        with self._fetching[hash(key) % len(self._fetching)]:
            with self._lock:
                if key in self._slots:
                    self._slots.move_to_end(key)
                    return os.pread(self._descriptor, count, self._slots[key] * self._chunk_bytes + within)
            try:
                data = remote.fetch(start, min(self._chunk_bytes, remote.size - start))
            except WeighbridgeError as error:
                raise WeighbridgeError(f"the download broke off: {error}") from error
            with self._lock:
                slot = self._free.pop() if self._free else self._slots.popitem(last=False)[1]
                if os.pwrite(self._descriptor, data, slot * self._chunk_bytes) == len(data):
                    self._slots[key] = slot
                else:
                    self._free.append(slot)
            return data[within : within + count]


@contextmanager
def open_streamed(label: str, destination: Path) -> Iterator[Source]:
    """Side files go to the Hub cache. Up to 2.4 GB of weights are kept, on the destination's disk."""
    if find_local(label):
        raise WeighbridgeError(f"--stream reads a Hub model, and {label} is a local path")
    listing = list_files(label)
    if listing.cache:
        yield open_listed(listing)
        return
    if listing.file and inventory.is_gguf(listing.file):
        raise UnsupportedError(f"{label}: a GGUF file cannot be streamed. Run without --stream.")
    names = [listing.file] if listing.file else listing.files
    if not any("/" not in name and name.lower().endswith(".safetensors") for name in names):
        raise UnsupportedError(f"{label}: only safetensors files can be streamed. Run without --stream.")
    root, files = snapshots.download(listing, with_weights=False), remote_files(listing)
    folder = next(parent for parent in destination.resolve().parents if parent.exists())
    with tempfile.TemporaryFile(dir=folder) as large_file, tempfile.TemporaryFile(dir=folder) as small_file:
        large = _ChunkCache(large_file.fileno(), _LARGE_CHUNK, _LARGE_CHUNKS_KEPT)
        small = _ChunkCache(small_file.fileno(), _SMALL_CHUNK, _SMALL_CHUNKS_KEPT)

        def cached(remote: RemoteFile) -> Fetch:
            return lambda offset, length: (small if length <= _SMALL_CHUNK // 4 else large).read(
                remote, offset, length
            )

        def read_shard(path: Path) -> dict[str, Tensor]:
            remote = files[path.relative_to(root).as_posix()]
            header = read_remote_header(remote, path, cached(remote))
            if isinstance(header, CheckpointError):
                raise header
            return header

        source = read_listed(Source(listing.origin(root)), list(files), listing.file, read_shard)
        snapshots.download_files(listing, [name for name, path in source.files.items() if not path.exists()])
        yield source
