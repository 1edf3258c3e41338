"""What rules are asked about: a whole checkpoint as its files hold it, or one use of a scheme."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, wraps
from pathlib import Path
from typing import Any, TypeVar

from weighbridge.families import Family, family_of
from weighbridge.formats.adapter import Output
from weighbridge.formats.common.naming import dense_matrices
from weighbridge.formats.common.settings import Settings, find_quantization
from weighbridge.ir.checkpoint import Checkpoint, Json, Origin
from weighbridge.ir.name_order import first_of_its_kind
from weighbridge.ir.scheme import Scheme
from weighbridge.storage.source import Source

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Use:
    """A scheme, in a format, at one kind of place in a model. It need not have been written yet.

    Uses of one model are equal, and hash alike, if no rule can tell them apart.
    """

    format: str
    scheme: Scheme
    # A name from `first_of_its_kind`.
    module: str
    rows: int
    columns: int
    dtype: str
    has_bias: bool
    family: Family
    config: Json = field(compare=False, repr=False)

    @staticmethod
    def of(
        format_name: str,
        scheme: Scheme,
        module: str,
        shape: tuple[int, int],
        model: Checkpoint,
        dtype: str,
    ) -> "Use":
        """`model` gives the config and the biases, and may be the source of a conversion."""
        has_bias, family = f"{module}.bias" in model.tensors, family_of(model.config)
        kind = first_of_its_kind(module)
        return Use(format_name, scheme, kind, *shape, dtype, has_bias, family, model.config)

    @property
    def is_expert(self) -> bool:
        return self.family.expert_bank(self.module) is not None

    @property
    def is_fused(self) -> bool:
        return self.family.fused_name(self.module) is not None

    @property
    def is_followed(self) -> bool:
        """Whether more rows come after this matrix in a fused layer. Experts' matrices are all alike."""
        parts = self.family.fused_parts(self.family.fused_name(self.module) or "")
        return bool(parts) and (self.is_expert or self.module != parts[-1])

    @property
    def is_head(self) -> bool:
        return self.family.is_head(self.module)

    @property
    def is_embedding(self) -> bool:
        return self.family.is_embedding(self.module)


@dataclass(frozen=True)
class Stored:
    """`source` is what a loader sees: the config and the tensor headers, with nothing tidied away.

    `checkpoint` is our reading of it, for each module's scheme and shape. How codes are packed must be asked
    of `source`, since a planned checkpoint still has the packing that it was read with.
    """

    source: Source
    checkpoint: Checkpoint
    # By module and side (`weight` or `input`), where values were read.
    global_scales: Mapping[tuple[str, str], float] = field(default_factory=dict)
    is_planned: bool = False
    answers: dict[object, Any] = field(default_factory=dict, repr=False)

    @staticmethod
    def planned(model: Checkpoint, output: Output) -> "Stored":
        """What a conversion is about to write. `model` is what the adapter laid out as `output`."""
        source = Source(Origin("", Path()), output.config, output.tensors, package=output.package)
        if gguf := output.gguf:
            source = Source(source.origin, {}, gguf.tensors, metadata=gguf.metadata, encodings=gguf.encodings)
        return Stored(source, model, is_planned=True)

    @property
    def format(self) -> str:
        return self.checkpoint.format

    @cached_property
    def family(self) -> Family:
        return family_of(self.checkpoint.config)

    @cached_property
    def settings(self) -> Settings | None:
        """The `quantization_config`."""
        return find_quantization(self.source.config, self.source.config_file)

    @cached_property
    def as_loaded(self) -> Source:
        """For parsing the config anew. Loaders that find settings in `config.json` read no companion file."""
        return replace(self.source, notes=[], files={} if self.settings else self.source.files)

    @cached_property
    def dense_matrices(self) -> list[str]:
        return dense_matrices(self.checkpoint)

    @cached_property
    def uses(self) -> dict[Use, list[str]]:
        """The quantized modules, grouped so that a rule is asked once for each kind."""
        model, dtype = self.checkpoint, self.checkpoint.dtype
        kinds = defaultdict(list)
        for module, weight in model.weights.items():
            has_bias = f"{module}.bias" in model.tensors
            kinds[first_of_its_kind(module), weight.scheme, weight.shape, has_bias].append(module)
        return {
            Use.of(self.format, scheme, modules[0], shape, model, dtype): modules
            for (_, scheme, shape, _), modules in kinds.items()
        }


def once(question: Callable[[Stored], T]) -> Callable[[Stored], T]:
    """Keeps a costly answer with the checkpoint, for the other rules and runtimes that ask."""

    @wraps(question)
    def ask(stored: Stored) -> T:
        if question not in stored.answers:
            stored.answers[question] = question(stored)
        answer: T = stored.answers[question]
        return answer

    return ask
