"""Reading `torch.save` files without running their code, and without holding their tensors in memory.

PyTorch's restricted unpickler gives the structure, on the meta device, so a file may be larger than memory.
Each tensor then becomes a range of the file.
"""

import io
import pickle
import pickletools
import re
import struct
import warnings
import zipfile
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import IO, Any

import torch

from weighbridge.ir.dtypes import ITEM_BYTES, NUMPY
from weighbridge.ir.findings import CheckpointError, UnsupportedError, WeighbridgeError, damaged
from weighbridge.ir.tensor import InMemory, Tensor
from weighbridge.storage import limits
from weighbridge.storage.changes import StampedPath
from weighbridge.storage.containers.stored import StoredTensor, read_range
from weighbridge.storage.containers.strided import StridedTensor, extent
from weighbridge.storage.containers.torch_types import TORCH_DTYPES
from weighbridge.storage.text import file_size, refuse_lfs_pointer

# A file that is older than PyTorch 1.6, compressed or big-endian is loaded whole, up to this size.
LOADED_BYTES = 4 << 30

_DTYPES = {f"torch.{name}": dtype for dtype, name in TORCH_DTYPES.items()}
_DESCRIPTIONS = ("data.pkl", "byteorder", "version", ".data/version")
_ZIP_SIGNATURE = b"PK\x03\x04"
_LOCAL_HEADER = struct.Struct("<26xHH")
# Before PyTorch 1.6: a signature, a version, facts about the system, and the content.
_OLD_FILE_PICKLES = 4
_PLAIN_GLOBALS = re.compile(r"(torch(\._utils|\._tensor|\.storage)?|collections|_codecs) \w+")
_FETCH_AGAIN = "Download or copy the file again."
_SAVE_AGAIN = "If you trust the file, load it with PyTorch and save only its tensors and plain values."


@dataclass(frozen=True, slots=True)
class _Range:
    start: int
    length: int


@dataclass(frozen=True)
class _Outline:
    """The archive with its storages left empty, and by their offsets in it, where they lie in the real one.

    On the meta device PyTorch computes offsets as if it had written the file itself, unless the archive
    has no `.format_version`. The outline has none, so a repacked file is read by its records' names.
    """

    archive: IO[bytes]
    records: dict[int, _Range]


def read_torch_file(path: Path) -> dict[Any, Any]:
    """The saved dict, with a lazy Tensor for each tensor. Other values are plain data."""
    content = read_torch_content(path)
    if not isinstance(content, dict):
        kind = "Tensor" if isinstance(content, Tensor) else type(content).__name__
        raise UnsupportedError(f"{path}: holds a {kind}, not a dict. Save a state dict.")
    return content


def read_torch_content(path: Path) -> object:
    size, file = file_size(path), StampedPath.of(path)
    opening = read_range(str(path), 0, min(size, 32)).tobytes()
    refuse_lfs_pointer(opening, path)
    outline = None
    if opening.startswith(_ZIP_SIGNATURE):
        outline, size = _survey_archive(path, size)
    elif not opening.startswith(pickle.PROTO):
        raise _invalid(path, "this is not a file that torch.save wrote")
    if outline is not None:
        try:
            content = _load(path, outline.archive, "meta")
        except CheckpointError:  # some kinds of tensor cannot be built without their values
            if size > LOADED_BYTES:
                raise
        else:
            return _Translator(file, outline.records).translate(content, ())
    if size > LOADED_BYTES:
        raise UnsupportedError(
            f"{path}: this old or repacked file cannot be read in place, and is past the limit of "
            f"{LOADED_BYTES:,} bytes for loading one whole. Save it again with a current PyTorch."
        )
    return _Translator(file, None).translate(_load(path, path, "cpu"), ())


