"""The native CPU kernel as a candidate. It needs no torch."""

from collections.abc import Iterator

import numpy as np

from weighbridge.ir.dtypes import Array
from weighbridge.ir.tensor import spans
from weighbridge.ir.weight import Weight
from weighbridge.kernels.forward import LARGEST_FUSED_BATCH, CpuKernel
from weighbridge.kernels.packed import pack_weight
from weighbridge.verifiers.forward.layer_errors import Candidate
from weighbridge.verifiers.forward.reference.with_numba import count_apart, decode_tiles

_TILE_WEIGHTS = 1 << 18


class CpuCandidate(Candidate):
    dtype = "F32"
    # One size for each of the kernel's three paths.
    batches = (1, 4, LARGEST_FUSED_BATCH + 4)

    def __init__(self, weight: Weight, bias: Array | None) -> None:
        super().__init__(weight, bias)
        self._kernel = CpuKernel(pack_weight(weight))

    def place(self, values: Array) -> Array:
        return values.astype(np.float64, copy=False)

    def zeros(self, rows: int, columns: int) -> Array:
        return np.zeros((rows, columns))

    def nearest(self, values: Array) -> Array:
        return values.astype(np.float32)

    def forward(self, inputs: Array, batch: int) -> Array:
        rows = inputs.astype(np.float32)
        return np.concatenate(
            [self._kernel.forward(rows[start:stop], self.bias) for start, stop in spans(0, len(rows), batch)]
        )

    def read_back(self, start: int, stop: int) -> Iterator[Array]:
        yield self._kernel.dequantize(start, stop)

    def reference(self) -> Iterator[tuple[int, Array]]:
        return decode_tiles(self.weight, _TILE_WEIGHTS)

    def all_within(self, exact: Array, start: int, relative: float, absolute: float) -> bool:
        found = np.ascontiguousarray(self._kernel.dequantize(start, start + len(exact)))
        return not count_apart(found, exact, relative, absolute)
