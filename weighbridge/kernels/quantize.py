"""Round to nearest, for a whole matrix, a tile of rows at a time."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from weighbridge.ir.dtypes import Array, ceil_div, round_to, round_up, to_float
from weighbridge.ir.findings import CheckpointError, damaged
from weighbridge.ir.scheme import WHOLE, Scheme
from weighbridge.ir.tensor import Tensor, spans
from weighbridge.ir.transform import Transform
from weighbridge.kernels.decode import multiply_blocks
from weighbridge.kernels.dense import convert
from weighbridge.kernels.encode import (
    CellParameters,
    cell_extremes,
    choose_parameters,
    encode_cells,
    from_cells,
    largest_level,
    to_cells,
)
from weighbridge.kernels.fields import fit_width

_TILE_WEIGHTS = 1 << 19
_LARGEST_E4M3 = 448.0
# The eight levels with the least squared error on a standard normal distribution.
GAUSSIAN_CODEBOOK = np.array([-2.152, -1.344, -0.756, -0.245, 0.245, 0.756, 1.344, 2.152], np.float32)
_LLOYD_STEPS = 30


@dataclass(frozen=True, slots=True)
class Tile:
    """Rows from `start` on, one code a byte, with the parameters of the cells from `first_cell_row` on."""

    start: int
    codes: Array
    first_cell_row: int
    parameters: CellParameters
    squared_error: float


@dataclass(frozen=True, slots=True)
class Rounding:
    """How one dense matrix is rounded. With a `transform`, the Q that it maps to the matrix is."""

    name: str
    source: Tensor
    scheme: Scheme
    transform: Transform | None = None
    # Parameters to keep where they are as good as new ones, for a range of the rows of cells.
    rival: Callable[[int, int], CellParameters] | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return self.source.shape[0], stored_columns(self.scheme, self.source.shape[1])

    def extremes(self) -> tuple[float, float]:
        lowest = highest = 0.0
        for _, values in self._rows():
            below, above = cell_extremes(values)
            if np.isnan(above).any():
                raise self._not_finite()
            lowest, highest = min(lowest, float(below.min())), max(highest, float(above.max()))
        return lowest, highest

    def fit_codebook(self) -> Array:
        """Lloyd's algorithm on the first tile's cells, each centered and scaled, from the Gaussian table."""
        width = self.scheme.cell_columns
        cells = to_cells(next(self._rows())[1][:, : max(self.source.shape[1] // width, 1) * width], 1, width)
        spread = cells.std(axis=1, keepdims=True)
        with np.errstate(all="ignore"):
            sample = np.sort((cells - cells.mean(axis=1, keepdims=True)) / spread, axis=None)
        sample = sample[np.isfinite(sample)]
        sums = np.concatenate([[0], np.cumsum(sample, dtype=np.float64)])
        table = GAUSSIAN_CODEBOOK.astype(np.float64)
        for _ in range(_LLOYD_STEPS):
            edges = np.concatenate(
                [[0], np.searchsorted(sample, (table[1:] + table[:-1]) / 2), [sample.size]]
            )
            counts = np.diff(edges)
            table = np.where(counts > 0, np.diff(sums[edges]) / np.maximum(counts, 1), table)
        return to_float(round_to(np.sort(table), "F16"), "F16")

    def tiles(
        self, multiplier: float = 1.0, codebook: Array | None = None, search: bool = True
    ) -> Iterator[Tile]:
        scheme, (_, columns) = self.scheme, self.shape
        height, width = scheme.cell_rows or 1, scheme.cell_columns or columns
        shared = None
        if scheme.cell_rows == WHOLE:
            shared = choose_parameters(
                np.array([self.extremes()], np.float32), scheme, multiplier, search=False
            )
            if self.rival and _serves_as_well(old := self.rival(0, 1), shared, scheme):
                shared = old
        for start, values in self._rows():
            cells = to_cells(values, height, width)
            if np.isnan(cell_extremes(cells)[1]).any():
                raise self._not_finite()
            cell_rows = start // height, ceil_div(start + len(values), height)
            rival = self.rival(*cell_rows) if self.rival and not shared else None
            parameters = shared or choose_parameters(cells, scheme, multiplier, codebook, search, rival)
            each = parameters if shared is None else _repeated(shared, len(cells))
            codes, errors = encode_cells(cells, scheme.element, each, codebook)
            codes = from_cells(codes, height, width, values.shape)
            yield Tile(
                start, codes, 0 if shared else start // height, parameters, float(errors.sum(dtype="f8"))
            )

    def nearest_error(self) -> float:
        """The squared error of plain rounding: no search, and a global scale fitted to this matrix alone."""
        has_global = self.scheme.scale_dtype == "F8_E4M3"
        multiplier = fitted_global_scale(self.scheme, max(map(abs, self.extremes()))) if has_global else 1.0
        return sum(tile.squared_error for tile in self.tiles(multiplier, GAUSSIAN_CODEBOOK, search=False))

    def _rows(self) -> Iterator[tuple[int, Array]]:
        rows, columns = self.shape
        inverse = (
            None if self.transform is None else np.linalg.inv(self.transform.matrices()).astype(np.float32)
        )
        step = round_up(max(_TILE_WEIGHTS // columns, 1), self.scheme.cell_rows or 1)
        for start, stop in spans(0, rows, step):
            values = convert(self.source.read_rows(start, stop), self.source.dtype, "F32")
            if inverse is not None:
                with np.errstate(all="ignore"):
                    values = multiply_blocks(
                        fit_width(values, round_up(values.shape[1], inverse.shape[-1])), inverse
                    )
            if values.shape[1] < columns:
                # Padding is never used, so it repeats the last cell's values and leaves the scale to them.
                whole = values.shape[1] - values.shape[1] % self.scheme.cell_columns
                last = values[:, whole:] if whole < values.shape[1] else values[:, -1:]
                padding = np.pad(last, ((0, 0), (0, columns - whole - last.shape[1])), "wrap")
                values = np.concatenate([values[:, :whole], padding], axis=1)
            yield start, values

    def _not_finite(self) -> CheckpointError:
        message = "the weight holds NaN or infinite values, so it cannot be quantized"
        return damaged(
            "value-not-finite", message, file=self.source.file, tensor=self.name, fix="Export it again."
        )


def stored_columns(scheme: Scheme, columns: int) -> int:
    """The width of Q. Codebook rows are padded to whole triples, rotated or not, and then to whole cells."""
    is_padded = scheme.centered and not scheme.is_affine
    return round_up(round_up(columns, 3), scheme.cell_columns or 1) if is_padded else columns


def fitted_global_scale(scheme: Scheme, peak: float) -> float:
    """The multiplier under which the largest E4M3 scale just covers `peak`. Other scales need none."""
    if scheme.scale_dtype != "F8_E4M3" or not 2.0**-100 < peak < math.inf:
        return 1.0
    return peak / (_LARGEST_E4M3 * largest_level(scheme.element))


def _serves_as_well(old: CellParameters, new: CellParameters, scheme: Scheme) -> bool:
    """Whether a whole tensor's old scale clips by less than half a top step, and wastes little."""
    clipping, least = (1 / 28, 1 / 16) if scheme.element.kind == "float" else (1 / 256, 0.8)
    has_same_zero = old.zeros is None or np.array_equal(old.zeros, new.zeros)  # type: ignore[arg-type]
    return has_same_zero and bool(least <= new.steps[0] / old.steps[0] <= 1 + clipping)


def _repeated(parameters: CellParameters, count: int) -> CellParameters:
    zeros = None if parameters.zeros is None else np.repeat(parameters.zeros, count)
    return CellParameters(np.repeat(parameters.scales, count), np.repeat(parameters.steps, count), zeros)
