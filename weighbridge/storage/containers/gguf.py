"""The GGUF header: typed keys, then a table that gives each tensor's type, shape and offset.

The `gguf` package takes many seconds to walk a real vocabulary, and trusts every length that it meets.
"""

import math
import struct
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from weighbridge.ir.dtypes import NUMPY, Array, round_up
from weighbridge.ir.findings import CheckpointError, UnsupportedError, damaged
from weighbridge.ir.tensor import Tensor, constant
from weighbridge.storage import limits
from weighbridge.storage.changes import StampedPath
from weighbridge.storage.containers.stored import StoredTensor, read_range
from weighbridge.storage.text import file_size, refuse_lfs_pointer

# Values are str, bool, list[str], NumPy scalars and NumPy arrays. An int is written as u32, a float as f32.
Metadata = dict[str, Any]


class TensorType(NamedTuple):
    id: int
    block_weights: int
    block_bytes: int


# The tests hold this table against the `gguf` package, which takes too long to import for `inspect`.
TENSOR_TYPES = {
    "F32": TensorType(0, 1, 4),
    "F16": TensorType(1, 1, 2),
    "Q4_0": TensorType(2, 32, 18),
    "Q4_1": TensorType(3, 32, 20),
    "Q5_0": TensorType(6, 32, 22),
    "Q5_1": TensorType(7, 32, 24),
    "Q8_0": TensorType(8, 32, 34),
    "Q2_K": TensorType(10, 256, 84),
    "Q3_K": TensorType(11, 256, 110),
    "Q4_K": TensorType(12, 256, 144),
    "Q5_K": TensorType(13, 256, 176),
    "Q6_K": TensorType(14, 256, 210),
    "IQ2_XXS": TensorType(16, 256, 66),
    "IQ2_XS": TensorType(17, 256, 74),
    "IQ3_XXS": TensorType(18, 256, 98),
    "IQ1_S": TensorType(19, 256, 50),
    "IQ4_NL": TensorType(20, 32, 18),
    "IQ3_S": TensorType(21, 256, 110),
    "IQ2_S": TensorType(22, 256, 82),
    "IQ4_XS": TensorType(23, 256, 136),
    "I8": TensorType(24, 1, 1),
    "I16": TensorType(25, 1, 2),
    "I32": TensorType(26, 1, 4),
    "I64": TensorType(27, 1, 8),
    "F64": TensorType(28, 1, 8),
    "IQ1_M": TensorType(29, 256, 56),
    "BF16": TensorType(30, 1, 2),
    "TQ1_0": TensorType(34, 256, 54),
    "TQ2_0": TensorType(35, 256, 66),
    "MXFP4": TensorType(39, 32, 17),
    "NVFP4": TensorType(40, 64, 36),
    "Q1_0": TensorType(41, 128, 18),
}
_TYPE_NAMES = {kind.id: name for name, kind in TENSOR_TYPES.items()}
_STRING, _ARRAY = 8, 9
_NUMBERS = {
    number: np.dtype(code)
    for number, code in zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True)
}
_NUMBER_IDS = {dtype: number for number, dtype in _NUMBERS.items()}
_MAGIC, _VERSION, _ALIGNMENT = b"GGUF", 3, 32
_MOST_AXES, _NAME_BYTES = 4, 63
_FIRST_READ = 1 << 18
# A vocabulary is read a window at a time, and one by one past whatever ends a window early.
_STRING_WINDOW, _STRINGS_ONE_BY_ONE = 1 << 18, 256
_LENGTH = struct.Struct("<Q")
_FETCH_AGAIN = "Download or copy the file again."


