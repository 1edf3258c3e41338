"""Naming sets of modules in the configs that we write: exactly, and in few words."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable

from weighbridge.families import family_of
from weighbridge.formats.common.experts import dense_stacks
from weighbridge.ir.checkpoint import Checkpoint
from weighbridge.ir.dtypes import DENSE_FLOATS
from weighbridge.ir.name_order import around_indices, natural_key

# Old checkpoints store these buffers, which the model computes from its config.
_RECOMPUTED = (
    "rotary_emb.inv_freq",
    ".position_ids",
    *(f".{module}.{mask}" for module in ("attn", "attention") for mask in ("bias", "masked_bias")),
)


def is_recomputed(tensor_name: str) -> bool:
    return f".{tensor_name}".endswith(_RECOMPUTED)


def dense_matrices(checkpoint: Checkpoint) -> list[str]:
    """The modules whose weight is a dense matrix."""
    return [
        name.removesuffix(".weight")
        for name, tensor in checkpoint.tensors.items()
        if name.endswith(".weight") and len(tensor.shape) == 2 and tensor.dtype in DENSE_FLOATS
    ]


def unquantized_linears(checkpoint: Checkpoint) -> list[str]:
    """Every module that a loader might take for a quantized Linear, and must not."""
    family = family_of(checkpoint.config)
    modules = {
        module
        for module in dense_matrices(checkpoint)
        if module in checkpoint.aliases or not family.is_embedding(module)
    }
    # Some matrices become a Linear only as they are loaded.
    modules |= checkpoint.aliases.keys() & checkpoint.tensors.keys()
    modules |= {f"{stack.block}.experts" for stack in dense_stacks(checkpoint)}
    for name, tensor in checkpoint.tensors.items():
        if len(tensor.shape) == 3 and (stacked := re.match(r"(.*\.experts)\.[a-z_]", name)):
            modules.add(stacked[1])
    # A head that is tied to the embedding has no tensor, but it is a Linear all the same.
    if not any(map(family.is_head, checkpoint.weights)):
        modules |= {family.head} - checkpoint.weights.keys()
    return sorted(modules, key=natural_key)


def loader_names(checkpoint: Checkpoint, modules: Iterable[str]) -> set[str]:
    """The modules, and every name under which a loader asks the config about them."""
    family, names = family_of(checkpoint.config), set(modules)
    return family.loader_names(names) | _aliases(checkpoint, names)


def served_names(checkpoint: Checkpoint, modules: Collection[str]) -> set[str]:
    """The same, with the fused layers and banks of experts that the modules are part of."""
    return family_of(checkpoint.config).served_names(modules) | _aliases(checkpoint, set(modules))


def _aliases(checkpoint: Checkpoint, names: set[str]) -> set[str]:
    if not checkpoint.aliases:
        return set()
    units = names | set(filter(None, map(family_of(checkpoint.config).expert_bank, names)))
    aliases = {alias for unit in units for alias in checkpoint.aliases.get(unit, ())}
    # A bank is asked about by its first expert's matrices, which speak for themselves if they are stored.
    stored = {
        name for name in aliases if name in checkpoint.weights or f"{name}.weight" in checkpoint.tensors
    }
    return aliases - stored


def fold(names: Collection[str], others: Collection[str]) -> list[str]:
    """Anchored regular expressions that match all of `names` and none of `others`."""
    chosen, excluded = _by_template(names), _by_template(others)
    patterns = []
    for template in sorted(chosen, key=lambda texts: (*(f"{text}." for text in texts[:-1]), texts[-1])):
        for indices in _fold_indices(chosen[template], excluded.get(template, set()) - chosen[template]):
            ends = (*(rf"\.{index}" for index in indices), "$")
            patterns.append("".join(re.escape(text) + end for text, end in zip(template, ends, strict=True)))
    return patterns


def _by_template(names: Iterable[str]) -> dict[tuple[str, ...], set[tuple[str, ...]]]:
    templates = defaultdict(set)
    for template, indices in map(around_indices, names):
        templates[template].add(indices)
    return templates


def _fold_indices(chosen: set[tuple[str, ...]], excluded: set[tuple[str, ...]]) -> list[tuple[str, ...]]:
    if not excluded:
        return [(r"\d+",) * len(next(iter(chosen)))]
    tails: dict[str, tuple[set[tuple[str, ...]], set[tuple[str, ...]]]] = defaultdict(lambda: (set(), set()))
    for side, entries in enumerate((chosen, excluded)):
        for indices in entries:
            tails[indices[0]][side].add(indices[1:])
    heads = defaultdict(list)
    for head in sorted(tails, key=natural_key):
        for tail in _fold_indices(*tails[head]) if tails[head][0] else ():
            heads[tail].append(head)
    return [
        (group[0] if len(group) == 1 else f"(?:{'|'.join(group)})", *tail) for tail, group in heads.items()
    ]
