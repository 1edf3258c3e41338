"""Scratch files for new codes, so that memory holds a tile and not the model."""

import hashlib
import os
from dataclasses import dataclass, replace
from pathlib import Path

from weighbridge.ir.dtypes import Array, as_bytes
from weighbridge.ir.tensor import Tensor
from weighbridge.ir.weight import Weight
from weighbridge.storage.containers.stored import StoredTensor
from weighbridge.storage.output.writer import write_at


@dataclass(frozen=True)
class Spool:
    folder: Path

    def allocate(self, name: str, dtype: str, shape: tuple[int, ...]) -> StoredTensor:
        # Tensor names come from the checkpoint, so they must never become paths.
        path = self.folder / hashlib.sha256(name.encode()).hexdigest()[:32]
        path.write_bytes(b"")
        return StoredTensor(dtype, shape, str(path), 0)

    def store(self, name: str, tensor: Tensor) -> StoredTensor:
        stored = self.allocate(name, tensor.dtype, tensor.shape)
        write_rows(stored, 0, tensor.read())
        return stored

    def keep(self, weight: Weight) -> Weight:
        """A weight that was built in memory, with its large tensors moved to files."""
        name, transform = weight.name, weight.input_transform
        if transform is not None and transform.blocks.shape[0] > 1:
            transform = replace(transform, blocks=self.store(f"{name}.transform", transform.blocks))
        return replace(
            weight,
            codes=replace(weight.codes, tensor=self.store(f"{name}.codes", weight.codes.tensor)),
            scales=self.store(f"{name}.scales", weight.scales),
            zeros=weight.zeros and self.store(f"{name}.zeros", weight.zeros),
            input_transform=transform,
        )


def write_rows(tensor: StoredTensor, start: int, values: Array) -> None:
    descriptor = os.open(tensor.path, os.O_WRONLY)
    try:
        write_at(descriptor, start * tensor.row_bytes, as_bytes(values))
    finally:
        os.close(descriptor)
