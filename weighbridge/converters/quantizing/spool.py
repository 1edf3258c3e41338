"""Scratch files for new codes that are dear to compute, so that memory holds a tile and not the model."""

import hashlib
from dataclasses import dataclass, replace
from pathlib import Path

from weighbridge.ir.dtypes import as_bytes
from weighbridge.ir.tensor import Tensor
from weighbridge.ir.weight import Weight
from weighbridge.storage.containers.stored import StoredTensor


@dataclass(frozen=True)
class Spool:
    folder: Path

    def store(self, name: str, tensor: Tensor) -> StoredTensor:
        # Tensor names come from the checkpoint, so they must never become paths.
        path = self.folder / hashlib.sha256(name.encode()).hexdigest()[:32]
        with path.open("wb") as file:
            file.writelines(as_bytes(tile).data for tile in tensor.tiles())
        return StoredTensor(tensor.dtype, tensor.shape, str(path), 0)

    def keep(self, weight: Weight) -> Weight:
        """A weight with its large tensors moved to files."""
        name, transform = weight.name, weight.input_transform
        if transform is not None and transform.blocks.shape[0] > 1:
            transform = replace(transform, blocks=self.store(f"{name}.transform", transform.blocks))
        return replace(
            weight,
            codes=replace(weight.codes, tensor=self.store(f"{name}.codes", weight.codes.tensor)),
            scales=self.store(f"{name}.scales", weight.scales),
            zeros=weight.zeros and self.store(f"{name}.zeros", weight.zeros),
            centers=weight.centers and self.store(f"{name}.centers", weight.centers),
            input_transform=transform,
        )
