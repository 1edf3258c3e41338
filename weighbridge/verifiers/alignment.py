"""Both checkpoints' tensors under the same names, where loaders take two spellings for one model."""

import re
from dataclasses import replace

from weighbridge.families import Family, family_of
from weighbridge.formats.common.experts import split_like
from weighbridge.formats.common.naming import dense_matrices
from weighbridge.formats.common.stacked_codes import with_members_apart
from weighbridge.ir.checkpoint import Checkpoint, text_config
from weighbridge.ir.tensor import Tensor
from weighbridge.ir.weight import Weight

Items = dict[str, Weight | Tensor]

_COMPUTED_AT_LOAD = re.compile(r"\.(inv_freq|position_ids|masked_bias)$")


def aligned_items(
    checkpoint: Checkpoint, reference: Checkpoint, headers_only: bool = False
) -> tuple[Items, Items]:
    """Matrices by module, and all other tensors by their own names."""
    family = family_of(checkpoint.config or reference.config)
    # A file without a config is taken for a model of the other's type.
    sides = (
        replace(checkpoint, config=checkpoint.config or reference.config),
        replace(reference, config=reference.config or checkpoint.config),
    )
    sides = split_like(*sides), split_like(*sides[::-1])
    ours, theirs = (_items(side, headers_only) for side in sides)
    if ours.keys() == theirs.keys():
        return ours, theirs
    ours, theirs = (_items(with_members_apart(side), headers_only) for side in sides)
    for name in sorted(theirs.keys() - ours.keys()):
        module, dot, part = name.rpartition(".")
        aliases = family.loader_names([name]) | {own + dot + part for own in family.loader_names([module])}
        for alias in sorted(aliases):
            if name in theirs and alias in ours and alias not in theirs:
                theirs[alias] = theirs.pop(name)
    for name in sorted(ours.keys() - theirs.keys()):
        for alias in sorted(family.loader_names([name])):
            if name not in theirs and alias in theirs and alias not in ours:
                theirs[name] = theirs.pop(alias)
    for side, items, other in ((sides[0], ours, theirs), (sides[1], theirs, ours)):
        if _may_tie(side):
            _tie_head(family, items, other)
    for items, other in ((ours, theirs), (theirs, ours)):
        for name in items.keys() - other.keys():
            if _COMPUTED_AT_LOAD.search(name) or (not headers_only and _is_zero_bias(name, items[name])):
                del items[name]
    return ours, theirs


def _may_tie(checkpoint: Checkpoint) -> bool:
    """A model of unknown type is taken to tie its head unless it says otherwise, as most do."""
    family, config = family_of(checkpoint.config), checkpoint.config
    is_said = any("tie_word_embeddings" in section for section in (config, text_config(config)))
    return family.ties_head or not (family.is_known or is_said)


def head_of(items: Items) -> str | None:
    return next((name for name in items if name.rpartition(".")[2] == "lm_head"), None)


def embedding_like(family: Family, items: Items, shape: tuple[int, ...]) -> str | None:
    names = [name for name, item in items.items() if item.shape == shape and family.is_embedding(name)]
    return names[0] if len(names) == 1 else None


def _items(checkpoint: Checkpoint, headers_only: bool) -> Items:
    modules = {f"{module}.weight": module for module in dense_matrices(checkpoint)}
    acting = checkpoint.tensors.__getitem__ if headers_only else checkpoint.effective_tensor
    tensors = {modules.get(name, name): acting(name) for name in checkpoint.tensors}
    return {**tensors, **checkpoint.weights}


def _tie_head(family: Family, items: Items, other: Items) -> None:
    """A head that is tied to the embedding may be stored, or not."""
    head = head_of(other)
    if head and head not in items and (embedding := embedding_like(family, items, other[head].shape)):
        items[head] = items[embedding]


def _is_zero_bias(name: str, item: Weight | Tensor) -> bool:
    """AutoGPTQ gave every layer a bias, of zeros where the model has none."""
    return name.endswith(".bias") and isinstance(item, Tensor) and not item.read_floats().any()