def _survey_archive(path: Path, size: int) -> tuple[_Outline | None, int]:
    """The outline (None if the storages' bytes cannot be used in place), and the unpacked size."""
    try:
        with zipfile.ZipFile(path) as archive, path.open("rb") as file:
            entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
            if "constants.pkl" in entries:
                raise UnsupportedError(f"{path}: is a TorchScript program. Save the model's state dict.")
            if "data.pkl" not in entries:
                raise _invalid(path, "this zip archive is not one that torch.save wrote")
            stored = {name: entry for name, entry in entries.items() if name.startswith("data/")}
            unpacked = sum(entry.file_size for entry in archive.infolist())
            structure = unpacked - sum(entry.file_size for entry in stored.values())
            if structure > limits.HEADER_BYTES or len(stored) > limits.TENSOR_COUNT:
                message = (
                    f"the file is past the limit of {limits.TENSOR_COUNT:,} tensors, "
                    f"or of {limits.HEADER_BYTES:,} bytes besides them"
                )
                raise damaged("limit-exceeded", message, file=path)
            described = {name: _checked(archive, entries[name]) for name in _DESCRIPTIONS if name in entries}
            is_compressed = any(entry.compress_type != zipfile.ZIP_STORED for entry in stored.values())
            if is_compressed or described.get("byteorder", b"little") != b"little":
                return None, unpacked
            records = {}
            for name, entry in stored.items():
                file.seek(entry.header_offset)
                start = sum(_LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size)), file.tell())
                if start + entry.file_size > size:
                    raise zipfile.BadZipFile("a record ends past the end of the file")
                records[name] = _Range(start, entry.file_size)
            return _outline(described, records), unpacked
    except WeighbridgeError:
        raise
    except Exception as error:  # zipfile raises a dozen types on damaged input
        if not zipfile.is_zipfile(path):
            message = "the file is truncated: its zip directory is missing"
            raise damaged("file-truncated", message, file=path, fix=_FETCH_AGAIN) from error
        raise _invalid(path, f"the zip archive is damaged: {_first_line(error)}") from error