@dataclass(slots=True)
class GgufFile:
    """A quantized tensor is U8, with a row's blocks along its last axis, and has its type in `encodings`."""

    metadata: Metadata = field(default_factory=dict)
    tensors: dict[str, Tensor] = field(default_factory=dict)
    encodings: dict[str, str] = field(default_factory=dict)

    def shape_of(self, name: str) -> tuple[int, ...]:
        """In weights, where the tensor's own shape may be in bytes."""
        shape = self.tensors[name].shape
        if name not in self.encodings:
            return shape
        kind = TENSOR_TYPES[self.encodings[name]]
        return (*shape[:-1], shape[-1] // kind.block_bytes * kind.block_weights)


def read_gguf(path: Path) -> GgufFile:
    size, file = file_size(path), StampedPath.of(path)
    return parse_gguf(file, size, lambda offset, length: read_range(file, offset, length).tobytes())


def parse_gguf(file: str, size: int, fetch: Callable[[int, int], bytes]) -> GgufFile:
    """The content of a file of `size` bytes, whose bytes `fetch(offset, length)` returns."""
    header = _Header(file, size, fetch)
    refuse_lfs_pointer(header.data[:32], file)
    if header.take(4) != _MAGIC:
        raise header.invalid("this is not a GGUF file: it does not begin with the letters GGUF")
    version = header.integer(4)
    if version not in (2, _VERSION):
        found = f"version {version}" if version & 0xFFFF else "a big-endian file"
        raise UnsupportedError(f"{file}: only little-endian GGUF of versions 2 and 3 is read, not {found}")
    tensor_count = header.count(limits.GGUF_TENSORS, "tensors")
    content = GgufFile()
    for _ in range(header.count(limits.GGUF_KEYS, "keys")):
        key = header.name()
        if key in content.metadata or not key:
            raise header.invalid("a key is empty, or given twice", key)
        content.metadata[key] = header.value(key)
    table = [_table_entry(header) for _ in range(tensor_count)]
    alignment = content.metadata.get("general.alignment", np.uint32(_ALIGNMENT))
    if not isinstance(alignment, np.uint32) or int(alignment).bit_count() != 1:
        raise header.invalid("general.alignment must be a power of two, as u32")
    start, taken = round_up(header.position, int(alignment)), 0
    for name, type_name, shape, offset in table:
        if name in content.tensors:
            raise header.invalid("the tensor is listed twice", name)
        if offset != taken:
            raise header.invalid("the tensors overlap, leave a gap, or are out of the table's order", name)
        if type_name not in NUMPY:
            content.encodings[name] = type_name
        tensor = StoredTensor(type_name if type_name in NUMPY else "U8", shape, file, start + offset)
        content.tensors[name], taken = tensor, round_up(offset + tensor.nbytes, int(alignment))
        if tensor.offset + tensor.nbytes > size:
            raise header.truncated(tensor.offset + tensor.nbytes, name)
    return content


def _table_entry(header: "_Header") -> tuple[str, str, tuple[int, ...], int]:
    name, rank = header.name(), header.integer(4)
    if not 1 <= rank <= _MOST_AXES or len(name.encode()) > _NAME_BYTES:
        raise header.invalid(f"a tensor has 1 to {_MOST_AXES} axes, and a name of {_NAME_BYTES} bytes", name)
    *outer, columns = shape = [header.integer(8) for _ in range(rank)][::-1]
    limits.check_shape(shape, header.file, name)
    if not math.prod(shape):
        raise header.invalid("the tensor is empty", name)
    number = header.integer(4)
    if number not in _TYPE_NAMES:
        raise UnsupportedError(
            f"{header.file}: {name}: the tensor type {number} is not supported. "
            f"Weighbridge reads {', '.join(TENSOR_TYPES)}."
        )
    type_name = _TYPE_NAMES[number]
    blocks, spare = divmod(columns, TENSOR_TYPES[type_name].block_weights)
    if spare:
        raise header.invalid(f"{columns} columns are not a whole number of {type_name} blocks", name)
    width = columns if type_name in NUMPY else blocks * TENSOR_TYPES[type_name].block_bytes
    return name, type_name, (*outer, width), header.integer(8)


class _Header:
    """A cursor that fetches more of the file as it advances, and checks every length first."""

    def __init__(self, file: str, size: int, fetch: Callable[[int, int], bytes]) -> None:
        self.file, self._size, self._fetch = file, size, fetch
        self.data, self.position = fetch(0, min(size, _FIRST_READ)), 0
        self._strings_left = limits.GGUF_STRINGS

    def invalid(self, message: str, name: str | None = None) -> CheckpointError:
        return damaged("header-invalid", message, file=self.file, tensor=name and name[:80], fix=_FETCH_AGAIN)

    def truncated(self, needed: int, name: str | None = None) -> CheckpointError:
        return damaged(
            "file-truncated",
            "the file is shorter than its header says" + (f": it ends before {name} does" if name else ""),
            file=self.file,
            expected=f"at least {needed:,} bytes",
            found=f"{self._size:,}",
            fix=_FETCH_AGAIN,
        )

    def take(self, length: int) -> bytes:
        start, end = self.position, self.position + length
        if end > len(self.data):
            if end > limits.HEADER_BYTES:
                raise self._past_limit(f"{limits.HEADER_BYTES:,} bytes")
            if end > self._size:
                raise self.truncated(end)
            wanted = min(max(end, 3 * len(self.data)), self._size, limits.HEADER_BYTES)
            self.data += self._fetch(len(self.data), wanted - len(self.data))
        self.position = end
        return self.data[start:end]

    def integer(self, width: int) -> int:
        return int.from_bytes(self.take(width), "little")

    def count(self, most: int, what: str) -> int:
        if (count := self.integer(8)) > most:
            raise self._past_limit(f"{most:,} {what}")
        return count

    def name(self) -> str:
        try:
            return self.take(self.integer(8)).decode()
        except UnicodeDecodeError:
            raise self.invalid("the name of a key or a tensor is not UTF-8") from None

    def value(self, key: str) -> Any:
        kind = self.integer(4)
        if kind == _STRING:
            return self._strings(1)[0]
        if kind != _ARRAY:
            number = self._numbers(kind, 1, key)[0]
            return bool(number) if isinstance(number, np.bool_) else number
        kind, count = self.integer(4), self.integer(8)
        return self._strings(count) if kind == _STRING else self._numbers(kind, count, key)

    def _numbers(self, kind: int, count: int, key: str) -> Array:
        if kind not in _NUMBERS:
            raise self.invalid(f"a value has the type {kind}, which llama.cpp does not read there", key)
        return np.frombuffer(self.take(count * _NUMBERS[kind].itemsize), _NUMBERS[kind])

    def _strings(self, count: int) -> list[str]:
        """llama.cpp takes a token for bytes, so those that are not UTF-8 are kept as surrogates."""
        self._strings_left -= count
        if self._strings_left < 0:
            raise self._past_limit(f"{limits.GGUF_STRINGS:,} strings")
        found: list[str] = []
        while len(found) < count:
            for _ in range(min(count - len(found), _STRINGS_ONE_BY_ONE)):
                found.append(self.take(self.integer(8)).decode("utf-8", "surrogateescape"))
            found += self._short_strings(count - len(found)) if len(found) < count else ()
        return found

    def _short_strings(self, most: int) -> list[str]:
        """The next strings, while each has 1 to 255 bytes and no NUL. Seven zeros then mark each length."""
        window = np.frombuffer(self.data, np.uint8)[self.position :][:_STRING_WINDOW].copy()
        zeros = np.flatnonzero(window == 0)[: 7 * (most + 1)]
        starts = zeros[: len(zeros) // 7 * 7 : 7] - 1
        if len(starts) < 2 or starts[0] != 0:
            return []
        is_marked = zeros[6::7] == starts + 7
        is_regular = is_marked[:-1] & (starts[1:] == starts[:-1] + 8 + window[starts[:-1]])
        count = int(np.append(is_regular, False).argmin())
        window[starts[:count]] = 0
        self.position += int(starts[count])
        return window[: starts[count]].tobytes().decode("utf-8", "surrogateescape").split("\0" * 8)[1:]

    def _past_limit(self, limit: str) -> CheckpointError:
        message = f"the header is past the limit of {limit}"
        return damaged("limit-exceeded", message, file=self.file, fix=_FETCH_AGAIN)


def lay_out(content: GgufFile) -> tuple[bytes, list[tuple[Tensor, int]]]:
    """The header, and each tensor and each run of padding with its offset in the file."""
    parts = [_MAGIC, struct.pack("<IQQ", _VERSION, len(content.tensors), len(content.metadata))]
    for key, value in content.metadata.items():
        parts += _packed_text(key), _packed_value(value)
    placed, offset = [], 0
    for name, tensor in content.tensors.items():
        sizes, kind = content.shape_of(name)[::-1], TENSOR_TYPES[content.encodings.get(name, tensor.dtype)]
        parts += _packed_text(name), struct.pack(f"<I{len(sizes)}QIQ", len(sizes), *sizes, kind.id, offset)
        placed.append((tensor, offset))
        if padding := -tensor.nbytes % _ALIGNMENT:
            placed.append((constant("U8", (padding,), 0), offset + tensor.nbytes))
        offset += tensor.nbytes + padding
    header = b"".join(parts)
    header += bytes(-len(header) % _ALIGNMENT)
    return header, [(tensor, len(header) + offset) for tensor, offset in placed]


def _packed_text(text: str) -> bytes:
    data = text.encode("utf-8", "surrogateescape")
    return _LENGTH.pack(len(data)) + data


def _packed_value(value: Any) -> bytes:
    if isinstance(value, str):
        return struct.pack("<I", _STRING) + _packed_text(value)
    if isinstance(value, list):
        return struct.pack("<IIQ", _ARRAY, _STRING, len(value)) + b"".join(map(_packed_text, value))
    numbers = np.asarray(value, {int: np.uint32, float: np.float32}.get(type(value)))
    kind = _NUMBER_IDS[numbers.dtype]
    lead = struct.pack("<IIQ", _ARRAY, kind, numbers.size) if numbers.ndim else struct.pack("<I", kind)
    return lead + numbers.tobytes()
