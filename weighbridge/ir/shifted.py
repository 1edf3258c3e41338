"""Norms that a format stores with their offset already added."""

from functools import partial

import numpy as np

from weighbridge.ir.dtypes import Array, round_to, to_float
from weighbridge.ir.tensor import Tensor, mapped


class Unshifted(Tensor):
    """A stored norm minus its offset. The sum has rounded away the last bits of a weight near zero."""

    __slots__ = ("offset", "stored")

    def __init__(self, stored: Tensor, offset: int) -> None:
        super().__init__("F32", stored.shape)
        self.stored, self.offset = stored, offset

    @property
    def file(self) -> str | None:
        return self.stored.file

    def read_rows(self, start: int, stop: int) -> Array:
        return _plus(self.stored.dtype, -self.offset, self.stored.read_rows(start, stop))

    def alike(self, other: Tensor) -> Tensor:
        """Another weight of this norm, with only those bits that reach the model's own sum."""
        return Unshifted(shifted(other, self.offset), self.offset)


def shifted(weight: Tensor, offset: int) -> Tensor:
    """What the model multiplies by. transformers makes this sum in float32 too."""
    if isinstance(weight, Unshifted) and (weight.offset, weight.stored.dtype) == (offset, "F32"):
        return weight.stored
    return mapped(weight, "F32", partial(_plus, weight.dtype, offset))


def is_same_sum(norm: Unshifted, other: Tensor) -> bool | None:
    """Whether the model multiplies by the same under both. None: not even to `norm`'s precision."""
    stored, total = norm.stored.read_floats(), shifted(other, norm.offset).read()
    if np.array_equal(stored, total):
        return True
    return False if np.array_equal(stored, to_float(round_to(total, norm.stored.dtype), "F32")) else None


def _plus(dtype: str, offset: int, values: Array) -> Array:
    return to_float(values, dtype) + np.float32(offset)
