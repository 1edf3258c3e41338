"""Products with a packed weight on the CPU, in float32."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np

from weighbridge.ir.cores import usable_cores
from weighbridge.ir.dtypes import Array, ceil_div, round_up
from weighbridge.ir.tensor import spans
from weighbridge.kernels.fields import fit_width
from weighbridge.kernels.packed import LONGEST_RUN, Packed, add_residual, transform_blocks

# Past this many tokens, decoding a tile and calling BLAS is faster than the fused product.
LARGEST_FUSED_BATCH = 8
_TILE_WEIGHTS = 1 << 19
# Waking a thread costs about as much as this many weights.
_WEIGHTS_A_THREAD = 1 << 20
_NOTHING = np.zeros(0, np.float32)
_NO_CODEBOOK = np.zeros(8, np.float32)


class CpuKernel:
    """The native kernel, bound to one weight. Each element of Q is rounded to `dtype` before it is used."""

    def __init__(self, packed: Packed, dtype: str = "F32") -> None:
        from weighbridge.kernels.cpu.forward import ABSENT, BYTES, TABULATED, forward_kernel
        from weighbridge.kernels.cpu.lanes import DENSE_KINDS

        geometry, arrays = packed.geometry, packed.arrays
        # The kernel reads these arrays by address, so this reference must last as long as it does.
        self.packed = packed
        self._width = round_up(geometry.columns, 8)
        indexed = geometry.run == 1
        self._kernel = forward_kernel(geometry.element, dtype, indexed, geometry.center_dtype is not None)
        kinds: dict[str | None, int] = {None: ABSENT, "U8": BYTES}
        kinds.update(DENSE_KINDS.items())
        layout = [
            *(arrays.get(name, _NOTHING).ctypes.data for name in ("codes", "scales", "zeros", "centers")),
            kinds.get(geometry.scale_dtype, TABULATED),
            kinds[geometry.zero_dtype],
            kinds[geometry.center_dtype],
            geometry.row_bytes,
            geometry.cell_rows,
            geometry.cells_per_row,
            (LONGEST_RUN if indexed else geometry.run) // 8,
            bool(geometry.divides),
        ]
        self._arguments = (
            np.array(layout, np.int64),
            arrays["cell_of_run"],
            arrays.get("factors", _NOTHING),
            arrays.get("scale_values", _NOTHING),
            arrays.get("codebook", _NO_CODEBOOK),
        )

    def dequantize(self, start: int, stop: int) -> Array:
        """Rows `start` to `stop` of Q."""
        if not 0 <= start <= stop <= self.packed.geometry.rows:
            raise ValueError(f"rows {start}:{stop} are outside the {self.packed.geometry.rows} of the weight")
        target = np.empty((stop - start, self._width), np.float32)
        self._kernel(*self._arguments, target[:0], target, start, stop)
        return target[:, : self.packed.geometry.columns]

    def multiply(
        self, inputs: Array, threads: int = 1, matmul: Callable[[Array, Array], Array] = np.matmul
    ) -> Array:
        """`inputs` times the transpose of Q. A caller with its own BLAS threads passes its `matmul`."""
        rows, columns = self.packed.geometry.rows, self.packed.geometry.columns
        if inputs.shape[1:] != (columns,) or inputs.dtype != np.float32:
            raise ValueError(f"expected float32 rows of {columns} inputs, not {inputs.dtype} {inputs.shape}")
        outputs = np.empty((len(inputs), rows), np.float32)
        if len(inputs) > LARGEST_FUSED_BATCH:
            for start, stop in spans(0, rows, max(_TILE_WEIGHTS // columns, 128)):
                outputs[:, start:stop] = matmul(inputs, self.dequantize(start, stop).T)
        elif len(inputs):
            arguments = (*self._arguments, fit_width(inputs, self._width), outputs)
            threads = max(min(threads, rows * columns // _WEIGHTS_A_THREAD), 1)
            own, *others = spans(0, rows, ceil_div(rows, threads))
            pending = [_pool(os.getpid()).submit(self._kernel, *arguments, *span) for span in others]
            self._kernel(*arguments, *own)
            for future in pending:
                future.result()
        return outputs

    def forward(self, inputs: Array, bias: Array | None = None) -> Array:
        """`inputs` times the transpose of W. A bias is added before the output transform."""
        packed = self.packed
        rotated = transform_blocks(packed, "input", fit_width(inputs, packed.geometry.columns))
        products = self.multiply(rotated)
        outputs = transform_blocks(packed, "output", products if bias is None else products + bias)
        return np.asarray(add_residual(packed, inputs, outputs))


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One for each process, since threads do not survive a fork."""
    return ThreadPoolExecutor(usable_cores())
