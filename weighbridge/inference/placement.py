"""Which of a checkpoint's tensors fills which parameter of its transformers model. Reads no values."""

import re
from collections import defaultdict
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.pytorch_utils import Conv1D

from weighbridge.families import family_of
from weighbridge.families.experts import expert_layout
from weighbridge.formats.common.naming import is_recomputed
from weighbridge.formats.registry import ADAPTERS
from weighbridge.inference import experts
from weighbridge.ir.checkpoint import Checkpoint
from weighbridge.ir.findings import CheckpointError, Finding, UnsupportedError, damaged
from weighbridge.ir.name_order import natural_key

# Mamba multiplies by this weight itself, and never calls its Linear.
_READ_DIRECTLY = ".dt_proj.weight"
_EXPERT_TENSOR = re.compile(r"(?P<block>.+)\.experts\.(?P<within>\d+\.(?P<member>\w+)\.(?:weight|bias))")
_MISMATCH_FIX = "The config and the weights are not of one model, or the export is incomplete."


@dataclass(frozen=True)
class Outline:
    """What transformers' converters ask of a model. They go by shapes, which an emptied model lacks."""

    config: Any
    parameters: dict[str, torch.Tensor]

    def get_parameter(self, name: str) -> torch.Tensor:
        return self.parameters[name]


@dataclass(eq=False)
class Rearranged:
    """Stored tensors that transformers splits, joins or permutes as it loads them."""

    converter: Any
    target: str
    # Each stored name, and the pattern of the converter that it matched.
    patterns: dict[str, str] = field(default_factory=dict)

    def apply(self, model: Outline, read: Callable[[str], torch.Tensor]) -> dict[str, torch.Tensor]:
        converter = deepcopy(self.converter)
        for name, pattern in self.patterns.items():
            converter.add_tensor(self.target, name, pattern, read(name))
        results = converter.convert(self.target, model=model, config=model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in results.items()}


