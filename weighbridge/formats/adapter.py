"""The interface between a format and everything else."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from weighbridge.families import Family, family_of
from weighbridge.formats.common.settings import KnownKeys, Settings
from weighbridge.ir.checkpoint import Checkpoint, Dialect, Json, KVCache
from weighbridge.ir.findings import Finding, UnsupportedError
from weighbridge.ir.scheme import Activations, Scheme
from weighbridge.ir.tensor import Tensor
from weighbridge.ir.weight import Transposed, Weight
from weighbridge.storage.containers.gguf import GgufFile
from weighbridge.storage.containers.kinds import ContainerName
from weighbridge.storage.source import Source


@dataclass(frozen=True, slots=True)
class ReadOptions:
    # Opens the base model, given the name that the file itself suggests. None: no base can be had.
    open_base: Callable[[str | None], Checkpoint | None] = lambda suggested: None
    # Whether a format that stores no biases gets those of its base.
    base_biases: bool = True
    # That of the model which this one is compared with. A format without a config.json takes its spelling.
    compared_config: Json = field(default_factory=dict)
    # Whether side files that lie inside a weight file are rebuilt, which takes a second or two.
    unpacks_side_files: bool = True


@dataclass(frozen=True, slots=True)
class SidecarOptions:
    """The KV-cache settings that the user asked for. None: the source's own, or else the default."""

    kind: str | None = None
    bits: int | None = None
    keys_only: bool | None = None
    skip_layers: tuple[int, ...] | None = None
    head_dim: int | None = None
    # Only recorded: the data on which the user chose the settings.
    calibration: str | None = None
    calibration_samples: int | None = None


@dataclass(frozen=True, slots=True)
class Target:
    """What is being written."""

    dtype: str
    single_file: bool = False
    model_id: str | None = None
    sidecar: SidecarOptions = SidecarOptions()
    dialect: Dialect | None = None
    # llama.cpp's name for how the tokenizer splits text, where the user gave it.
    splitting_rule: str | None = None


@dataclass(frozen=True, slots=True)
class Site:
    """Where a scheme would be used: all that an objection may depend on, besides the scheme."""

    rows: int
    columns: int
    target: Target = field(hash=False)
    fused: bool = False
    expert: bool = False
    # The kind of module, where a runtime has a say. Formats do not look at it.
    module: str = ""


@dataclass(slots=True)
class Output:
    """A checkpoint laid out for writing: a folder of shards, one `.pt` file, or one GGUF file."""

    tensors: dict[str, Tensor] = field(default_factory=dict)
    config: Json = field(default_factory=dict)
    files: dict[str, bytes] = field(default_factory=dict)
    package: dict[str, Any] | None = None
    gguf: GgufFile | None = None
    # The `format` in each shard's metadata.
    library: str = "pt"
    # Side files of the source that must not be copied, each with the reason. `files` replace theirs anyway.
    left_out: dict[str, str] = field(default_factory=dict)
    # What the user should know of the result. What loaders make of it is for `runtimes` to say.
    notes: list[Finding] = field(default_factory=list)


