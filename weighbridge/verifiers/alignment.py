"""Both checkpoints' tensors under the same names, where loaders take two spellings for one model."""

import re
from collections.abc import Collection
from dataclasses import replace

from weighbridge.families import Family, family_of
from weighbridge.families.experts import ExpertLayout, expert_layout
from weighbridge.formats.common.experts import EXPERT_MEMBER, split_like
from weighbridge.formats.common.naming import dense_matrices
from weighbridge.formats.common.stacked_codes import with_members_apart
from weighbridge.ir.checkpoint import Checkpoint
from weighbridge.ir.rearranged import transposed
from weighbridge.ir.tensor import Tensor
from weighbridge.ir.weight import Weight
from weighbridge.kernels.decode import Decoded

Item = Weight | Tensor
Items = dict[str, Item]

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
    if ours.keys() != theirs.keys():
        ours, theirs = (_items(with_members_apart(side), headers_only) for side in sides)
        names = checkpoint.tensors.keys() | reference.tensors.keys()
        _respell(family, expert_layout(sides[0].config), ours, theirs, names)
        for side, items, other in ((sides[0], ours, theirs), (sides[1], theirs, ours)):
            # A model of unknown type is taken to tie its head unless it says otherwise, as most do.
            if family_of(side.config).ties_head is not False:
                _tie_head(family, items, other)
        for items, other in ((ours, theirs), (theirs, ours)):
            for name in items.keys() - other.keys():
                if _COMPUTED_AT_LOAD.search(name) or (not headers_only and _is_zero_bias(name, items[name])):
                    del items[name]
    if any(weight.transposed for side in sides for weight in side.weights.values()):
        for name in ours.keys() & theirs.keys():
            ours[name], theirs[name] = same_way_round(ours[name], theirs[name])
    return ours, theirs


def by_tensor_name(items: Items, checkpoint: Checkpoint, reference: Checkpoint) -> Items:
    """Under the names of a dense save, in which a matrix is `<module>.weight`."""
    plain = checkpoint.tensors.keys() | reference.tensors.keys()
    return {
        f"{name}.weight" if len(item.shape) == 2 and name not in plain else name: item
        for name, item in items.items()
    }


def same_way_round(first: Item, second: Item) -> tuple[Item, Item]:
    """Where only one holds the transpose of the model's tensor, the other is transposed too."""
    flags = [isinstance(item, Weight) and bool(item.transposed) for item in (first, second)]
    if flags[0] == flags[1] or len(first.shape) != 2 or len(second.shape) != 2:
        return first, second
    other = second if flags[0] else first
    turned = transposed(Decoded(other) if isinstance(other, Weight) else other)
    return (first, turned) if flags[0] else (turned, second)


def _loaded_name(family: Family, layout: ExpertLayout, tensor_name: str) -> str:
    """An expert that was cut from a stack goes where the stack does, whose block may be renamed with it."""
    if layout.saved and (match := EXPERT_MEMBER.fullmatch(tensor_name)):
        bank = family.loaded_name(f"{match[1]}.{layout.saved[-1].name}").rpartition(".")[0]
        if bank.endswith(".experts"):
            return f"{bank}.{match[2]}.{match[3]}.weight"
    return family.loaded_name(tensor_name)


def _respell(
    family: Family, layout: ExpertLayout, ours: Items, theirs: Items, tensor_names: Collection[str]
) -> None:
    """Gives `theirs` our name for whatever transformers loads into the same parameter."""

    def spellings(name: str) -> set[str]:
        if family.entry.architecture:
            return {_loaded_name(family, layout, name if name in tensor_names else f"{name}.weight")}
        module, dot, part = name.rpartition(".")
        return family.loader_names([name]) | {own + dot + part for own in family.loader_names([module])}

    unpaired = {
        spelling: name for name in sorted(ours.keys() - theirs.keys()) for spelling in spellings(name)
    }
    for name in sorted(theirs.keys() - ours.keys()):
        twin = next(filter(None, map(unpaired.get, sorted(spellings(name)))), None)
        if twin is not None and twin not in theirs:
            theirs[twin] = theirs.pop(name)


def head_of(family: Family, items: Items) -> str | None:
    return next((name for name, item in items.items() if len(item.shape) == 2 and family.is_head(name)), None)


def embedding_like(family: Family, items: Items, head: Item) -> str | None:
    """The embedding that this head could be tied to."""
    names = [
        name for name, item in items.items() if _dense_shape(item) == head.shape and family.is_embedding(name)
    ]
    names = list(filter(family.is_token_embedding, names)) or names
    return names[0] if len(names) == 1 else None


def _dense_shape(item: Item) -> tuple[int, ...]:
    return item.dense_shape if isinstance(item, Weight) else item.shape


def _items(checkpoint: Checkpoint, headers_only: bool) -> Items:
    modules = {f"{module}.weight": module for module in dense_matrices(checkpoint)}
    acting = checkpoint.tensors.__getitem__ if headers_only else checkpoint.effective_tensor
    tensors = {modules.get(name, name): acting(name) for name in checkpoint.tensors}
    return {**tensors, **checkpoint.weights}


def _tie_head(family: Family, items: Items, other: Items) -> None:
    """A head that is tied to the embedding may be stored, or not."""
    head = head_of(family, other)
    if head and head not in items and (embedding := embedding_like(family, items, other[head])):
        items[head] = items[embedding]


def _is_zero_bias(name: str, item: Item) -> bool:
    """AutoGPTQ gave every layer a bias, of zeros where the model has none."""
    return name.endswith(".bias") and isinstance(item, Tensor) and not item.read_floats().any()
