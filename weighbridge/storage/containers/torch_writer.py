"""Laying out a `torch.save` file, so that its tensors can be streamed in like those of a shard.

The file is an uncompressed zip archive: a pickle of the structure, then one record for each tensor.
`torch.save` itself needs every tensor in memory at once.
"""

import math
import os
import pickle
import struct
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from weighbridge.ir.dtypes import round_up
from weighbridge.ir.tensor import TILE_BYTES, Tensor, spans
from weighbridge.storage.containers.stored import read_range
from weighbridge.storage.containers.torch_types import STORAGE_CLASSES, TORCH_DTYPES
from weighbridge.storage.output.shared_file import write_at
from weighbridge.storage.output.writer import FilePlan

_ALIGNMENT = 64
_ZIP64_VERSION = 45
# Every size and offset is given in a zip64 field, so small files take the same path as huge ones.
_SEE_ZIP64 = 0xFFFFFFFF
_FIRST_OF_JANUARY_1980 = 0x21
_LOCAL_HEADER_BYTES = 30 + 20 + 4


@dataclass(frozen=True, slots=True)
class _Record:
    """One member of the archive. `content` is None for a tensor, whose bytes the executor writes."""

    name: bytes
    header_offset: int
    size: int
    content: bytes | None

    @property
    def offset(self) -> int:
        return round_up(self.header_offset + _LOCAL_HEADER_BYTES + len(self.name), _ALIGNMENT)

    def local_header(self, crc: int) -> bytes:
        padding = self.offset - self.header_offset - _LOCAL_HEADER_BYTES - len(self.name)
        extra = struct.pack(f"<HHQQ2sH{padding}x", 1, 16, self.size, self.size, b"FB", padding)
        return b"PK\x03\x04" + self._fields(crc, extra) + self.name + extra

    def directory_entry(self, crc: int) -> bytes:
        extra = struct.pack("<HHQQQ", 1, 24, self.size, self.size, self.header_offset)
        opening = struct.pack("<4sH", b"PK\x01\x02", _ZIP64_VERSION)
        return opening + self._fields(crc, extra) + struct.pack("<10xI", _SEE_ZIP64) + self.name + extra

    def _fields(self, crc: int, extra: bytes) -> bytes:
        lengths = (_SEE_ZIP64, _SEE_ZIP64, len(self.name), len(extra))
        return struct.pack("<H6xHIIIHH", _ZIP64_VERSION, _FIRST_OF_JANUARY_1980, crc, *lengths)


@dataclass(frozen=True, slots=True)
class _ArchivePlan(FilePlan):
    """Everything but the tensors is written last, so an unfinished file is no archive at all."""

    records: tuple[_Record, ...]

    @property
    def size(self) -> int:
        return self._directory_offset + len(self._directory([0] * len(self.records)))

    def finish(self, path: Path) -> None:
        crcs = [_crc(path, record) for record in self.records]
        runs = [
            (record.header_offset, record.local_header(crc) + (record.content or b""))
            for record, crc in zip(self.records, crcs, strict=True)
        ]
        descriptor = os.open(path, os.O_WRONLY)
        try:
            for position, data in (*runs, (self._directory_offset, self._directory(crcs))):
                write_at(descriptor, position, np.frombuffer(data, np.uint8))
        finally:
            os.close(descriptor)

    @property
    def _directory_offset(self) -> int:
        return self.records[-1].offset + self.records[-1].size

    def _directory(self, crcs: list[int]) -> bytes:
        entries = b"".join(map(_Record.directory_entry, self.records, crcs))
        count, start, version = len(self.records), self._directory_offset, _ZIP64_VERSION
        end = struct.pack(
            "<4sQHH8x4Q", b"PK\x06\x06", 44, version, version, count, count, len(entries), start
        )
        locator = struct.pack("<4s4xQI", b"PK\x06\x07", start + len(entries), 1)
        short_end = struct.pack("<4s4xHHII2x", b"PK\x05\x06", 0xFFFF, 0xFFFF, _SEE_ZIP64, _SEE_ZIP64)
        return entries + end + locator + short_end


