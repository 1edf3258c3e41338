"""A whole model, in no particular format."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from weighbridge.ir.dtypes import CONFIG_NAMES, MODEL_DTYPES, Array
from weighbridge.ir.findings import Finding, WeighbridgeError
from weighbridge.ir.reference import apply_output_transform, decode_reference
from weighbridge.ir.scheme import Activations
from weighbridge.ir.stack import Stack
from weighbridge.ir.tensor import InMemory, Tensor
from weighbridge.ir.weight import Weight

Json = dict[str, Any]
# Where transformers or vLLM look for the decoder of a model that wraps one.
_TEXT_SECTIONS = ("text_config", "llm_config", "language_config", "thinker_config", "decoder")


@dataclass(frozen=True, slots=True)
class KVCache:
    """Quantization inside attention. `tensors` are named `<attention module>.k_scale` and the like."""

    scheme: Activations | None
    tensors: dict[str, Tensor]
    # Settings that only the source's own format can express, such as quantized queries.
    native: Json = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Dialect:
    """Which of a format's several spellings a checkpoint has. An output in the same format keeps it."""

    def untranslatable(self) -> dict[str, str]:
        """The settings that any other format loses, each with the reason."""
        return {}

    def activation_settings(self) -> dict[str, float]:
        """The settings that change how activations are quantized, and that no scheme holds."""
        return {}


@dataclass(frozen=True, slots=True)
class Origin:
    """Where a checkpoint was read from. `root` is a folder, or the one file that is the checkpoint."""

    label: str
    root: Path
    weight_files: tuple[Path, ...] = ()
    hub_id: str | None = None
    commit: str | None = None


@dataclass(slots=True, repr=False)
class Checkpoint:
    """A model's config, quantized weights (by module), other tensors (by name) and side files."""

    format: str
    origin: Origin
    # The model's own config, without the keys that describe its quantization.
    config: Json
    weights: dict[str, Weight]
    tensors: dict[str, Tensor]
    kv_cache: KVCache | None = None
    side_files: dict[str, Path] = field(default_factory=dict)
    # Files and tensors of the source that are not part of the model, each with the reason.
    left_out: dict[str, str] = field(default_factory=dict)
    # Float32 tensors that the reader computed, and that are stored in the model's dtype when written.
    derived: set[str] = field(default_factory=set)
    # Modules that differ from what the format's own runtime would compute, each with the reason.
    altered: dict[str, str] = field(default_factory=dict)
    # Keys of the quantization config that the reader does not understand, each with its value as text.
    unknown_settings: dict[str, str] = field(default_factory=dict, kw_only=True)
    notes: list[Finding] = field(default_factory=list)
    # The checkpoint that supplied what this one's files lack.
    base: Origin | None = None
    # The base model that the files themselves name.
    model_id: str | None = None
    # For a writer: the other names under which runtimes look up a module, or a bank of experts.
    aliases: dict[str, set[str]] = field(default_factory=dict)
    # By block: the stacks that its experts were cut from, which `weights` and `tensors` hold one by one.
    stacks: dict[str, tuple[Stack, ...]] = field(default_factory=dict)
    dialect: Dialect | None = None
    # For a conversion: the record of those that led here. Empty if there is one that cannot be read.
    provenance: Json | None = None

    @property
    def dtype(self) -> str:
        """The dtype that the model computes in: the config's, or else that of most of its tensors."""
        if declared := declared_dtype(self.config):
            return declared
        sizes: Counter[str] = Counter()
        for name, tensor in self.tensors.items():
            sizes[tensor.dtype] += 0 if name in self.derived else tensor.size
        for weight in self.weights.values():
            sizes[weight.scales.dtype] += weight.scales.dtype != "F32"
        return next((dtype for dtype, size in sizes.most_common() if size and dtype in CONFIG_NAMES), "BF16")

    def effective_tensor(self, name: str) -> Tensor:
        """A plain tensor as it acts on the output: a bias passes through its module's output transform."""
        tensor = self.tensors[name]
        weight = self.weights.get(name.removesuffix(".bias")) if name.endswith(".bias") else None
        if weight is None or weight.output_transform is None:
            return tensor
        column = tensor.read_floats(np.float64)[:, None]
        return InMemory("F32", apply_output_transform(weight.output_transform, column)[:, 0])

    def dequantize(self, module: str) -> Array:
        """A module's weight as float64 `[out, in]`, transforms folded in, by the plain reference decoder."""
        if module in self.weights:
            values = decode_reference(self.weights[module])
            return values.T if self.weights[module].transposed == "embedding" else values
        if f"{module}.weight" not in self.tensors:
            raise WeighbridgeError(f"{self.origin.label} has no module named {module}")
        return self.tensors[f"{module}.weight"].read_floats(np.float64)

    def __repr__(self) -> str:
        counts = f"{len(self.weights)} quantized modules, {len(self.tensors)} other tensors"
        return f"<Checkpoint {self.origin.label}: {self.format}, {counts}>"


def text_sections(config: Json) -> dict[str, Json]:
    """The config, and each section on the way down to its text decoder's, by their paths as prefixes."""
    sections, path = {"": config}, ""
    while key := next((key for key in _TEXT_SECTIONS if isinstance(sections[path].get(key), dict)), None):
        sections[f"{path}{key}."] = sections[path][key]
        path += f"{key}."
    return sections


def text_config(config: Json) -> Json:
    """The part of a config that describes the text decoder."""
    return list(text_sections(config).values())[-1]


def with_text_sections(config: Json, change: Callable[[Json], Json]) -> Json:
    """A copy in which each of those sections is changed, also a second one that loaders pass over."""
    inner = {key: config[key] for key in _TEXT_SECTIONS if isinstance(config.get(key), dict)}
    return change(config) | {key: with_text_sections(section, change) for key, section in inner.items()}


def declared_dtype(config: Json) -> str | None:
    for section in (config, text_config(config)):
        for key in ("dtype", "torch_dtype"):
            if dtype := MODEL_DTYPES.get(str(section.get(key)).lower().removeprefix("torch.")):
                return dtype
    return None


def with_dtype(config: Json, dtype: str) -> Json:
    """A config that declares `dtype` wherever it declared one, and at the top level in any case."""
    name = CONFIG_NAMES[dtype]

    def replaced(section: Json) -> Json:
        return {
            key: name if key in ("dtype", "torch_dtype") and value else value
            for key, value in section.items()
        }

    result = replaced(config)
    for key, value in config.items():
        if key.endswith("_config") and isinstance(value, dict):
            result[key] = replaced(value)
    return (
        result if declared_dtype(result) == dtype and result.get("torch_dtype") else result | {"dtype": name}
    )
