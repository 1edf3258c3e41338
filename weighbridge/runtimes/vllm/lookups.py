"""vLLM's look-up of each layer in the quantization config, format by format."""

import fnmatch
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial

from weighbridge.families import family_of
from weighbridge.formats.common.matching import Patterns
from weighbridge.formats.common.naming import dense_matrices
from weighbridge.formats.common.substrings import Substrings
from weighbridge.formats.compressed_tensors.config import parse_config
from weighbridge.ir.checkpoint import Checkpoint
from weighbridge.runtimes.common import builders
from weighbridge.runtimes.common.ignore_lists import ignore_entries
from weighbridge.runtimes.common.layers import (
    Building,
    Fits,
    Kind,
    Layer,
    all_or_none,
    any_scheme,
    check_layers,
    sampled_modules,
    stack_modules,
)
from weighbridge.runtimes.deployment import Deployment
from weighbridge.runtimes.problems import Problem
from weighbridge.runtimes.runtime import Rule
from weighbridge.runtimes.stored import Stored
from weighbridge.runtimes.vllm.architectures import Architecture, architecture_of
from weighbridge.runtimes.vllm.renames import renamed, renamed_target

# A target that is no name matches any part of the name of a layer's class. Experts count as Linears.
_CLASSES = {
    Kind.LINEAR: "ParallelLinear",
    Kind.EXPERTS: "RoutedExperts Linear",
    Kind.HEAD: "ParallelLMHead",
    Kind.EMBEDDING: "VocabParallelEmbedding",
}
MODELOPT_TOWERS = ("vision_tower", "vision_model", "vit_large_projector")


def look_up(builder: Callable[[Stored, Architecture], Building], reads_dtypes: bool = False) -> Rule:
    """The rule that each layer is built as it is stored, where `builder` reads the config as vLLM does."""

    def rule(stored: Stored, deployment: Deployment) -> Iterator[Problem]:
        architecture, family = architecture_of(stored.checkpoint.config), stored.family

        def place(module: str) -> Layer | None:
            is_usual = family.is_block_linear(module) or family.is_head(module) or family.expert_bank(module)
            # Any other dense matrix may well be a plain parameter of the model.
            is_known = is_usual or module in stored.checkpoint.weights or architecture.is_recorded(module)
            return architecture.layer(family, module) if is_known else None

        usual, towers = builder(stored, architecture), architecture.early_towers
        early = builder(stored, replace(architecture, mappers=architecture.mappers[:1])) if towers else usual
        return check_layers(
            stored,
            place,
            lambda layer: (early if layer.name.startswith(towers) else usual)(layer),
            reads_dtypes,
        )

    return rule


def looked_up_names(model: Checkpoint) -> dict[str, Iterable[str]]:
    architecture, family = architecture_of(model.config), family_of(model.config)
    modules = (*model.weights, *dense_matrices(model), *stack_modules(model), family.head)
    # One expert stands for its bank.
    samples = {family.expert_bank(module) or module: module for module in modules}
    names: dict[str, Iterable[str]] = {}
    for unit, module in samples.items():
        layer = architecture.layer(family, module)
        # A dense embedding needs no entry, since only a target of its own would quantize it.
        unasked = (Kind.PLAIN,) if module in model.weights else (Kind.PLAIN, Kind.EMBEDDING)
        if layer and layer.name and layer.kind not in unasked:
            # compressed-tensors lists the parts of a fused layer, as its other loaders have them.
            names[unit] = (model.format == "compressed-tensors" and layer.parts) or (layer.name,)
            # GPTQ is asked about the parts alone, even of a layer that is stored fused.
            if model.format == "gptq" and layer.kind is Kind.LINEAR:
                names[unit] = (layer.name, *layer.parts)
    return names


def compressed_tensors(stored: Stored, architecture: Architecture) -> Building:
    assert stored.settings is not None
    config, file = parse_config(stored.settings, stored.family), stored.settings.file
    rename = partial(renamed_target, mappers=architecture.mappers)
    groups = {rename(entry): group for entry, group in config.groups.items()}
    entries = list(groups)
    targets = builders.as_patterns(entries, file)
    ignore = builders.as_patterns(map(rename, config.settings.names("ignore")), file)

    def target(layer: Layer) -> str | None:
        if builders.is_listed(layer, ignore.match):
            return None
        index = targets.first(layer.name)
        if index is None and layer.parts and all(map(targets.match, layer.parts)):
            index = targets.first(layer.parts[0])
        classes = _CLASSES[layer.kind].lower()
        return next((e for e in entries if e.lower() in classes), None) if index is None else entries[index]

    return builders.by_group(lambda layer: groups.get(target(layer) or ""))


def humming(stored: Stored, architecture: Architecture) -> Building:
    return builders.humming(stored, partial(renamed, mappers=architecture.mappers[-1:]))


def awq(stored: Stored, architecture: Architecture) -> Building:
    skipped = ignore_entries(stored)
    if not skipped:  # only then does vLLM look at the tensors
        modules = {name.rpartition(".")[0] or name for name in stored.source.tensors}
        skipped = list(modules - stored.checkpoint.weights.keys())
    return builders.awq(stored, (renamed(entry, architecture.mappers) for entry in skipped))


def gptq(stored: Stored, architecture: Architecture) -> Building:
    """The quantized layers are those that the config lists, or else those whose tensors are."""
    listed = stored.settings and stored.settings.values.get("modules_in_block_to_quantize")
    if listed and isinstance(listed, list):
        found = [str(name) for row in listed for name in (row if isinstance(row, list) else [row])]
    else:
        found = [module for module, scheme in sampled_modules(stored).items() if scheme]
    names = [renamed(name, architecture.mappers) for name in found]
    fragments = Substrings(names)
    banks = {name.partition(".experts.")[0].removesuffix(".experts") for name in names if ".experts" in name}

    def is_quantized(layer: Layer) -> bool:
        if layer.kind is Kind.EXPERTS:
            return not banks or any(
                f".{layer.name}".endswith(f".{block}.experts") or f"{block}.".startswith(f"{layer.name}.")
                for block in banks
            )
        return not names or all_or_none(map(fragments.match, layer.parts or (layer.name,)))

    return builders.gptq(stored, is_quantized)


def modelopt(stored: Stored, architecture: Architecture) -> Building:
    entries = []
    for entry in ignore_entries(stored):
        is_stem = entry.endswith("*") and entry[-2:-1] not in ("", ".")
        entries += [entry[:-1], f"{entry[:-1]}.*"] if is_stem else [entry]
    entries = [renamed(entry, architecture.mappers) for entry in entries]
    exact, fragments = set(entries), Substrings(entries)
    wild = (fnmatch.translate(entry) for entry in entries if any(mark in entry for mark in "*?["))
    globs = Patterns(wild, stored.source.config_file)
    of_experts = "\n".join(entry for entry in entries if "experts" in entry)

    def build(layer: Layer) -> Fits | None:
        name, is_fused = layer.name, layer.kind is Kind.LINEAR and layer.parts
        is_named = builders.is_listed(layer, exact.__contains__)
        is_named |= "experts" in name and not is_fused and name in of_experts
        is_excluded = is_named or fragments.match(name) or globs.match(name)
        is_offered = layer.kind is not Kind.EMBEDDING and not any(part in name for part in MODELOPT_TOWERS)
        return any_scheme if is_offered and not is_excluded else None

    return build
