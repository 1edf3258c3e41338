"""Round to nearest, for a whole matrix, a band of rows at a time."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from weighbridge.ir.dtypes import CONFIG_NAMES, Array, ceil_div, round_to, round_up, to_float
from weighbridge.ir.findings import CheckpointError, damaged
from weighbridge.ir.scheme import WHOLE, Scheme
from weighbridge.ir.tensor import Tensor, spans
from weighbridge.ir.transform import Transform
from weighbridge.kernels.decode import multiply_blocks
from weighbridge.kernels.dense import convert
from weighbridge.kernels.encode import (
    COMPUTED_WEIGHTS,
    SCALE_RANGE,
    STRIP_ROWS,
    CellParameters,
    block_extremes,
    choose_parameters,
    encode_rows,
    largest_level,
    rows_of_a_call,
    search_factors,
    search_trials,
    to_cells,
)
from weighbridge.kernels.fields import fit_width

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


@dataclass(frozen=True, slots=True)
class RoundedRows:
    """Rows from `start` on as bit streams, and the stored parameters by [row of cells, cell]."""

    start: int
    stream: Array
    first_cell_row: int
    scales: Array
    zeros: Array | None
    centers: Array | None
    # Whether a scale is the largest that its dtype holds.
    saturated: bool
    # Zero, unless it was asked for.
    squared_error: float = 0.0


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

    def extremes(self, start: int = 0, stop: int | None = None) -> tuple[float, float]:
        """The lowest and the highest value of these rows, zero included."""
        lowest = highest = 0.0
        for _, values, dtype in self.read(start, stop):
            below, above = self.finite_extremes(values, dtype, *values.shape)[0].tolist()
            lowest, highest = min(lowest, below), max(highest, above)
        return lowest, highest

    def fit_codebook(self) -> Array:
        """Lloyd's algorithm on the first tile's cells, each centered and scaled, from the Gaussian table."""
        width = self.scheme.cell_columns
        _, values, dtype = next(self.read())
        values = convert(values[:, : max(self.source.shape[1] // width, 1) * width], dtype, "F32")
        cells = to_cells(values, 1, width)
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

    def rounder(
        self,
        multiplier: float = 1.0,
        codebook: Array | None = None,
        extremes: tuple[float, float] | None = None,
        search: bool = True,
    ) -> "Rounder":
        """A scheme with one scale needs the matrix's `extremes`, and reads it for them if none are given."""
        scheme, shared = self.scheme, None
        if scheme.cell_rows == WHOLE:
            bounds = np.array([extremes or self.extremes()], np.float32)
            shared = choose_parameters(bounds, scheme, multiplier, search=False)
            if self.rival and _serves_as_well(old := self.rival(0, 1), shared, scheme):
                shared = old
        return Rounder(self, multiplier, codebook, search, shared)

    def tiles(self, multiplier: float = 1.0, codebook: Array | None = None) -> Iterator[Tile]:
        for band in self.rounder(multiplier, codebook).bands(0, self.shape[0], 8):
            scales = band.scales.ravel()
            steps = to_float(scales, self.scheme.scale_dtype) * np.float32(multiplier)
            zeros, centers = (None if part is None else part.ravel() for part in (band.zeros, band.centers))
            parameters = CellParameters(scales, steps, zeros, centers)
            yield Tile(band.start, band.stream, band.first_cell_row, parameters)

    def nearest_error(self) -> float:
        """The squared error of plain rounding: no search, and a global scale fitted to this matrix alone."""
        has_global = self.scheme.scale_dtype == "F8_E4M3"
        multiplier = fitted_global_scale(self.scheme, max(map(abs, self.extremes()))) if has_global else 1.0
        rounder = self.rounder(multiplier, GAUSSIAN_CODEBOOK, search=False)
        return sum(band.squared_error for band in rounder.bands(0, self.shape[0], 0, measure=True))

    def read(self, start: int = 0, stop: int | None = None) -> Iterator[tuple[int, Array, str]]:
        """Tiles of the matrix that is rounded: the first row, the values and their dtype."""
        source, (rows, columns) = self.source, self.shape
        stop, height = rows if stop is None else stop, self.scheme.cell_rows or 1
        is_plain = self.transform is None and self.scheme.element.kind != "codebook"
        if is_plain and source.dtype in CONFIG_NAMES:
            for first, last in spans(
                start, stop, round_up(rows_of_a_call(source), math.lcm(height, STRIP_ROWS))
            ):
                yield first, source.read_rows(first, last), source.dtype
            return
        inverse = (
            None if self.transform is None else np.linalg.inv(self.transform.matrices()).astype(np.float32)
        )
        for first, last in spans(start, stop, round_up(COMPUTED_WEIGHTS // columns or 1, height)):
            values = convert(source.read_rows(first, last), source.dtype, "F32")
            if inverse is not None:
                with np.errstate(all="ignore"):
                    values = multiply_blocks(
                        fit_width(values, round_up(values.shape[1], inverse.shape[-1])), inverse
                    )
            if values.shape[1] < columns:
                # Padding is never used, so it repeats the last cell's values and leaves the scale to them.
                whole = values.shape[1] - values.shape[1] % self.scheme.cell_columns
                tail = values[:, whole:] if whole < values.shape[1] else values[:, -1:]
                padding = np.pad(tail, ((0, 0), (0, columns - whole - tail.shape[1])), "wrap")
                values = np.concatenate([values[:, :whole], padding], axis=1)
            yield first, values, "F32"

    def finite_extremes(self, values: Array, dtype: str, height: int, width: int) -> Array:
        extremes = to_float(block_extremes(values, height, width), dtype)
        if not np.isfinite(extremes).all():
            raise self.not_finite()
        return extremes

    def not_finite(self) -> CheckpointError:
        message = "the weight holds NaN or infinite values, so it cannot be quantized"
        return damaged(
            "value-not-finite", message, file=self.source.file, tensor=self.name, fix="Export it again."
        )


@dataclass(frozen=True, slots=True)
class Rounder:
    """A rounding with all that its rows share. Any range of whole cells can be rounded on its own."""

    rounding: Rounding
    multiplier: float
    codebook: Array | None
    search: bool
    # The parameters of a matrix that has one scale.
    shared: CellParameters | None

    def rows(self, start: int, stop: int, bits: int | None = None) -> RoundedRows:
        """`bits` is the width of a code's field, if that is not the element's."""
        bands = list(self.bands(start, stop, bits or self.rounding.scheme.element.bits))
        if len(bands) == 1:
            return bands[0]
        first, owners = bands[0], bands[:1] if self.shared else bands
        return RoundedRows(
            start,
            np.concatenate([band.stream for band in bands]),
            first.first_cell_row,
            np.concatenate([band.scales for band in owners]),
            _joined([band.zeros for band in owners]),
            _joined([band.centers for band in owners]),
            any(band.saturated for band in bands),
        )

    def bands(self, start: int, stop: int, bits: int, measure: bool = False) -> Iterator[RoundedRows]:
        if start % (self.rounding.scheme.cell_rows or 1):
            raise ValueError(f"{self.rounding.name}: row {start} lies inside a block")
        for first, values, dtype in self.rounding.read(start, stop):
            yield self._round(first, values, dtype, bits, measure)

    def _round(self, start: int, values: Array, dtype: str, bits: int, measure: bool) -> RoundedRows:
        rounding, scheme = self.rounding, self.rounding.scheme
        height, width = scheme.cell_rows or rounding.shape[0], scheme.cell_columns or values.shape[1]
        first, last = start // height, ceil_div(start + len(values), height)
        given = self.shared or (rounding.rival and rounding.rival(first, last))
        trials = None
        if scheme.cell_rows == 1:
            trials = search_trials(scheme, self.multiplier, self.codebook)[: None if self.search else 1]
        elif not self.shared:
            given = self._block_parameters(values, dtype, width, given)
        found = encode_rows(
            values, dtype, scheme, width, bits, self.multiplier, self.codebook, trials, given, height, measure
        )
        if not found.is_finite:
            raise rounding.not_finite()
        error = float(found.errors.sum(dtype=np.float64)) if measure else 0.0
        if given is None or trials is not None:
            parts = found.scales, found.zeros, found.centers
            return RoundedRows(start, found.stream, first, *parts, found.is_saturated, error)
        scales, grid = given.scales, (last - first, -1)
        zeros, centers = (
            None if part is None else part.reshape(grid) for part in (given.zeros, given.centers)
        )
        saturated = bool(to_float(scales, scheme.scale_dtype).max() == SCALE_RANGE[scheme.scale_dtype][1])
        return RoundedRows(start, found.stream, first, scales.reshape(grid), zeros, centers, saturated, error)

    def _block_parameters(
        self, values: Array, dtype: str, width: int, rival: CellParameters | None
    ) -> CellParameters:
        scheme = self.rounding.scheme
        cells = self.rounding.finite_extremes(values, dtype, scheme.cell_rows, width)
        if rival or (self.search and len(search_factors(scheme)) > 1):
            # Only a choice between scales needs more of a block than its extremes.
            cells = to_cells(convert(values, dtype, "F32"), scheme.cell_rows, width)
        return choose_parameters(cells, scheme, self.multiplier, self.codebook, self.search, rival)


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


def _joined(parts: list[Array | None]) -> Array | None:
    present = [part for part in parts if part is not None]
    return np.concatenate(present) if present else None