def _checked(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> bytes:
    """PyTorch checks no CRC, and a flipped bit could change a scale. It can be told to save none."""
    if not entry.CRC:
        del entry.CRC  # zipfile checks only an entry that has one
    return archive.read(entry)


def _outline(described: dict[str, bytes], records: dict[str, _Range]) -> _Outline:
    content, places = io.BytesIO(), {}
    with zipfile.ZipFile(content, "w") as archive:
        for name, data in described.items():
            archive.writestr(f"outline/{name}", data)
        for name, record in records.items():
            archive.writestr(f"outline/{name}", b"")
            places[content.tell()] = record
    content.seek(0)
    return _Outline(content, places)


def _load(path: Path, content: Path | IO[bytes], device: str) -> object:
    try:
        with warnings.catch_warnings(action="ignore"):
            return torch.load(content, map_location=device, weights_only=True, mmap=False)
    except MemoryError:
        raise
    except Exception as error:  # a damaged pickle can raise nearly anything
        if isinstance(error, pickle.UnpicklingError) and (obstacle := _unsafe_part(path)):
            raise UnsupportedError(f"{path}: {obstacle}. {_SAVE_AGAIN}") from None
        raise _invalid(path, f"PyTorch cannot load it: {_first_line(error.__context__ or error)}") from error


def _unsafe_part(path: Path) -> str | None:
    """Why the restricted unpickler refuses a sound file. The pickles are only disassembled, never run."""
    with suppress(Exception), ExitStack() as stack:  # a damaged pickle ends the search
        file: IO[bytes] = stack.enter_context(path.open("rb"))
        if file.read(len(_ZIP_SIGNATURE)) == _ZIP_SIGNATURE:
            archive = zipfile.ZipFile(file)
            file = archive.open(next(name for name in archive.namelist() if name.endswith("/data.pkl")))
        file.seek(0)
        for operation, argument, _ in chain(*(pickletools.genops(file) for _ in range(_OLD_FILE_PICKLES))):
            if operation.name == "PROTO" and argument in (4, 5):
                return "uses pickle protocol 4 or later, which PyTorch cannot load safely"
            if operation.name == "GLOBAL" and not _PLAIN_GLOBALS.fullmatch(str(argument)):
                return (
                    f"needs the pickled object {str(argument).replace(' ', '.')[:200]}, which could run code"
                )
    return None


class _Translator:
    """Replaces PyTorch's tensors by ours. `records` are an outline's, or None for a loaded file."""

    def __init__(self, file: str, records: dict[int, _Range] | None) -> None:
        self.file, self.records = file, records
        self._visited = 0

    def translate(self, value: object, where: tuple[object, ...]) -> Any:
        # A pickle can refer to one container many times, or from inside itself.
        self._visited += 1
        if len(where) > limits.JSON_DEPTH or self._visited > limits.TENSOR_COUNT:
            message = (
                f"the file is past the limit of {limits.JSON_DEPTH} levels or {limits.TENSOR_COUNT:,} values"
            )
            raise damaged("limit-exceeded", message, file=self.file)
        if value is None or isinstance(value, str | bytes | int | float):
            return value
        if isinstance(value, torch.Tensor):
            return self._tensor(value, _name(where))
        if isinstance(value, dict) and all(isinstance(key, str | int) for key in value):
            return {key: self.translate(entry, (*where, key)) for key, entry in value.items()}
        if isinstance(value, list | tuple):
            return [self.translate(entry, (*where, index)) for index, entry in enumerate(value)]
        if isinstance(value, torch.dtype | torch.device):
            return str(value)
        raise UnsupportedError(
            f"{self.file}: {_name(where) or 'the top level'}: this {type(value).__name__} is neither a "
            f"tensor nor plain data under text keys. {_SAVE_AGAIN}"
        )

    def _tensor(self, tensor: torch.Tensor, name: str) -> Tensor:
        dtype = _DTYPES.get(str(tensor.dtype))
        is_dense = tensor.layout == torch.strided and not tensor.is_nested
        if dtype is None or not is_dense or tensor.is_neg() or tensor.is_conj():
            raise UnsupportedError(
                f"{self.file}: {name}: only plain dense tensors are supported, and this one is "
                f"{tensor.dtype}, {tensor.layout}. Save it as an ordinary tensor."
            )
        shape, item, storage = tuple(tensor.shape), ITEM_BYTES[dtype], tensor.untyped_storage()
        limits.check_shape(shape, self.file, name)
        record = self._record(storage)
        if record is None and tensor.is_meta:
            raise UnsupportedError(f"{self.file}: {name}: this tensor was saved on meta, without its values")
        if record is not None and record.length != storage.nbytes():
            raise _invalid(self.file, "a tensor's record is not of the size that the pickle declares", name)
        if tensor.numel() == 0:
            return StoredTensor(dtype, shape, self.file, 0)
        strides, start = tuple(item * step for step in tensor.stride()), item * int(tensor.storage_offset())
        if start + extent(shape, strides) + item > storage.nbytes():
            raise _invalid(self.file, "the tensor reaches past its storage", name)
        if record is None:
            same_width = getattr(torch, f"int{8 * item}")
            return InMemory(dtype, tensor.detach().view(same_width).numpy().view(NUMPY[dtype]))
        offset = record.start + start
        if tensor.is_contiguous():
            return StoredTensor(dtype, shape, self.file, offset)
        return StridedTensor(dtype, shape, self.file, offset, strides)

    def _record(self, storage: torch.UntypedStorage) -> _Range | None:
        # PyTorch has no public way to say which record a storage came from.
        offset = storage._checkpoint_offset
        return None if self.records is None or offset is None else self.records[offset]


def _name(where: tuple[object, ...]) -> str:
    return ".".join(map(str, where))


def _first_line(error: BaseException) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:200]


def _invalid(file: object, cause: str, tensor: str | None = None) -> CheckpointError:
    return damaged("header-invalid", cause, file=file, tensor=tensor, fix=_FETCH_AGAIN)
