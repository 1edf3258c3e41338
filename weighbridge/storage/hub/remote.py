"""A Hub model opened from its headers, through range requests. Values are fetched only as they are read."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path

import numpy as np

from weighbridge.execution.runner import Threads
from weighbridge.ir.dtypes import NUMPY, Array
from weighbridge.ir.findings import CheckpointError, Finding, UnsupportedError, WeighbridgeError
from weighbridge.ir.tensor import Tensor
from weighbridge.storage import inventory, limits
from weighbridge.storage.containers.gguf import GgufFile, parse_gguf
from weighbridge.storage.containers.safetensors import parse_header
from weighbridge.storage.containers.stored import StoredTensor
from weighbridge.storage.hub.errors import hub_errors
from weighbridge.storage.hub.listing import CONNECTIONS, TIMEOUT_SECONDS, Listing, list_files
from weighbridge.storage.hub.retries import retried
from weighbridge.storage.source import Source, open_listed, read_gguf_model, read_listed

# Most headers fit in the first request.
_OPENING_BYTES = 64 << 10
_SIDE_FILE_BYTES = 1 << 20
# So many answers may break off with next to nothing.
_STALLS, _LEAST_PROGRESS = 4, 64 << 10

# From an offset and a length to the bytes there.
Fetch = Callable[[int, int], bytes]


@dataclass(frozen=True, slots=True)
class RemoteFile:
    label: str
    url: str
    size: int

    def fetch(self, offset: int, length: int) -> bytes:
        # The library retries a request, but not an answer that breaks off.
        data, stalls = b"", 0
        while len(data) < length and stalls < _STALLS:
            request = partial(self._receive, offset + len(data), length - len(data))
            with hub_errors(self.label):
                part = retried(request, is_content=True)
            data, stalls = data + part, stalls + (len(part) < _LEAST_PROGRESS)
        if len(data) < length:
            raise WeighbridgeError(f"{self.label}: the server sent fewer bytes than it lists. Run again.")
        return data

    def _receive(self, offset: int, length: int) -> bytes:
        """As much of the range as one request brings."""
        utils = import_module("huggingface_hub.utils")  # it is public, but its exports are not typed
        headers = {"Range": f"bytes={offset}-{offset + length - 1}", "Accept-Encoding": "identity"}
        request = utils.http_stream_backoff(
            "GET",
            self.url,
            headers=utils.build_hf_headers() | headers,
            timeout=TIMEOUT_SECONDS,
            retry_on_status_codes=(),
        )
        with request as response:
            utils.hf_raise_for_status(response)
            # A server that ignores the range sends the whole file: only its beginning is read.
            unwanted = 0 if response.status_code == 206 else offset
            sent = response.headers.get("Content-Range", f"bytes {offset}-")
            if unwanted > limits.HEADER_BYTES or not (unwanted or sent.startswith(f"bytes {offset}-")):
                raise WeighbridgeError(f"{self.label}: the server does not answer range requests")
            data = bytearray()
            with suppress(Exception):  # the HTTP client, and so its errors, differ between releases
                for chunk in response.iter_bytes():
                    data += chunk
                    if len(data) > unwanted + length:
                        break
        return bytes(data[unwanted : unwanted + length])


class _RemoteTensor(Tensor):
    __slots__ = ("fetch", "offset", "path")

    def __init__(self, dtype: str, shape: tuple[int, ...], path: str, fetch: Fetch, offset: int) -> None:
        self.dtype, self.shape, self.path, self.fetch, self.offset = dtype, shape, path, fetch, offset

    @property
    def file(self) -> str:
        return self.path

    def read_rows(self, start: int, stop: int) -> Array:
        data = self.fetch(self.offset + start * self.row_bytes, (stop - start) * self.row_bytes)
        return np.frombuffer(data, NUMPY[self.dtype]).reshape(stop - start, *self.shape[1:])

    def _window(self, dtype: str, shape: tuple[int, ...], offset: int) -> Tensor:
        return _RemoteTensor(dtype, shape, self.path, self.fetch, self.offset + offset)


@contextmanager
def open_remote(label: str, faults: list[Finding] | None = None) -> Iterator[Source]:
    """The model's configs lie in a temporary folder while the context lasts; its other files only by name."""
    listing = list_files(label)
    if listing.cache:
        source = open_listed(listing, faults)
        source.headers_only = True
        yield source
        return
    files = remote_files(listing)
    top_level = [name for name in files if "/" not in name]
    if listing.file:
        top_level = [name for name in top_level if name in (listing.file, inventory.CONFIG)]
    shards = [name for name in top_level if name.lower().endswith(".safetensors")]
    if not shards and any(name.lower().endswith(inventory.TORCH_SUFFIXES) for name in top_level):
        raise UnsupportedError(f"{label}: only safetensors files have headers. Run without --headers-only.")
    with tempfile.TemporaryDirectory(prefix="weighbridge-") as folder:
        root, threads = Path(folder), Threads(CONNECTIONS)
        source = Source(listing.origin(root), faults=faults, headers_only=True)
        if listing.file and inventory.is_gguf(listing.file):
            yield read_gguf_model(source, root / listing.file, partial(_read_remote_gguf, files, root))
            return
        texts = [name for name in top_level if _is_worth_fetching(name, files[name].size)]
        contents = threads.map(lambda name: files[name].fetch(0, files[name].size), texts)
        for name, content in zip(texts, contents, strict=True):
            (root / name).write_bytes(content)
        results = threads.map(lambda name: read_remote_header(files[name], root / name), shards)
        headers = dict(zip(shards, results, strict=True))

        def read_shard(path: Path) -> dict[str, Tensor]:
            name = path.relative_to(root).as_posix()
            header = headers[name] if name in headers else read_remote_header(files[name], path)
            if isinstance(header, CheckpointError):
                raise header
            return header

        yield read_listed(source, sorted(files), listing.file, read_shard)


