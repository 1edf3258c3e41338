"""Block-diagonal transforms on either side of a quantized matrix."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from weighbridge.ir.dtypes import Array
from weighbridge.ir.scheme import TransformKind
from weighbridge.ir.tensor import InMemory, Tensor


@dataclass(frozen=True, slots=True)
class Transform:
    """Block b is `blocks[b] * gain`; a stack of one matrix serves every block.

    On the input side `W[:, b] = Q[:, b] @ block`, and on the output side `W[b, :] = block @ Q[b, :]`.
    """

    kind: TransformKind
    blocks: Tensor
    gain: float = 1.0

    @property
    def size(self) -> int:
        return self.kind.size

    def matrices(self) -> Array:
        return self.blocks.read_floats(np.float64) * self.gain

    def hadamard_gain(self) -> float:
        """The magnitude of a Hadamard matrix's entries, which a 16-bit copy holds only roughly."""
        return abs(float(self.matrices()[0, 0, 0]))


@cache
def sylvester(size: int) -> Array:
    """The Sylvester Hadamard matrix of +1 and -1. `size` is a power of two."""
    index = np.arange(size)
    return np.where(np.bitwise_count(index[:, None] & index) & 1, np.int8(-1), np.int8(1))


@cache
def hadamard(size: int, gain: float | None = None) -> Transform:
    blocks = InMemory("I8", sylvester(size)[None])
    return Transform(TransformKind("hadamard", size), blocks, size**-0.5 if gain is None else gain)


def classify(blocks: Tensor, gain: float = 1.0) -> Transform | None:
    """The transform that a `[blocks, size, size]` stack holds, or None for the identity."""
    size = blocks.shape[-1]
    values = blocks.read_floats(np.float64) * gain
    first = values[0]
    if not (values == first).all():
        return Transform(TransformKind("diagonal" if size == 1 else "per-block", size), blocks, gain)
    if np.array_equal(first, np.eye(size)):
        return None
    if size == 1:
        return Transform(TransformKind("diagonal", 1), blocks, gain)
    magnitude = abs(first[0, 0])
    deviation = abs(magnitude * size**0.5 - 1)
    if size & (size - 1) == 0 and deviation < 2**-7 and np.array_equal(first, sylvester(size) * magnitude):
        return hadamard(size, None if deviation < 1e-12 else float(magnitude))
    is_signs = deviation < 1e-12 and bool((np.abs(first) == magnitude).all())
    return Transform(TransformKind("signs" if is_signs else "shared", size), blocks.slice_rows(0, 1), gain)
