"""Tensors that a model keeps in float32 on purpose, and that were saved in 16 bits."""

from collections.abc import Iterator

import numpy as np

from weighbridge.families import Role, family_of
from weighbridge.ir.checkpoint import Checkpoint
from weighbridge.ir.dtypes import round_to, to_float
from weighbridge.ir.findings import Finding
from weighbridge.ir.tensor import Tensor

_SHORT = ("BF16", "F16")


def check_narrowed(checkpoint: Checkpoint, reference: Checkpoint) -> Iterator[Finding]:
    """A routing bias needs float32 even in a model that is float32 throughout: its values lie close."""
    family, is_short_model = family_of(reference.config), reference.dtype in _SHORT
    for name, original in reference.tensors.items():
        found = checkpoint.tensors.get(name)
        if not (found and found.dtype in _SHORT and original.dtype == "F32") or name in reference.derived:
            continue
        is_routing = len(original.shape) == 1 and Role.ROUTER in map(
            family.role, (name, name.rpartition(".")[0])
        )
        if (is_short_model or is_routing) and (loss := _loss(original, found.dtype)):
            message = "the reference keeps this tensor in float32, and rounding it to 16 bits changed it"
            fix = "Copy it from the reference. A rounded routing bias sends tokens to other experts."
            yield Finding("tensor-narrowed", "warning", message, found.file, name, "F32", loss, fix)


def _loss(original: Tensor, dtype: str) -> str | None:
    for tile in original.in_short_rows().tiles():
        rounded = to_float(round_to(tile, dtype), dtype)
        if not np.array_equal(rounded, tile, equal_nan=True):
            before, after = (len(np.unique(values)) for values in (tile, rounded))
            return (
                f"{dtype}, in which {before:,} distinct values become {after:,}" if after < before else dtype
            )
    return None
