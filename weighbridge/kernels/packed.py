"""A weight in memory, still packed, in the one layout that the CPU and Triton kernels compute from."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from weighbridge.ir.dtypes import CONFIG_NAMES, Array, ceil_div, round_up, to_float
from weighbridge.ir.scheme import Element
from weighbridge.ir.tensor import Tensor, spans
from weighbridge.ir.transform import Transform, sylvester
from weighbridge.ir.weight import Weight
from weighbridge.kernels.codes import band_rows, read_stream
from weighbridge.kernels.decode import read_group_index

# A NumPy array or a torch tensor. What is done to one here works on both.
Matrix = Any

LONGEST_RUN = 128
# Kernels load whole vectors, so every array that they read by address ends in this many spare items.
_SPARE = 16
_LARGEST_HADAMARD_FACTOR = 128


@dataclass(frozen=True, slots=True)
class Geometry:
    """What a kernel needs to know about Q, apart from the arrays."""

    element: Element
    rows: int
    # The columns of Q that reach W, and the columns of W.
    columns: int
    in_features: int
    row_bytes: int
    cell_rows: int
    cell_columns: int
    cells_per_row: int
    # Each aligned run of this many columns lies in one cell. It is 1, or a power of two from 8.
    run: int
    scale_dtype: str
    zero_dtype: str | None
    center_dtype: str | None
    # Whether `factors` are divisors. None where the weight has no global scale.
    divides: bool | None


@dataclass(frozen=True, slots=True)
class Packed:
    """`arrays` holds, by name:

    codes                    `row_bytes` of bit stream for each row, flat
    scales, zeros, centers   the cells in their stored dtype, flat, seen as integers of that width
    cell_of_run              int32
    factors                  the global scale, float32, one for each row
    codebook, scale_values   float32: what each code, and each byte of a one-byte scale, stands for
    input_blocks, ...        float32: the transforms (see `transform_blocks`) and the residual
    """

    geometry: Geometry
    arrays: dict[str, Matrix]

    def moved(self, move: Callable[[Matrix], Matrix]) -> "Packed":
        return Packed(self.geometry, {name: move(array) for name, array in self.arrays.items()})


def pack_weight(weight: Weight) -> Packed:
    scheme, rows, columns = weight.scheme, weight.shape[0], weight.used_columns
    row_bytes = round_up(ceil_div(columns, 8) * scheme.element.bits, 16)
    arrays = {"codes": _read_codes(weight, row_bytes)}
    dtypes = {}
    for name, cells in (("scales", weight.scales), ("zeros", weight.zeros), ("centers", weight.centers)):
        if cells is not None:
            dtypes[name], arrays[name] = _read_cells(cells, is_scale=name == "scales")
    if dtypes["scales"].startswith("F8_"):
        arrays["scale_values"] = to_float(np.arange(256, dtype=np.uint8), dtypes["scales"])
    if weight.codebook is not None:
        arrays["codebook"] = np.pad(weight.codebook.read_floats(), (0, _SPARE))
    if weight.global_scale is not None:
        arrays["factors"] = np.broadcast_to(weight.global_scale.values.read_floats(), rows).copy()
    cell_columns = scheme.cell_columns or round_up(columns, LONGEST_RUN)
    run = 1 if scheme.reordered or cell_columns % 8 else math.gcd(cell_columns, LONGEST_RUN)
    cell_of_run = read_group_index(weight)
    if cell_of_run is None:
        cell_of_run = np.arange(0, columns, run) // cell_columns
    arrays["cell_of_run"] = np.pad(cell_of_run.astype(np.int32), (0, _SPARE))
    geometry = Geometry(
        scheme.element,
        rows,
        columns,
        weight.shape[1],
        row_bytes,
        scheme.cell_rows or rows,
        cell_columns,
        weight.scales.shape[1],
        run,
        dtypes["scales"],
        dtypes.get("zeros"),
        dtypes.get("centers"),
        None if weight.global_scale is None else weight.global_scale.divides,
    )
    arrays |= _transform_arrays("input", weight.input_transform)
    arrays |= _transform_arrays("output", weight.output_transform)
    if weight.residual is not None:
        arrays["residual_left"], arrays["residual_right"] = (
            part.read_floats().copy() for part in weight.residual
        )
    return Packed(geometry, arrays)


def transform_blocks(packed: Packed, side: str, values: Matrix, transposed: bool = True) -> Matrix:
    """Float32 rows times the transpose of T_in or T_out, which is how a transform acts on activations.

    A large Hadamard matrix is held as its two Kronecker factors, so that no layer stores it whole.
    """
    blocks = packed.arrays.get(f"{side}_blocks")
    if blocks is None:
        return values
    count, size = blocks.shape[:2]
    blocks = blocks.swapaxes(1, 2) if transposed else blocks
    if size == 1:
        return values * blocks[:, 0, 0]
    if count > 1:
        result = (values.reshape(-1, count, size).swapaxes(0, 1) @ blocks).swapaxes(0, 1)
    else:
        result = values.reshape(-1, size) @ blocks[0]
    if (outer := packed.arrays.get(f"{side}_outer")) is not None:
        result = outer @ result.reshape(-1, len(outer), size)
    return result.reshape(values.shape)


def add_residual(packed: Packed, inputs: Matrix, outputs: Matrix) -> Matrix:
    if "residual_left" not in packed.arrays:
        return outputs
    return outputs + inputs @ packed.arrays["residual_right"].T @ packed.arrays["residual_left"].T


def _read_codes(weight: Weight, row_bytes: int) -> Array:
    flat = np.zeros(weight.shape[0] * row_bytes + _SPARE, np.uint8)
    rows = flat[:-_SPARE].reshape(-1, row_bytes)
    used = ceil_div(weight.used_columns * weight.codes.bits, 8)
    for start, stop in spans(0, len(rows), band_rows(weight.codes)):
        rows[start:stop, :used] = read_stream(weight.codes, start, stop)[:, :used]
    return flat


def _read_cells(cells: Tensor, is_scale: bool) -> tuple[str, Array]:
    kept = cells.dtype in CONFIG_NAMES or (cells.dtype.startswith("F8_") if is_scale else cells.dtype == "U8")
    values = np.ascontiguousarray(cells.read() if kept else cells.read_floats()).reshape(-1)
    flat = np.zeros(values.size + _SPARE, {1: np.uint8, 2: np.int16, 4: np.int32}[values.itemsize])
    flat[:-_SPARE] = values.view(flat.dtype)
    return cells.dtype if kept else "F32", flat


def _transform_arrays(side: str, transform: Transform | None) -> dict[str, Array]:
    if transform is None:
        return {}
    if transform.kind.name != "hadamard" or transform.size <= _LARGEST_HADAMARD_FACTOR:
        return {f"{side}_blocks": transform.matrices().astype(np.float32)}
    inner = sylvester(_LARGEST_HADAMARD_FACTOR)[None] * transform.hadamard_gain()
    outer = sylvester(transform.size // _LARGEST_HADAMARD_FACTOR)
    return {f"{side}_blocks": inner.astype(np.float32), f"{side}_outer": outer.astype(np.float32)}
