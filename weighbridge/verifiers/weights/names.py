"""Both checkpoints' tensors under the same names, where loaders take two spellings for one model."""

import re
from functools import partial

import numpy as np

from weighbridge.families import Family, family_of
from weighbridge.formats.common.naming import dense_matrices
from weighbridge.ir.checkpoint import Checkpoint, text_config
from weighbridge.ir.dtypes import Array
from weighbridge.ir.tensor import Computed, Tensor
from weighbridge.ir.weight import Weight

Items = dict[str, Weight | Tensor]

_COMPUTED_AT_LOAD = re.compile(r"\.(inv_freq|position_ids|masked_bias)$")
_STACKED_GATE_UP = re.compile(r"(.*\bexperts)\.gate_up_proj(\.weight)?")
_EXPERT_LEAVES = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))


def aligned_items(checkpoint: Checkpoint, reference: Checkpoint) -> tuple[Items, Items]:
    """Matrices by module, and all other tensors by their own names."""
    family = family_of(checkpoint.config)
    ours, theirs = _items(checkpoint), _items(reference)
    if ours.keys() == theirs.keys():
        return ours, theirs
    for name in sorted(theirs.keys() - ours.keys()):
        for alias in family.loader_names([name]):
            if name in theirs and alias in ours and alias not in theirs:
                theirs[alias] = theirs.pop(name)
    for side, items, other in ((checkpoint, ours, theirs), (reference, theirs, ours)):
        _unstack_experts(items, other)
        if declared_tie(side) is not False:
            _tie_head(family, items, other)
    for items, other in ((ours, theirs), (theirs, ours)):
        for name in items.keys() - other.keys():
            if _COMPUTED_AT_LOAD.search(name) or _is_zero_bias(name, items[name]):
                del items[name]
    return ours, theirs


def declared_tie(checkpoint: Checkpoint) -> bool | None:
    """Whether the config ties the head to the embedding. Most models that do not say so, do."""
    config = checkpoint.config
    tied = config.get("tie_word_embeddings", text_config(config).get("tie_word_embeddings"))
    return None if tied is None else bool(tied)


def head_of(items: Items) -> str | None:
    return next((name for name in items if name.rpartition(".")[2] == "lm_head"), None)


def embedding_like(family: Family, items: Items, shape: tuple[int, ...]) -> str | None:
    names = [name for name, item in items.items() if item.shape == shape and family.is_embedding(name)]
    return names[0] if len(names) == 1 else None


def _items(checkpoint: Checkpoint) -> Items:
    modules = {f"{module}.weight": module for module in dense_matrices(checkpoint)}
    tensors = {modules.get(name, name): checkpoint.effective_tensor(name) for name in checkpoint.tensors}
    return {**tensors, **checkpoint.weights}


def _tie_head(family: Family, items: Items, other: Items) -> None:
    """A head that is tied to the embedding may be stored, or not."""
    head = head_of(other)
    if head and head not in items and (embedding := embedding_like(family, items, other[head].shape)):
        items[head] = items[embedding]


def _is_zero_bias(name: str, item: Weight | Tensor) -> bool:
    """AutoGPTQ gave every layer a bias, of zeros where the model has none."""
    return name.endswith(".bias") and isinstance(item, Tensor) and not item.read_floats().any()


def _unstack_experts(items: Items, other: Items) -> None:
    """Quantizers split the stacked experts of an original into one module for each matrix."""
    for match in filter(None, map(_STACKED_GATE_UP.fullmatch, sorted(items.keys() - other.keys()))):
        names = match[0], f"{match[1]}.down_proj{match[2] or ''}"
        gate_up, down = (items.get(name) for name in names)
        banks = (match[1], match[1].replace(".mlp.experts", ".block_sparse_moe.experts"))
        spellings = [(bank, leaves) for bank in banks for leaves in _EXPERT_LEAVES]
        spelling = next(
            ((bank, leaves) for bank, leaves in spellings if f"{bank}.0.{leaves[2]}" in other), None
        )
        if spelling is None or not (isinstance(gate_up, Tensor) and isinstance(down, Tensor)):
            continue
        bank, leaves = spelling
        hidden, inner = other[f"{bank}.0.{leaves[2]}"].shape
        count = down.row_count
        transposed = (gate_up.shape, down.shape) == ((count, hidden, 2 * inner), (count, inner, hidden))
        if transposed or (gate_up.shape, down.shape) == ((count, 2 * inner, hidden), (count, hidden, inner)):
            del items[names[0]], items[names[1]]
            parts = ((gate_up, 0, inner), (gate_up, inner, inner), (down, 0, hidden))
            for expert in range(count):
                for leaf, part in zip(leaves, parts, strict=True):
                    items[f"{bank}.{expert}.{leaf}"] = _expert_rows(*part, expert, transposed)


def _expert_rows(stack: Tensor, first: int, rows: int, expert: int, transposed: bool) -> Tensor:
    matrix = stack.slice_rows(expert, expert + 1).reshape(*stack.shape[1:])
    if transposed:
        return Computed(stack.dtype, (rows, matrix.shape[0]), partial(_read_transposed, matrix, first))
    return matrix.slice_rows(first, first + rows)


def _read_transposed(matrix: Tensor, first: int, start: int, stop: int) -> Array:
    return np.ascontiguousarray(matrix.read_columns(first + start, first + stop).T)