class Placement:
    """Raises unless every parameter of the model has a stored tensor of its shape."""

    def __init__(self, checkpoint: Checkpoint, model: Any) -> None:
        self._checkpoint, self._model = checkpoint, model
        # By the model's parameter: the stored name. A quantized module is stored as `<module>.weight`.
        self.sources: dict[str, str | Rearranged] = {}
        # By the model's module: the checkpoint's quantized module that takes its place.
        self.packed: dict[str, str] = {}
        self.notes: list[Finding] = []

        self._shapes: dict[str, tuple[int, ...]] = {
            **{name: tensor.shape for name, tensor in checkpoint.tensors.items()},
            **{f"{name}.weight": weight.dense_shape for name, weight in checkpoint.weights.items()},
        }
        self._shapes = {name: self._shapes[name] for name in sorted(self._shapes, key=natural_key)}
        transforms = get_model_conversion_mapping(model)
        self._renamings = [entry for entry in transforms if isinstance(entry, WeightRenaming)]
        self._converters = [entry for entry in transforms if isinstance(entry, WeightConverter)]
        self._unstack_experts()
        self._wanted: dict[str, torch.Tensor] = model.state_dict(keep_vars=True)
        self.outline = Outline(model.config, self._wanted)
        strangers = self._match()
        self._tie()
        self._choose_packed()
        self._note_unused(strangers)
        self._check_complete()

    def _rename(self, name: str, converters: list[Any], known: dict[str, Any]) -> tuple[str, str | None]:
        prefix = self._model.base_model_prefix
        renamed, pattern = rename_source_key(name, self._renamings, converters, prefix, known)
        return (name, None) if renamed not in known and name in known else (renamed, pattern)

    def _unstack_experts(self) -> None:
        """Where the checkpoint has a module for each expert, the model gets one too."""
        layout, parameters = expert_layout(self._checkpoint.config), self._model.state_dict(keep_vars=True)
        stored = defaultdict(set)
        for name in self._shapes:
            if match := _EXPERT_TENSOR.fullmatch(name):
                stored[match["block"]].add(match["member"])
        # By the checkpoint's block: the model's bank.
        self._banks: dict[str, str] = {}
        for block, members in stored.items():
            for stacks in filter(None, (layout.saved, layout.loaded)):
                target = self._rename(f"{block}.{stacks[-1].name}", self._converters, parameters)[0]
                bank = target.rpartition(".")[0]
                if target in parameters and experts.is_stacked_bank(
                    module := self._model.get_submodule(bank)
                ):
                    experts.unstack(module, layout, members)
                    self._banks[block] = bank
                    break

    def _match(self) -> dict[str, str]:
        """Fill `sources`. Returns the stored names that have no parameter, with what they would be called."""
        by_pattern = {pattern: entry for entry in self._converters for pattern in entry.source_patterns}
        groups: dict[str, Rearranged] = {}
        strangers = {}
        for name in self._shapes:
            if (match := _EXPERT_TENSOR.fullmatch(name)) and match["block"] in self._banks:
                target, pattern = f"{self._banks[match['block']]}.{match['within']}", None
            else:
                target, pattern = self._rename(name, self._converters, self._wanted)
            if target not in self._wanted:
                strangers[name] = target
            elif pattern is None:
                self._assign(target, name)
            else:
                groups.setdefault(target, Rearranged(by_pattern[pattern], target)).patterns[name] = pattern
        for group in groups.values():
            try:
                results = group.apply(
                    self.outline, lambda name: torch.empty(self._shapes[name], device="meta")
                )
            except Exception as error:
                message = "transformers cannot rearrange this tensor and its siblings for the config's model"
                raise self._fault("tensor-shape", message, next(iter(group.patterns)), found=error) from error
            for target, value in results.items():
                self._assign(target, group)
                self._check_shape(target, next(iter(group.patterns)), tuple(value.shape))
        return strangers

    def _assign(self, target: str, source: str | Rearranged) -> None:
        if target in self.sources:
            raise self._fault("tensor-duplicated", "two stored tensors load into this parameter", target)
        self.sources[target] = source

    def _tie(self) -> None:
        """A tied parameter that is stored in its own right keeps its own values, as in transformers."""
        sharing = defaultdict(list)
        for name, parameter in self._wanted.items():
            sharing[id(parameter)].append(name)
        for names in sharing.values():
            stored = [self.sources[name] for name in names if isinstance(self.sources.get(name), str)]
            for name in names if stored else ():
                self.sources.setdefault(name, stored[0])

    def _choose_packed(self) -> None:
        weights = self._checkpoint.weights
        quantized = {
            target: (self._model.get_submodule(target.rpartition(".")[0]), module)
            for target, source in self.sources.items()
            if isinstance(source, str) and (module := source.removesuffix(".weight")) in weights
        }
        for target, (holder, module) in quantized.items():
            # Codes that lie the other way round than a layer multiplies by them cannot take its place.
            fits = isinstance(holder, Conv1D) if weights[module].transposed else _is_packable(holder)
            if fits and target.endswith(".weight") and not target.endswith(_READ_DIRECTLY):
                self.packed[target.removesuffix(".weight")] = module
            else:
                self._hold_dense(module)
        for target, source in self.sources.items():
            if isinstance(source, Rearranged):
                for module in sorted(
                    {name.removesuffix(".weight") for name in source.patterns} & weights.keys()
                ):
                    self._hold_dense(module)
            else:
                self._check_shape(target, source, self._shapes[source])

    def _hold_dense(self, module: str) -> None:
        scheme = self._checkpoint.weights[module].scheme
        if scheme.activations or scheme.output_activations:
            raise UnsupportedError(
                f"{self._checkpoint.origin.label}: {module} quantizes its activations, but transformers does "
                "not run it as a plain Linear. Convert the model to dense to run it without that."
            )
        message = "transformers does not run this as a plain Linear or Embedding, so it is held dequantized"
        self.notes.append(Finding("module-held-dense", "info", message, tensor=module))

    def _note_unused(self, strangers: dict[str, str]) -> None:
        expected = self._model._keys_to_ignore_on_load_unexpected or ()
        for name, target in strangers.items():
            if target.endswith(".bias") and target.removesuffix(".bias") in self.packed:
                continue
            if is_recomputed(name) or is_recomputed(target):
                continue
            if not any(re.search(pattern, text) for pattern in expected for text in (name, target)):
                message = "the config's model has no place for this tensor, so it runs without it"
                self.notes.append(Finding("tensor-unused", "warning", message, tensor=name))

    def _check_complete(self) -> None:
        adapter = ADAPTERS.get(self._checkpoint.format)
        drops_biases = adapter is not None and adapter.bias_objection() is not None
        optional = self._model._keys_to_ignore_on_load_missing or ()
        config, missing = self._checkpoint.config, []
        family = family_of(config)
        # transformers builds a default tower where the config describes none. Text never reaches it.
        sections = set(filter(None, family.entry.towers.values()))
        is_text_only = bool(sections) and sections.isdisjoint(config)
        for name, value in self._wanted.items():
            if name in self.sources or (is_text_only and family.tower(name)):
                continue
            if drops_biases and name.endswith(".bias") and name.removesuffix(".bias") in self.packed:
                message = "the format stores no biases, so the layer runs without the one of its config"
                self.notes.append(Finding("bias-absent", "warning", message, tensor=name))
            elif value.is_meta or not any(re.search(pattern, name) for pattern in optional):
                missing.append(name)
        if missing:
            message = "the config's model needs this tensor, and the checkpoint lacks it"
            label = self._checkpoint.origin.label
            raise CheckpointError(
                Finding(
                    "tensor-missing",
                    "error",
                    message,
                    label,
                    missing[0],
                    fix=_MISMATCH_FIX,
                    count=len(missing),
                    examples=tuple(missing[1:9]),
                )
            )

    def _check_shape(self, target: str, stored_name: str, shape: tuple[int, ...]) -> None:
        wanted = self._wanted.get(target)
        if (
            wanted is not None
            and wanted.shape != shape
            and not wanted.numel() == 1 == torch.Size(shape).numel()
        ):
            message = "the shape is not that of the config's model"
            raise self._fault("tensor-shape", message, stored_name, list(wanted.shape), list(shape))

    def _fault(
        self, code: str, message: str, tensor: str, expected: object = None, found: object = None
    ) -> CheckpointError:
        label = self._checkpoint.origin.label
        return damaged(
            code, message, file=label, tensor=tensor, expected=expected, found=found, fix=_MISMATCH_FIX
        )


def is_scaled_embedding(module: nn.Module) -> bool:
    """Gemma's and BART's embeddings multiply the rows that they look up by `embed_scale`."""
    return type(module).__name__.endswith("ScaledWordEmbedding") and hasattr(module, "embed_scale")


def is_plain_linear(module: nn.Module) -> bool:
    """A subclass with a forward of its own may do anything; Falcon's is known to add nothing."""
    return type(module).forward is nn.Linear.forward or type(module).__name__ == "FalconLinear"


def is_grouped_linear(module: nn.Module) -> bool:
    return type(module).__name__ == "DeepseekV4GroupedLinear"


def _is_packable(module: nn.Module) -> bool:
    is_embedding = type(module).forward is nn.Embedding.forward or is_scaled_embedding(module)
    return is_embedding or is_plain_linear(module) or is_grouped_linear(module)