def plan_torch_file(package: Mapping[str, Any], documents: Mapping[str, bytes] | None = None) -> FilePlan:
    """The file for nested dicts, lists, plain values and Tensors. A Tensor given twice is stored once.

    `documents` become further members of the archive, which `torch.load` passes over.
    """
    pickler = _Pickler()
    structure = pickle.PROTO + b"\x02" + pickler.encode(package) + pickle.STOP
    # No `.format_version`: it would promise that offsets can be computed from PyTorch's own header sizes.
    members: dict[str, bytes | Tensor] = {
        "data.pkl": structure,
        ".storage_alignment": b"%d" % _ALIGNMENT,
        "byteorder": b"little",
        **{f"data/{key}": tensor for tensor, key in pickler.keys.items()},
        **(documents or {}),
        "version": b"3\n",
    }
    records, placed, position = [], [], 0
    for name, member in members.items():
        size, content = (member.nbytes, None) if isinstance(member, Tensor) else (len(member), member)
        record = _Record(f"archive/{name}".encode(), position, size, content)
        records.append(record)
        position = record.offset + size
        if isinstance(member, Tensor):
            placed.append((member, record.offset))
    return _ArchivePlan(b"", tuple(placed), tuple(records))


class _Pickler:
    """Pickle protocol 2, with only the opcodes and names that `torch.load(weights_only=True)` accepts."""

    def __init__(self) -> None:
        self.keys: dict[Tensor, str] = {}

    def encode(self, value: object) -> bytes:
        match value:
            case None:
                return pickle.NONE
            case bool():
                return pickle.NEWTRUE if value else pickle.NEWFALSE
            case int():
                length = value.bit_length() // 8 + 1
                return pickle.LONG1 + bytes([length]) + value.to_bytes(length, "little", signed=True)
            case float():
                return pickle.BINFLOAT + struct.pack(">d", value)
            case str():
                text = value.encode()
                return pickle.BINUNICODE + struct.pack("<I", len(text)) + text
            case Tensor():
                return self._tensor(value)
            case tuple():
                return _tuple(*map(self.encode, value))
            case list():
                return pickle.EMPTY_LIST + pickle.MARK + b"".join(map(self.encode, value)) + pickle.APPENDS
            case Mapping():
                items = b"".join(self.encode(part) for item in value.items() for part in item)
                return pickle.EMPTY_DICT + pickle.MARK + items + pickle.SETITEMS
        raise TypeError(f"a .pt file cannot hold a {type(value).__name__}")

    def _tensor(self, tensor: Tensor) -> bytes:
        key, shape = self.keys.setdefault(tensor, str(len(self.keys))), tensor.shape
        if tensor.dtype in STORAGE_CLASSES:
            rebuild, storage_class = "_rebuild_tensor_v2", _global("torch", STORAGE_CLASSES[tensor.dtype])
            count, dtype = tensor.size, b""
        else:
            rebuild, storage_class = "_rebuild_tensor_v3", _global("torch.storage", "UntypedStorage")
            count, dtype = tensor.nbytes, _global("torch", TORCH_DTYPES[tensor.dtype])
        storage = _tuple(self.encode("storage"), storage_class, *map(self.encode, (key, "cpu", count)))
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        no_hooks = _global("collections", "OrderedDict") + pickle.EMPTY_TUPLE + pickle.REDUCE
        layout = map(self.encode, (0, shape, strides, False))
        arguments = _tuple(storage + pickle.BINPERSID, *layout, no_hooks, dtype)
        return _global("torch._utils", rebuild) + arguments + pickle.REDUCE


def _tuple(*encoded: bytes) -> bytes:
    return pickle.MARK + b"".join(encoded) + pickle.TUPLE


def _global(module: str, name: str) -> bytes:
    return pickle.GLOBAL + f"{module}\n{name}\n".encode()


def _crc(path: Path, record: _Record) -> int:
    if record.content is not None:
        return zlib.crc32(record.content)
    crc = 0
    for start, stop in spans(record.offset, record.offset + record.size, TILE_BYTES):
        crc = zlib.crc32(read_range(str(path), start, stop - start).data, crc)
    return crc
