"""The plain tensors that mlx-lm stores otherwise than transformers: shifted norms and turned convolutions."""

from collections.abc import Mapping

from weighbridge.families import Family
from weighbridge.families.mlx import MlxEntry
from weighbridge.ir.dtypes import DENSE_FLOATS
from weighbridge.ir.tensor import Tensor

_CONVOLUTION = ".conv1d.weight"


def norm_shift(entry: MlxEntry, family: Family, name: str, tensor: Tensor) -> int:
    """What is added to this tensor in a folder that is shifted. `name` is the Hugging Face one."""
    is_norm = entry.shifted_when and len(tensor.shape) == 1 and tensor.dtype in DENSE_FLOATS
    return (family.norm_offset(name) or 0) if is_norm and not entry.is_skipped(name) else 0


def turned(entry: MlxEntry, name: str, tensor: Tensor) -> Tensor:
    """A convolution with its axis of length 1 moved to the other side. Any other tensor, as it is."""
    if entry.shifted_when and _is_convolution(name, tensor) and not entry.is_skipped(name):
        return tensor.reshape(tensor.shape[0], tensor.shape[2], tensor.shape[1])
    return tensor


def is_shifted(entry: MlxEntry, stored: Mapping[str, Tensor]) -> bool:
    """As the loader concludes it, which makes these changes itself to any other folder."""
    if entry.shifted_when == "stacked":
        return not any(entry.stack_of(name.removesuffix(".weight")) for name in stored)
    convolutions = (tensor for name, tensor in stored.items() if _is_convolution(name, tensor))
    return entry.shifted_when is not None and all(tensor.shape[2] == 1 for tensor in convolutions)


def _is_convolution(name: str, tensor: Tensor) -> bool:
    return name.endswith(_CONVOLUTION) and len(tensor.shape) == 3 and 1 in tensor.shape[1:]
