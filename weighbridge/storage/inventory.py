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
# The key of a config that sends transformers to another file than those two.
WEIGHTS_KEY = "transformers_weights"
TORCH_SINGLE_FILE = "pytorch_model.bin"
TORCH_INDEX = "pytorch_model.bin.index.json"
TORCH_SUFFIXES = (".pt", ".pth", ".bin")
SHARD_NAME = re.compile(r"(.*)-(\d{1,9})-of-(\d{1,9})\.safetensors$", re.IGNORECASE)
_SPLIT_NAME = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE | re.ASCII | re.DOTALL)

_SKIPPED_FOLDERS = (".git", ".cache", "__pycache__", "__MACOSX")
_READ_BY_LOADERS = re.compile(
    r"(generation_config|tokenizer|tokenizer_config|\w*processor_config|chat_template|tekken)\.json"
    r"|[^/]*\.(jinja|model|tiktoken|py)|vocab\.(json|txt)|merges\.txt",
    re.IGNORECASE,
)
# transformers still reads these, but now saves their content in the tokenizer's other files.
_OLDER_TOKENIZER_FILES = ("special_tokens_map.json", "added_tokens.json")
# Besides config.json, these decide which tensors a loader reads, and how it decodes them.
_DECODING_ENDINGS = (".index.json", "quant_config.json", "quantize_config.json", "adapter_config.json")
# Only names that some loader or exporter defines as the whole model. Any other file may hold a part of it.
_OTHER_RUNTIME = re.compile(
    r"(pytorch_model|tf_model|flax_model|rust_model)(-\d+-of-\d+)?\.(bin|h5|msgpack|ot)(\.index\.json)?"
    r"|(original/)?consolidated(\.\d+|-\d+-of-\d+)?\.(safetensors|pth|pt)(\.index\.json)?"
    r"|(original|metal)/(.*/)?(model|consolidated)[^/]*\.(safetensors|bin|pt|pth)(\.index\.json)?"
    r"|(onnx|openvino|coreml)/.*"
    r"|((en|de)coder_(with_past_)?)?model(_merged|_quantized)?\.onnx([._]data)?"
    r"|openvino_model\.(bin|xml)"
    r"|.*\.(gguf|ggml)",
    re.IGNORECASE,
)
# The names that transformers' Trainer, Accelerate, DeepSpeed and their loggers write.
_TRAINING_STATE = re.compile(
    r"(checkpoint-|global_step)\d+/.*"
    r"|(optimizer|scheduler|scaler)(_\d+)?\.(pt|bin|safetensors)|rng_state(_\d+)?\.pth|random_states_\d+\.pkl",
    re.IGNORECASE,
)
_TRAINING_RECORD = re.compile(
    r"training_args\.bin|trainer_state\.json|wandb/.*|(.*/)?events\.out\.tfevents\..*"
)


def is_weight_file(name: str) -> bool:
    return name.lower().endswith((".safetensors", *TORCH_SUFFIXES))


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def split_names(name: str) -> list[str]:
    """All the splits of the GGUF model that this file is one of, in their order. Any other file is alone."""
    match = _SPLIT_NAME.fullmatch(name)
    if match is None or not 1 <= int(match[2]) <= int(match[3]):
        return [name]
    return [f"{match[1]}-{number + 1:05d}-of-{match[3]}{match[4]}" for number in range(int(match[3]))]


def split_paths(file: Path) -> list[Path]:
    return [file.with_name(name) for name in split_names(file.name)]


def is_model_file(name: str) -> bool:
    return is_weight_file(name) or name.lower() == CONFIG


def decides_the_weights(name: str) -> bool:
    return is_model_file(name) or name.lower().endswith(_DECODING_ENDINGS)


def stands_for_its_folder(name: str, siblings: Iterable[str]) -> bool:
    """Whether a user who names this file means the model that it is a part of."""
    name = name.lower()
    if name in (SINGLE_FILE, "adapter_model.safetensors") or name.startswith("pytorch_model"):
        return name.endswith(".json") or any(sibling.lower().endswith(CONFIG) for sibling in siblings)
    return name.endswith(".json") or SHARD_NAME.match(name) is not None


def is_read_by_loaders(name: str) -> bool:
    return _READ_BY_LOADERS.fullmatch(name) is not None


def shapes_the_model(name: str) -> bool:
    return decides_the_weights(name) or is_read_by_loaders(name)


def is_loaders_json(name: str) -> bool:
    """Whether loaders parse this side file, in whichever folder it lies."""
    leaf = PurePosixPath(name.lower()).name
    return leaf in _OLDER_TOKENIZER_FILES or (leaf.endswith(".json") and is_read_by_loaders(leaf))


def is_loaded(name: str) -> bool:
    """Whether some loader reads a file of this name, in whichever folder it lies."""
    return shapes_the_model(PurePosixPath(name).name) or is_loaders_json(name) or is_gguf(name)


def code_file(target: str) -> str | None:
    """Of a class in an `auto_map`. None for `org/name--module.Class`, which is in another repository."""
    return None if "--" in target else target.rpartition(".")[0] + ".py"


def is_duplicate_weights(name: str) -> bool:
    """Whether a file holds the model once more, for another runtime."""
    return _OTHER_RUNTIME.fullmatch(name) is not None


def is_training_state(name: str) -> bool:
    """Whether a file serves only to resume training."""
    return _TRAINING_STATE.fullmatch(name) is not None


def is_training_leftover(name: str) -> bool:
    return is_training_state(name) or _TRAINING_RECORD.fullmatch(name) is not None


def is_signature(name: str) -> bool:
    """Whether a file is a detached signature of the folder, as `model_signing` and Sigstore name theirs."""
    return "/" not in name and name.lower().endswith((".sig", ".sigstore", ".sigstore.json"))


def reason_to_leave_out(name: str) -> str | None:
    if is_signature(name):
        return "signs the source's files, and no others"
    if is_training_leftover(name):
        return "left over from training"
    return "the weights again, for another runtime" if is_duplicate_weights(name) else None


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
