"""A weight's stored tensors, a band of rows at a time, and where each code lies in them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from weighbridge.ir.dtypes import Array, ceil_div, round_up, to_float
from weighbridge.ir.findings import WeighbridgeError
from weighbridge.ir.reference import decode_stored, levels
from weighbridge.ir.tensor import Tensor, spans
from weighbridge.ir.weight import Codes, Packing, Weight

_INTERLEAVED_SHIFTS = (0, 16, 4, 20, 8, 24, 12, 28)
# How many rows of each layer are also decoded by `ir.reference`.
WITNESSED_ROWS = 2


@dataclass(frozen=True, slots=True)
class Layout:
    """A line is a run of little-endian integers of `size` bytes, each with `count` codes of a row.

    Code i of an integer is `((integer >> (shift + i * bits)) + offset) % 2**bits`. A line holds one row
    for each of `shifts`.
    """

    bits: int
    size: int
    count: int
    offset: int = 0
    shifts: tuple[int, ...] = (0,)

    @staticmethod
    def of(codes: Codes) -> "Layout":
        bits = codes.bits
        match codes.packing:
            case Packing.STREAM | Packing.COLUMN_STREAM:
                return Layout(bits, bits // math.gcd(bits, 8), 8 // math.gcd(bits, 8))
            case Packing.PADDED_WORDS:
                return Layout(bits, 4, 32 // bits)
            case Packing.SIGNED_BYTES:
                return Layout(bits, 1, 1, offset=1 << (bits - 1))
            case Packing.INTERLEAVED:
                return Layout(bits, 4, 1, shifts=_INTERLEAVED_SHIFTS)

    def line_bytes(self, columns: int) -> int:
        return ceil_div(columns, self.count) * self.size


@dataclass(frozen=True, slots=True)
class Band:
    """Rows `start` to `stop`. The cells are float64, and `cell_row` gives each row's place in them."""

    start: int
    stop: int
    # Bytes, or 32-bit words that are not contiguous. The last integer of a line may be cut short.
    lines: Array
    cell_row: Array
    scales: Array
    zeros: Array | None
    centers: Array | None
    # The global scale of each row.
    factors: Array | None


def read_bands(weight: Weight, weights_a_band: int) -> Iterator[Band]:
    rows, scheme = weight.shape[0], weight.scheme
    factors = None
    if weight.global_scale is not None:
        factors = np.resize(weight.global_scale.values.read_floats(np.float64), rows)
    for start, stop in spans(0, rows, round_up(ceil_div(weights_a_band, weight.codes.columns), 8)):
        cell_row = np.arange(start, stop) // (scheme.cell_rows or rows)
        scales = _read_cells(weight.scales, cell_row)
        zeros = None if weight.zeros is None else _read_cells(weight.zeros, cell_row)
        centers = None if weight.centers is None else _read_cells(weight.centers, cell_row)
        if zeros is None and scheme.element.kind == "int":
            zeros = np.full_like(scales, scheme.element.midpoint)
        lines = _read_lines(weight.codes, start, stop)
        own_factors = None if factors is None else factors[start:stop]
        yield Band(start, stop, lines, cell_row - cell_row[0], scales, zeros, centers, own_factors)


def level_table(weight: Weight) -> Array | None:
    """What each code stands for. An integer stands for itself."""
    if weight.codebook is not None:
        return weight.codebook.read_floats(np.float64)
    return None if weight.scheme.element.kind == "int" else levels(weight.scheme.element)


def cell_of_column(weight: Weight) -> Array:
    if weight.group_index is None:
        return np.arange(weight.used_columns) // (weight.scheme.cell_columns or weight.codes.columns)
    cells = weight.group_index.read().astype(np.int64)
    if len(cells) != weight.used_columns or cells.min() < 0 or cells.max() >= weight.scales.shape[1]:
        raise ValueError(f"{weight.name}: g_idx does not give each column a scale")
    return cells


def witness(weight: Weight, last_rows: Array) -> None:
    """Holds the last rows that a fast decoder gave to the plain decoder, on this machine and this layer."""
    rows = weight.shape[0]
    wanted = decode_stored(weight, rows - len(last_rows), rows)[:, : weight.used_columns]
    if not np.array_equal(last_rows, wanted, equal_nan=True):
        raise WeighbridgeError(
            f"{weight.name}: the forward check's two reference decoders disagree. "
            "That is a fault in Weighbridge or in this machine, and says nothing of the checkpoint."
        )


def _read_lines(codes: Codes, start: int, stop: int) -> Array:
    if codes.packing is Packing.COLUMN_STREAM:
        return codes.tensor.read_columns(start, stop).view(np.int32).T
    if codes.packing is Packing.INTERLEAVED:
        return codes.tensor.read_columns(start // 8, stop // 8).view(np.int32).T
    return np.ascontiguousarray(codes.tensor.read_rows(start, stop)).view(np.uint8)


def _read_cells(cells: Tensor, cell_row: Array) -> Array:
    stored = cells.read_rows(int(cell_row[0]), int(cell_row[-1]) + 1)
    return np.require(to_float(stored, cells.dtype, np.float64), requirements=["C", "W"])
