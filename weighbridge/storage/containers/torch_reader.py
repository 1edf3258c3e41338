"""Reading `torch.save` files without running their code, and without holding their tensors in memory.

PyTorch's restricted unpickler gives the structure. Each tensor then becomes a range of the file, and the
mapping is let go, since pages read through it would count as resident memory.
"""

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

# A file that cannot be mapped (older than PyTorch 1.6, compressed or big-endian) is loaded, up to this size.
LOADED_BYTES = 4 << 30

_DTYPES = {f"torch.{name}": dtype for dtype, name in TORCH_DTYPES.items()}
_ZIP_SIGNATURE = b"PK\x03\x04"
_LOCAL_HEADER = struct.Struct("<26xHH")
# Before PyTorch 1.6: a signature, a version, facts about the system, and the content.
_OLD_FILE_PICKLES = 4
_PLAIN_GLOBALS = re.compile(r"(torch(\._utils|\._tensor|\.storage)?|collections|_codecs) \w+")
_FETCH_AGAIN = "Download or copy the file again."
_SAVE_AGAIN = "If you trust the file, load it with PyTorch and save only its tensors and plain values."


@dataclass(frozen=True, slots=True, order=True)
class _Range:
    start: int
    length: int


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
    records, base = None, None
    if opening.startswith(_ZIP_SIGNATURE):
        records, size = _survey_archive(path, size)
    elif not opening.startswith(pickle.PROTO):
        raise _invalid(path, "this is not a file that torch.save wrote")
    if records is not None:
        content, storages = _load(path, mapped=True)
        base = _mapping_address(path, records, storages)
    if base is None:
        if size > LOADED_BYTES:
            raise UnsupportedError(
                f"{path}: this old or repacked file cannot be mapped, and is past the limit of "
                f"{LOADED_BYTES:,} bytes for loading one whole. Save it again with a current PyTorch."
            )
        content, _ = _load(path, mapped=False)
    return _Translator(file, base).translate(content, ())


def _survey_archive(path: Path, size: int) -> tuple[list[_Range] | None, int]:
    """Where the storages lie (None if their bytes cannot be used in place), and the unpacked size."""
    try:
        with zipfile.ZipFile(path) as archive, path.open("rb") as file:
            entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
            if "constants.pkl" in entries:
                raise UnsupportedError(f"{path}: is a TorchScript program. Save the model's state dict.")
            if "data.pkl" not in entries:
                raise _invalid(path, "this zip archive is not one that torch.save wrote")
            stored = [entry for name, entry in entries.items() if name.startswith("data/")]
            unpacked = sum(entry.file_size for entry in archive.infolist())
            structure = unpacked - sum(entry.file_size for entry in stored)
            if structure > limits.HEADER_BYTES or len(stored) > limits.TENSOR_COUNT:
                message = (
                    f"the file is past the limit of {limits.TENSOR_COUNT:,} tensors, "
                    f"or of {limits.HEADER_BYTES:,} bytes besides them"
                )
                raise damaged("limit-exceeded", message, file=path)
            # PyTorch does not check this CRC, and a flipped bit here could change a scale or a seed.
            if entries["data.pkl"].CRC:
                archive.read(entries["data.pkl"])
            little_endian = "byteorder" not in entries or archive.read(entries["byteorder"]) == b"little"
            if not little_endian or any(entry.compress_type != zipfile.ZIP_STORED for entry in stored):
                return None, unpacked
            records = []
            for entry in stored:
                file.seek(entry.header_offset)
                start = sum(_LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size)), file.tell())
                if start + entry.file_size > size:
                    raise zipfile.BadZipFile("a record ends past the end of the file")
                records.append(_Range(start, entry.file_size))
            return records, unpacked
    except WeighbridgeError:
        raise
    except Exception as error:  # zipfile raises a dozen types on damaged input
        if not zipfile.is_zipfile(path):
            message = "the file is truncated: its zip directory is missing"
            raise damaged("file-truncated", message, file=path, fix=_FETCH_AGAIN) from error
        raise _invalid(path, f"the zip archive is damaged: {_first_line(error)}") from error


def _load(path: Path, mapped: bool) -> tuple[object, list[_Range]]:
    """The unpickled object, and where in memory its storages lie."""
    storages = []

    def keep_on_cpu(storage: Any, location: str) -> Any:
        storages.append(_Range(storage.data_ptr(), storage.nbytes()))
        return storage

    try:
        with warnings.catch_warnings(action="ignore"):
            return torch.load(path, map_location=keep_on_cpu, weights_only=True, mmap=mapped), storages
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


def _mapping_address(path: Path, records: list[_Range], storages: list[_Range]) -> int | None:
    """The address of the file's first byte. None unless storages and records pair up one to one."""
    in_file, in_memory = (sorted({run for run in runs if run.length}) for runs in (records, storages))
    if len(in_file) != len(in_memory):
        return None
    addresses = set()
    for record, storage in zip(in_file, in_memory, strict=True):
        if record.length != storage.length:
            raise _invalid(path, "a tensor's record is not of the size that the pickle declares")
        addresses.add(storage.start - record.start)
    return None if len(addresses) > 1 else next(iter(addresses), 0)


class _Translator:
    """Replaces PyTorch's tensors by ours. `base` is the mapping's address, or None for a loaded file."""

    def __init__(self, file: str, base: int | None) -> None:
        self.file, self.base = file, base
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
        is_dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_meta)
        if dtype is None or not is_dense or tensor.is_neg() or tensor.is_conj():
            raise UnsupportedError(
                f"{self.file}: {name}: only plain dense tensors are supported, and this one is "
                f"{tensor.dtype}, {tensor.layout}, on {tensor.device}. Save it as an ordinary tensor."
            )
        shape, item, storage = tuple(tensor.shape), ITEM_BYTES[dtype], tensor.untyped_storage()
        limits.check_shape(shape, self.file, name)
        if tensor.numel() == 0:
            return StoredTensor(dtype, shape, self.file, 0)
        strides, start = tuple(item * step for step in tensor.stride()), item * int(tensor.storage_offset())
        if start + extent(shape, strides) + item > storage.nbytes():
            raise _invalid(self.file, "the tensor reaches past its storage", name)
        if self.base is None:
            same_width = getattr(torch, f"int{8 * item}")
            return InMemory(dtype, tensor.detach().view(same_width).numpy().view(NUMPY[dtype]))
        offset = storage.data_ptr() - self.base + start
        if tensor.is_contiguous():
            return StoredTensor(dtype, shape, self.file, offset)
        return StridedTensor(dtype, shape, self.file, offset, strides)


def _name(where: tuple[object, ...]) -> str:
    return ".".join(map(str, where))


def _first_line(error: BaseException) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:200]


def _invalid(file: object, cause: str, tensor: str | None = None) -> CheckpointError:
    return damaged("header-invalid", cause, file=file, tensor=tensor, fix=_FETCH_AGAIN)