def _read_remote_gguf(files: dict[str, RemoteFile], root: Path, path: Path) -> GgufFile | None:
    remote = files.get(path.relative_to(root).as_posix())
    if remote is None:
        return None
    content = parse_gguf(str(path), remote.size, remote.fetch)
    content.tensors = _remote_tensors(content.tensors, remote.fetch)
    return content


def remote_files(listing: Listing) -> dict[str, RemoteFile]:
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    def locate(name: str) -> RemoteFile:
        url = hf_hub_url(listing.repository, listing.path_of(name), revision=listing.commit)
        size = listing.files[name].size
        # Mirrors list no sizes. Only files that may be read are worth a request each.
        if size is None and name.lower().endswith((".safetensors", ".gguf", ".json", ".jinja")):
            with hub_errors(listing.label):
                size = retried(lambda: get_hf_file_metadata(url, timeout=TIMEOUT_SECONDS)).size
        return RemoteFile(listing.label, url, size or 0)

    return dict(zip(listing.files, Threads(CONNECTIONS).map(locate, listing.files), strict=True))


def _is_worth_fetching(name: str, size: int) -> bool:
    if name.lower().endswith((inventory.CONFIG, ".index.json")):
        if size > limits.JSON_BYTES:
            raise UnsupportedError(
                f"{name}: the file is larger than the limit of {limits.JSON_BYTES:,} bytes"
            )
        return True
    return name.lower().endswith((".json", ".jinja")) and size <= _SIDE_FILE_BYTES


def read_remote_header(
    remote: RemoteFile, path: Path, fetch_values: Fetch | None = None
) -> dict[str, Tensor] | CheckpointError:
    opening = remote.fetch(0, min(remote.size, _OPENING_BYTES))

    def fetch(offset: int, length: int) -> bytes:
        is_at_hand = offset + length <= len(opening)
        return opening[offset : offset + length] if is_at_hand else remote.fetch(offset, length)

    try:
        tensors = parse_header(str(path), remote.size, fetch)
    except CheckpointError as error:
        return error
    tensors.update(_remote_tensors(tensors, fetch_values or remote.fetch))
    return tensors


def _remote_tensors(tensors: dict[str, Tensor], fetch: Fetch) -> dict[str, Tensor]:
    return {
        name: _RemoteTensor(tensor.dtype, tensor.shape, tensor.path, fetch, tensor.offset)
        for name, tensor in tensors.items()
        if isinstance(tensor, StoredTensor)
    }
