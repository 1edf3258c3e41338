"""The safetensors header: a length, then JSON that gives each tensor's type, shape and byte range.

The library reads and writes whole tensors only, so streaming needs the offsets themselves.
"""

import json
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from weighbridge.ir.dtypes import ITEM_BYTES
from weighbridge.ir.findings import CheckpointError, UnsupportedError, damaged
from weighbridge.ir.remembered import remembered
from weighbridge.ir.tensor import Tensor
from weighbridge.storage import limits
from weighbridge.storage.changes import StampedPath
from weighbridge.storage.containers.stored import StoredTensor, read_range
from weighbridge.storage.text import file_size, parse_json, refuse_lfs_pointer

_FETCH_AGAIN = "Download or copy the file again."
_STORED_BYTES = {name: size for name, size in ITEM_BYTES.items() if name not in ("F8_E5M3", "F4_X2")}
# A dtype, a shape, and the bytes that they take.
_Kind = tuple[str, tuple[int, ...], int]


class Header(dict[str, Tensor]):
    """A file's tensors. `library` is the `format` in its metadata, such as `pt` or `mlx`."""

    library: str | None = None


def read_header(path: Path) -> Header:
    size, file = file_size(path), StampedPath.of(path)
    return parse_header(file, size, lambda offset, length: read_range(file, offset, length).tobytes())


def parse_header(file: str, size: int, fetch: Callable[[int, int], bytes]) -> Header:
    """The tensors of a file of `size` bytes, whose bytes `fetch(offset, length)` returns."""
    opening = fetch(0, min(size, 32))
    refuse_lfs_pointer(opening, file)
    length = int.from_bytes(opening[:8], "little")
    if size > 8 and not opening[8:].lstrip().startswith(b"{"):
        raise _invalid(file, "this is not a safetensors file: no JSON header follows the length")
    if length > limits.HEADER_BYTES:
        message = f"the header is larger than the limit of {limits.HEADER_BYTES:,} bytes"
        raise damaged("limit-exceeded", message, file=file, found=f"{length:,}", fix=_FETCH_AGAIN)
    if size < 8 + length:
        raise _truncated(file, 8 + length, size)
    try:
        entries = parse_json(fetch(8, length).decode(), file)
    except UnicodeDecodeError as error:
        raise _invalid(file, "the header is not UTF-8") from error
    metadata = entries.pop("__metadata__", None) or {}
    if not isinstance(metadata, dict) or not all(isinstance(value, str) for value in metadata.values()):
        raise _invalid(file, "__metadata__ must map text to text")

    start = 8 + length
    kinds: dict[tuple[str | int, ...], _Kind] = {}
    parsed = sorted(_parse_entry(file, name, entries.pop(name), kinds) for name in list(entries))
    tensors, position = Header(), 0
    tensors.library = metadata.get("format")
    for begin, end, name, dtype, shape in parsed:
        if begin != position:
            raise _invalid(file, "tensors overlap or leave a gap", name)
        tensors[name] = StoredTensor(dtype, shape, file, start + begin)
        position = end
    if size < start + position:
        raise _truncated(file, start + position, size)
    if size > start + position:
        raise _invalid(file, f"{size - start - position:,} bytes follow the last tensor")
    return tensors


def lay_out(tensors: Mapping[str, Tensor], library: str = "pt") -> tuple[bytes, dict[str, int]]:
    """The header for these tensors, and the file offset of each. Wide types go first, to stay aligned."""
    # Written entry by entry, since 100,000 of them as dicts would take 50 MB.
    entries = [f'"__metadata__":{{"format":{json.dumps(library)}}}']
    offsets = {}
    position = 0
    for name in sorted(tensors, key=lambda name: -ITEM_BYTES[tensors[name].dtype]):
        tensor = tensors[name]
        kind, end = _spelt(tensor.dtype, tensor.shape), position + tensor.nbytes
        entries.append(f'{json.dumps(name)}:{{{kind},"data_offsets":[{position},{end}]}}')
        offsets[name], position = position, end
    text = f"{{{','.join(entries)}}}".encode()
    text += b" " * (-len(text) % 8)
    header = len(text).to_bytes(8, "little") + text
    return header, {name: len(header) + offset for name, offset in offsets.items()}


@remembered
def _spelt(dtype: str, shape: tuple[int, ...]) -> str:
    if dtype == "F4_X2":
        dtype, shape = "F4", (*shape[:-1], 2 * shape[-1])
    return f'"dtype":"{dtype}","shape":[{",".join(map(str, shape))}]'


def library_objection(path: Path, tensors: int) -> str | None:
    """Why the safetensors library does not take this for a file of so many tensors. It reads no values."""
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, framework="numpy") as file:
            found = len(file.keys())
    except SafetensorError as error:
        return str(error)
    return None if found == tensors else f"{found:,} tensors of {tensors:,}"


def _parse_entry(
    file: str, name: str, entry: Any, kinds: dict[tuple[str | int, ...], _Kind]
) -> tuple[int, int, str, str, tuple[int, ...]]:
    """`kinds` holds those that have been checked. Tensors of one kind share its objects."""
    try:
        dtype, shape, (begin, end) = entry["dtype"], entry["shape"], entry["data_offsets"]
    except (KeyError, TypeError, ValueError):
        raise _invalid(file, "the entry needs dtype, shape and data_offsets", name) from None
    if type(dtype) is not str or type(shape) is not list or type(begin) is not int or type(end) is not int:
        raise _invalid(file, "the entry has a field of the wrong type", name)
    for extent in shape:
        if type(extent) is not int or extent < 0:
            raise _invalid(file, "the shape must be a list of whole numbers", name)
    key = (dtype, *shape)
    if key not in kinds:
        kinds[key] = _parse_kind(file, name, dtype, shape)
    dtype, extents, size = kinds[key]
    if end - begin != size:
        raise _invalid(file, f"{end - begin:,} bytes cannot hold {dtype} {list(extents)}", name)
    return begin, end, name, dtype, extents


def _parse_kind(file: str, name: str, dtype: str, shape: list[int]) -> _Kind:
    limits.check_shape(shape, file, name)
    if dtype == "F4" and shape and shape[-1] % 2 == 0:
        dtype, shape[-1] = "F4_X2", shape[-1] // 2
    elif dtype.startswith(("F4", "F6_")):
        raise UnsupportedError(f"{file}: {name}: {dtype} tensors whose rows split a byte are not supported")
    elif dtype not in _STORED_BYTES:
        raise _invalid(file, f"unknown dtype {dtype[:40]!r}", name)
    return dtype, tuple(shape), math.prod(shape) * ITEM_BYTES[dtype]


def _invalid(file: str, cause: str, tensor: str | None = None) -> CheckpointError:
    return damaged("header-invalid", cause, file=file, tensor=tensor, fix=_FETCH_AGAIN)


def _truncated(file: str, expected: int, found: int) -> CheckpointError:
    return damaged(
        "file-truncated",
        "the file is truncated",
        file=file,
        expected=f"{expected:,} bytes",
        found=f"{found:,}",
        fix=_FETCH_AGAIN,
    )
