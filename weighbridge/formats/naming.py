"""Naming sets of modules in the configs that we write: exactly, and in few words."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable

from weighbridge.ir.checkpoint import Checkpoint
from weighbridge.ir.dtypes import DENSE_FLOATS
from weighbridge.ir.modules import expert_bank, fused_name, is_embedding, natural_key

HEAD = "lm_head"
_INDEX = re.compile(r"(?<=\.)(\d+)(?=\.|$)")
# Loaders rename some modules as they load, and match the config against their own names.
_RENAMES = (
    (re.compile(r"^language_model\.model\."), "model.language_model."),
    (re.compile(r"^model\.language_model\."), "language_model.model."),
    (re.compile(r"^language_model\.lm_head$"), HEAD),
    (re.compile(r"^(?=visual\.|vision_|audio_tower\.|multi_modal_projector\.)"), "model."),
    (re.compile(r"^model\.(?=visual\.|vision_|audio_tower\.|multi_modal_projector\.)"), ""),
    (re.compile(r"\.block_sparse_moe\.gate$"), ".mlp.gate"),
)


def dense_matrices(checkpoint: Checkpoint) -> list[str]:
    """The modules whose weight is a dense matrix."""
    return [
        name.removesuffix(".weight")
        for name, tensor in checkpoint.tensors.items()
        if name.endswith(".weight") and len(tensor.shape) == 2 and tensor.dtype in DENSE_FLOATS
    ]


def unquantized_linears(checkpoint: Checkpoint) -> list[str]:
    """Every module that a loader might take for a quantized Linear, and must not."""
    modules = {module for module in dense_matrices(checkpoint) if not is_embedding(module)}
    for name, tensor in checkpoint.tensors.items():
        if len(tensor.shape) == 3 and (stacked := re.match(r"(.*\.experts)\.[a-z_]", name)):
            modules.add(stacked[1])
    # A head that is tied to the embedding has no tensor, but it is a Linear all the same.
    if not any(module.endswith(HEAD) for module in checkpoint.weights):
        modules.add(HEAD)
    return sorted(modules, key=natural_key)


def with_loader_names(modules: Iterable[str]) -> set[str]:
    names = set(modules)
    return names | {pattern.sub(new, name) for name in names for pattern, new in _RENAMES}


def with_served_names(modules: Iterable[str]) -> set[str]:
    """The modules, and the fused matrices and expert banks under which servers look them up."""
    names = set(modules)
    return with_loader_names(
        names | {unit for name in names for unit in (fused_name(name), expert_bank(name)) if unit}
    )


def fold(names: Collection[str], others: Collection[str]) -> list[str]:
    """Anchored regular expressions that match all of `names` and none of `others`."""
    chosen, excluded = _by_template(names), _by_template(others)
    patterns = []
    for template in sorted(chosen):
        for indices in _fold_indices(chosen[template], excluded.get(template, set()) - chosen[template]):
            parts = (re.escape(text) + index for text, index in zip(template, (*indices, "$"), strict=True))
            patterns.append("".join(parts))
    return patterns


def _by_template(names: Iterable[str]) -> dict[tuple[str, ...], set[tuple[str, ...]]]:
    """`model.layers.3.mlp` is the template (`model.layers.`, `.mlp`) at the indices (3,)."""
    templates = defaultdict(set)
    for name in names:
        parts = _INDEX.split(name)
        templates[tuple(parts[::2])].add(tuple(parts[1::2]))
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
