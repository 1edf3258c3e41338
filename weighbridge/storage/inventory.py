"""Which files of a model folder are weights, side files or duplicates. Decided by name alone."""

import os
import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from weighbridge.ir.findings import WeighbridgeError

CONFIG = "config.json"
PROVENANCE = "weighbridge.json"
SINGLE_FILE = "model.safetensors"
INDEX = "model.safetensors.index.json"
TORCH_SINGLE_FILE = "pytorch_model.bin"
TORCH_INDEX = "pytorch_model.bin.index.json"
TORCH_SUFFIXES = (".pt", ".pth", ".bin")
SHARD_NAME = re.compile(r"(.*)-(\d{1,9})-of-(\d{1,9})\.safetensors$", re.IGNORECASE)

_SKIPPED_FOLDERS = (".git", ".cache", "__pycache__", "__MACOSX")
_READ_BY_LOADERS = re.compile(
    r"(generation_config|tokenizer|tokenizer_config|\w*processor_config|chat_template|tekken)\.json"
    r"|[^/]*\.(jinja|model|tiktoken|py)|vocab\.(json|txt)|merges\.txt",
    re.IGNORECASE,
)
# transformers still reads these, but now saves their content in the tokenizer's other files.
_OLDER_TOKENIZER_FILES = ("special_tokens_map.json", "added_tokens.json")
_OTHER_RUNTIME = re.compile(
    r"\.(onnx|onnx_data|onnx\.data|gguf|ggml|h5|msgpack|ot|tflite|mlmodel)$"
    r"|\.(bin|h5|msgpack)\.index\.json$"
    r"|(^|/)consolidated[^/]*\.(safetensors|safetensors\.index\.json|pth|pt)$"
    r"|^(onnx|openvino|coreml)/"
    r"|^original/.*\.(safetensors|bin|pt|pth)$"
    r"|^[^/]*(model|weights)[^/]*\.(bin|pt|pth|ckpt)$",
    re.IGNORECASE,
)


def is_model_file(name: str) -> bool:
    return name.lower().endswith((".safetensors", *TORCH_SUFFIXES)) or name.lower() == CONFIG


def is_read_by_loaders(name: str) -> bool:
    return _READ_BY_LOADERS.fullmatch(name) is not None


def shapes_the_model(name: str) -> bool:
    return is_model_file(name) or is_read_by_loaders(name)


def is_loaders_json(name: str) -> bool:
    """Whether loaders parse this side file, in whichever folder it lies."""
    leaf = PurePosixPath(name.lower()).name
    return leaf in _OLDER_TOKENIZER_FILES or (leaf.endswith(".json") and is_read_by_loaders(leaf))


def is_duplicate_weights(name: str) -> bool:
    """Whether a file holds the model once more, for another runtime."""
    return _OTHER_RUNTIME.search(name) is not None


def is_clutter(name: str) -> bool:
    """Whether a file was left by a tool or a desktop, and is no part of the model."""
    parts = PurePosixPath(name).parts
    leaf = parts[-1]
    return (
        leaf in (".DS_Store", "Thumbs.db")
        or leaf.startswith("._")
        or any(p in _SKIPPED_FOLDERS for p in parts)
    )


def list_files(folder: Path) -> list[str]:
    """Every file below a folder, by relative path. Links are followed, and a loop of them only once."""

    def refuse(error: OSError) -> None:
        raise WeighbridgeError(f"{error.filename}: cannot be listed: {error.strerror}")

    names: list[str] = []
    for parent, folders, files in os.walk(folder, onerror=refuse, followlinks=True):
        here = Path(parent).resolve()
        folders[:] = [
            name
            for name in folders
            if name not in _SKIPPED_FOLDERS and not here.is_relative_to((here / name).resolve())
        ]
        prefix = Path(parent).relative_to(folder)
        names += ((prefix / name).as_posix() for name in files)
    return sorted(name for name in names if not is_clutter(name))


def find_name(names: Iterable[str], wanted: str) -> str | None:
    """The file called `wanted`, in any letter case; an exact match wins."""
    matches = [name for name in names if name.lower() == wanted.lower()]
    return wanted if wanted in matches else next(iter(matches), None)
