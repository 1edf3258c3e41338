"""Which block type holds a scheme's codes, and a weight as rows of such blocks."""

from collections.abc import Iterable, Iterator

import numpy as np

from weighbridge.ir.dtypes import Array
from weighbridge.ir.scheme import FP4, Scheme
from weighbridge.ir.tensor import Tensor, spans
from weighbridge.ir.weight import Weight
from weighbridge.kernels.codes import read_stream, recode, run_rows, stream_runs
from weighbridge.kernels.fields import fit_width
from weighbridge.kernels.scales import RepeatedCells
from weighbridge.storage.containers.gguf import TENSOR_TYPES

BLOCK = 32
# In each, a type holds whatever those before it hold.
_SIGNED_BITS = {"Q4_0": 4, "Q5_0": 5, "Q8_0": 8}
_AFFINE_BITS = {"Q4_1": 4, "Q5_1": 5}


def block_type(scheme: Scheme) -> str | None:
    """The smallest type for such codes. Subtracting a zero point from them takes one more bit."""
    element = scheme.element
    if element == FP4 and not (scheme.zero or scheme.centered):
        return "NVFP4" if scheme.is_nvfp4 else "MXFP4" if scheme.is_microscaled else None
    if element.kind != "int" or scheme.zero == "float":
        return None
    needed = element.bits + (scheme.zero == "int" and not scheme.is_affine)
    widths = _AFFINE_BITS if scheme.is_affine else _SIGNED_BITS
    return next((name for name, bits in widths.items() if bits >= needed), None)


def common_type(schemes: Iterable[Scheme]) -> str | None:
    """One type for all the experts of a stack."""
    types = set(map(block_type, schemes))
    for widths in (_SIGNED_BITS, _AFFINE_BITS):
        if types <= widths.keys():
            return [name for name in widths if name in types][-1]
    return types.pop() if len(types) == 1 else None


class Encoded(Tensor):
    """U8 `[rows, bytes]`. The weight has a cell for each row, and for a multiple of a block's columns."""

    __slots__ = ("type_name", "weight")

    def __init__(self, weight: Weight, type_name: str) -> None:
        kind, (rows, columns) = TENSOR_TYPES[type_name], weight.shape
        super().__init__("U8", (rows, columns // kind.block_weights * kind.block_bytes))
        self.weight, self.type_name = weight, type_name

    def tiles(self, start: int = 0, stop: int | None = None) -> Iterator[Array]:
        stop, step = self.row_count if stop is None else stop, run_rows(self.weight.codes)
        streams = stream_runs(self.weight.codes, start, stop, step, alone=True)
        for run, stream in zip(spans(start, stop, step), streams, strict=True):
            yield self._blocks(stream, *run)

    def read_rows(self, start: int, stop: int) -> Array:
        return self._blocks(read_stream(self.weight.codes, start, stop), start, stop)

    def _blocks(self, stream: Array, start: int, stop: int) -> Array:
        weight = self.weight
        stream = fit_width(stream, weight.shape[1] * weight.codes.bits // 8)
        rows = np.empty((stop - start, self.shape[1]), np.uint8)
        blocks = rows.reshape(-1, TENSOR_TYPES[self.type_name].block_bytes)
        fill = _fill_floats if weight.scheme.element == FP4 else _fill_integers
        fill(blocks, weight, self.type_name, stream, start, stop)
        return rows


def _fill_floats(blocks: Array, weight: Weight, type_name: str, stream: Array, start: int, stop: int) -> None:
    from weighbridge.kernels.cpu.nibbles import nibble_kernel

    scales = (
        np.ascontiguousarray(weight.scales.read_rows(start, stop)).view(np.uint8).reshape(len(blocks), -1)
    )
    blocks[:, : scales.shape[1]] = scales
    move = nibble_kernel(weight.scheme.cell_columns // 2, True)
    move(stream.reshape(len(blocks), -1), blocks[:, scales.shape[1] :])


def _fill_integers(
    blocks: Array, weight: Weight, type_name: str, stream: Array, start: int, stop: int
) -> None:
    from weighbridge.kernels.cpu import nibbles

    scheme, columns = weight.scheme, weight.shape[1]
    repeats = (scheme.cell_columns or columns) // BLOCK

    def cells(tensor: Tensor) -> Array:
        values = np.ascontiguousarray(tensor.read_rows(start, stop))
        return values.view(f"u{values.itemsize}")

    def by_block(tensor: Tensor) -> Array:
        return cells(tensor).repeat(repeats, axis=1)[:, : columns // BLOCK].reshape(-1, 1)

    if (
        scheme.element.bits == 4
        and not scheme.is_affine
        and weight.scales.shape[1] * repeats * BLOCK == columns
    ):
        if type_name == "Q4_0":
            fewest = weight.scales.cells if isinstance(weight.scales, RepeatedCells) else weight.scales
            nibbles.scaled_blocks(
                stream, cells(fewest).reshape(-1), columns // BLOCK // fewest.shape[1], blocks
            )
            return
        if type_name == "Q5_0" and weight.zeros is not None:
            scales, zeros = (cells(tensor).reshape(-1) for tensor in (weight.scales, weight.zeros))
            nibbles.five_bit_blocks(stream, scales, zeros, repeats, blocks)
            return
    bits = (_SIGNED_BITS | _AFFINE_BITS)[type_name]
    codes = recode(stream, columns, scheme.element.bits, 8, 0) if scheme.element.bits < 8 else stream
    codes = codes.reshape(-1, BLOCK)
    blocks[:, :2].view(np.uint16)[...] = by_block(weight.scales)
    if weight.centers is not None:
        blocks[:, 2:4].view(np.uint16)[...] = by_block(weight.centers)
    else:
        # Q8_0 is signed, and the others count from their midpoint. Bytes wrap around.
        zero = (
            np.full(1, scheme.element.midpoint, np.uint8) if weight.zeros is None else by_block(weight.zeros)
        )
        codes = codes + (np.uint8(0 if bits == 8 else 1 << bits - 1) - zero)
    if bits == 8:
        blocks[:, 2:] = codes
        return
    if bits == 5:
        blocks[:, -20:-16] = np.packbits(codes & 16, axis=1, bitorder="little")
    blocks[:, -16:] = codes[:, :16] & 15 | codes[:, 16:] << 4