class Adapter(ABC):
    name: ClassVar[str]
    summary: ClassVar[str]
    # The values of `quant_method` that mean this format.
    methods: ClassVar[tuple[str, ...]] = ()
    # Files that describe this format's quantization, and so are never copied to another.
    own_files: ClassVar[tuple[str, ...]] = ()
    # The keys of its config and of its own JSON files. Any other makes a conversion lossy.
    known_keys: ClassVar[KnownKeys] = KnownKeys()
    writable: ClassVar[bool] = True
    stores_dense_only: ClassVar[bool] = False
    writes_sidecar: ClassVar[bool] = False
    destinations: ClassVar[tuple[ContainerName, ...]] = ("folder",)
    model_dtypes: ClassVar[tuple[str, ...]] = ("BF16", "F16", "F32")

    # Which modules should have one scheme, and whether the format is unusable if they do not.
    sharing: ClassVar[Literal["module", "fused", "model"]] = "module"
    sharing_required: ClassVar[bool] = False
    # Whether some of them may be dense all the same. The runtimes' rules then say who cannot load that.
    holds_dense_siblings: ClassVar[bool] = False
    # Whether fused siblings are run under one global scale.
    shares_global_scale: ClassVar[bool] = False
    # Whether the format's kernels gain from the fewest bits that hold the codes.
    narrows: ClassVar[bool] = False
    # The widths in which integers are stored, if narrower ones are padded to them.
    stored_bits: ClassVar[tuple[int, ...]] = ()
    # Whether a dense model is written as it is, where no scheme is named.
    holds_unquantized: ClassVar[bool] = False
    holds_embeddings: ClassVar[bool] = False
    holds_head: ClassVar[bool] = False
    # Whether its runtime also takes a packed router, and a head that is tied to a packed embedding.
    packs_any_matrix: ClassVar[bool] = False
    holds_only_experts: ClassVar[bool] = False
    # The only model types that the format is defined for. Empty: any.
    model_types: ClassVar[tuple[str, ...]] = ()
    # Whether the format's writers pack a Conv1D as the Linear that it is, and not as it is stored.
    turns_conv1d: ClassVar[bool] = False
    # Whether a loader runs such a layer, so that it is worth quantizing.
    serves_conv1d: ClassVar[bool] = False
    # Whether they pack an embedding as a Linear whose inputs are the tokens.
    turns_embeddings: ClassVar[bool] = False
    # Whether global scales are stored as divisors.
    global_divides: ClassVar[bool] = False
    # The scheme that a bare --allow-lossy gives a dense model.
    default_scheme: ClassVar[str] = "w4a16-g128"
    # Names of schemes, each with the one that it means here.
    scheme_aliases: ClassVar[tuple[tuple[str, str], ...]] = ()

    def detect(self, source: Source, method: str | None) -> bool:
        return method in self.methods

    def recognizes(self, settings: Settings) -> bool:
        """Whether a config that names no `quant_method` is this format's, as early releases wrote it."""
        return False

    @abstractmethod
    def read(self, source: Source, options: ReadOptions) -> Checkpoint: ...

    def write(self, checkpoint: Checkpoint, target: Target) -> Output:
        """Lay out a checkpoint to which this adapter has no objection."""
        raise UnsupportedError(f"{self.name} can be read but not written")

    def dialect(self, source: Checkpoint) -> Dialect | None:
        """The spelling in which to write this model, if the format has several."""
        return None

    def part_held(self, model: Checkpoint) -> Checkpoint:
        """As much of a model as the format has room for. The rest is named in `left_out`."""
        return model

    def model_objection(self, config: Json) -> str | None:
        """Why the format cannot hold this model, whatever its schemes."""
        found = config.get("model_type")
        if not self.model_types or found in self.model_types:
            return None
        return f"{self.name} is a format for {', '.join(self.model_types)} models, not for {found!r}"

    def is_declared_apart(self, scheme: Scheme, target: Target) -> bool:
        """Whether a format with one scheme for the whole model can have this one beside it."""
        return False

    def objection(self, scheme: Scheme, site: Site) -> str | None:
        """Why the format cannot hold a weight of this scheme here, leaving its activations aside."""
        return f"{self.name} holds no quantized weights"

    def activation_objection(self, scheme: Scheme) -> str | None:
        """Why the format cannot hold this scheme's activation quantization. Only asked if it has some."""
        return f"{self.name} holds no activation quantization"

    def implied_activations(self, scheme: Scheme) -> Activations | None:
        """The activation quantization that the format applies to such weights in any case."""
        return None

    def kv_objection(self, cache: KVCache) -> str | None:
        return f"{self.name} holds no KV-cache quantization"

    def transposes(self, family: Family, module: str) -> Transposed:
        """The kind of the layer, if the format packs the transpose of its dense weight."""
        if self.turns_conv1d and family.is_transposed(module):
            return "conv1d"
        return "embedding" if self.turns_embeddings and family.is_embedding(module) else None

    def stored_offset(self, family: Family, name: str, tensor: Tensor) -> int:
        """What the format adds to this plain tensor, rounding the sum to the model's dtype."""
        return 0

    def bias_objection(self) -> str | None:
        """Why a quantized module cannot have a bias."""
        return None

    def hadamard_gain(self, size: int, target: Target) -> float:
        """The magnitude of the entries of a Hadamard matrix, as this format applies it."""
        return float(size**-0.5)

    def global_scale_divides(self, activations: Activations) -> bool:
        """Whether the static scale of these activations is stored as a divisor."""
        return self.global_divides and activations.granularity == "group"

    def global_scale_sets(self, config: Json, modules: Iterable[str]) -> list[list[str]]:
        """The modules, grouped by which are run under one global scale."""
        return family_of(config).fused_sets(modules)

    def fixed_global_scale(self, scheme: Scheme, target: Target) -> float | None:
        """The global scale that new codes must use, where it cannot be fitted to the weights."""
        return None

    def settle(self, weight: Weight, target: Target) -> tuple[Weight, str | None]:
        """The weight as it will read back, and what that loses. For limits that depend on values."""
        return weight, None


def extras_objection(
    format_name: str,
    scheme: Scheme,
    *,
    input_transforms: tuple[str, ...] = (),
    output_transforms: tuple[str, ...] = (),
    reordering: bool = False,
    centers: bool = False,
) -> str | None:
    """The objection to those parts of a scheme that few formats hold."""
    for side, kind, held in (
        ("input", scheme.input_transform, input_transforms),
        ("output", scheme.output_transform, output_transforms),
    ):
        if kind and kind.name not in held:
            return f"{format_name} cannot hold a {kind.name} {side} transform"
    if scheme.element.kind == "codebook":
        return f"{format_name} has no codebooks"
    if scheme.centered and not centers:
        return f"{format_name} has no centers, and these are too far from any zero point that it holds"
    if scheme.residual_rank:
        return f"{format_name} has no low-rank residual"
    if scheme.reordered and not reordering:
        return f"{format_name} has no g_idx, and these columns are really reordered"
    return None
