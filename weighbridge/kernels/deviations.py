"""A quantized weight beside its dense original, summed for each cell, row and column.

A weight's *deviation* is its stored value less the nearest value that its own cell could have stored.
Rounding and clipping leave none. So what remains is a calibrated method's work, or a fault.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from weighbridge.ir.dtypes import Array, round_up
from weighbridge.ir.tensor import Tensor, spans
from weighbridge.ir.weight import Weight
from weighbridge.kernels.codes import band_rows
from weighbridge.kernels.decode import Band, load_band, multiply_blocks, read_group_index
from weighbridge.kernels.dense import convert
from weighbridge.kernels.encode import rows_of_a_call
from weighbridge.kernels.fields import fit_width

_TILE_WEIGHTS = 1 << 19
_LANES = 8
# Quantizers divide in bfloat16, and some round the scale only after they chose the codes. Either moves a
# weight by up to 2**-8 of itself, which counts twice in the choice between two levels.
ARITHMETIC = 2.0**-6
# Of a cell's squared size. No search for a scale gives up so much.
MOST_CLIPPED = 0.7
_LEAST_FLOAT16 = 2.0**-24
# The share of its distance from the offset by which double quantization moves a scale.
SECOND_ROUNDING = 0.15


class Fit(NamedTuple):
    """Sums over deviations d and clipped weights w, each divided by the variance expected of d."""

    along: Array  # d * w
    size: Array  # w * w
    offset: Array  # d
    total: Array  # 1
    energy: Array  # d * d


class Tile(NamedTuple):
    """Some rows of Q, and the original in the same basis. `grid` is [scale zero center, rows, cells]."""

    start: int
    levels: Array
    grid: Array
    wanted: Array

    def cut(self, start: int, stop: int | None) -> "Tile":
        """Some of the rows, counted from the tile's first."""
        rows = slice(start, stop)
        return Tile(self.start + start, self.levels[rows], self.grid[:, rows], self.wanted[rows])


class TileSums:
    """Of the rows from `start` on. A cell of several rows counts once in each."""

    def __init__(self, start: int, by_cell: Array, by_row: Array) -> None:
        self.start, self.stop, self._by_cell, self._by_row = start, start + by_row.shape[1], by_cell, by_row
        # By [cell, row]: the squares of the original, and of what lies beyond the cell's outermost levels.
        self.size, self.clipped = by_cell[:2]
        # The original's range, zero included.
        self.least, self.most = by_cell[2:4]
        # In steps, how much further from the original the worst code is than the nearest code.
        self.excess, self.fit = by_cell[4], Fit(*by_cell[5:])
        # By row: the squared and the largest error, and the original's largest magnitude.
        self.error, self.worst, self.peak, self.misses = by_row[:4]
        # The mean squared error of the nearest codes, without what single cells clip.
        self.noise = by_row[4]

    @staticmethod
    def joined(run: list["TileSums"]) -> "TileSums":
        """Of tiles that follow one another."""
        if len(run) == 1:
            return run[0]
        by_cell = np.concatenate([sums._by_cell for sums in run], axis=2)
        return TileSums(run[0].start, by_cell, np.concatenate([sums._by_row for sums in run], axis=1))


class Comparison:
    """Reads both sides in the basis where the codes were chosen, with transforms and residual undone.

    `doubt` is the share by which the original's values may themselves be off.
    """

    def __init__(self, weight: Weight, original: Tensor, doubt: float = 0.0) -> None:
        self.weight, self.original, self.doubt = weight, original, doubt
        self.tile_rows = round_up(max(_TILE_WEIGHTS // weight.shape[1], 1), _LANES)
        width, index = weight.used_columns, read_group_index(weight)
        if index is None:
            index = np.arange(width) // (weight.scheme.cell_columns or width)
        index = fit_width(index[None], width)[0]
        self.cell_of_column = index.astype(np.intp)
        self.order = np.argsort(index, kind="stable").astype(np.uint32)
        self.counts = np.bincount(self.cell_of_column, minlength=weight.scales.shape[1])
        self._starts = np.concatenate([[0], np.cumsum(self.counts)])
        # The smallest scale or center, where that is large enough to matter.
        self.least_scale = _LEAST_FLOAT16 if weight.scheme.scale_dtype == "F16" else 0.0
        self._basis = None if weight.is_plain else _Basis(weight)
        self._codebook = np.zeros(2, np.float32)
        if weight.codebook is not None:
            self._codebook = np.sort(weight.codebook.read_floats())

    def tiles(self, start: int, stop: int) -> Iterator[Tile]:
        """At least the rows asked for: an output transform needs whole blocks."""
        weight = self.weight
        block = weight.output_transform.size if weight.output_transform else 1
        step = round_up(self.tile_rows, block)
        rows = start - start % block, min(round_up(stop, block), weight.shape[0])
        for first, last in spans(*rows, round_up(band_rows(weight.codes), step)):
            band = load_band(weight, first, last)
            grid = _grid(band)
            bare = replace(band.unscaled(), zeros=np.zeros_like(band.zeros))
            for top, wanted in self._original_rows(first, last, step):
                span = top - first, top - first + len(wanted)
                if self._basis:
                    wanted = self._basis(wanted, top)
                yield Tile(top, bare.decode(*span), grid[:, slice(*span)], wanted)

    def _original_rows(self, start: int, stop: int, step: int) -> Iterator[tuple[int, Array]]:
        """As float32, from reads of several tiles each."""
        original = self.original
        for first, last in spans(start, stop, max(rows_of_a_call(original) // step, 1) * step):
            stored = original.read_rows(first, last)
            for top in range(first, last, step):
                yield top, convert(stored[top - first :][:step], original.dtype, "F32")

    def values(self, tile: Tile, columns: Array | slice = slice(None)) -> Array:
        scales, zeros, centers = tile.grid.take(self.cell_of_column[columns], axis=2)
        return np.asarray((tile.levels[:, columns] - zeros) * scales + centers)

    def column_totals(self) -> Array:
        """What `sums` adds to. `column_sums` reads it."""
        return np.zeros((self.weight.used_columns, len(Fit._fields) + 2, _LANES), np.float32)

    def sums(self, tile: Tile, column_noise: Array, least_step: float, totals: Array) -> TileSums:
        """A deviation's variance is that of rounding, and `column_noise` times that of its cell and row."""
        from weighbridge.kernels.cpu.deviations import deviations_kernel

        weight, scheme, rows = self.weight, self.weight.scheme, len(tile.levels)
        height, width = round_up(rows, _LANES), round_up(weight.used_columns, _LANES)
        if tile.levels.shape != tile.wanted.shape or not len(column_noise) == len(totals) == len(self.order):
            raise ValueError(f"{weight.name}: the arrays do not fit the weight")
        # The codes in use may be fewer than the element has: -7 to 7, or 3 bits stored as 4.
        lowest, highest = float(tile.levels.min()), float(tile.levels.max())
        slack = ARITHMETIC + 2 * self.doubt
        range_slack = _range_slack(weight, highest - lowest)
        drift = (0.0, 0.0) if weight.scale_offset is None else (2 * SECOND_ROUNDING, abs(weight.scale_offset))
        by_cell = np.zeros((5 + len(Fit._fields), len(self.counts), height), np.float32)
        by_row = np.empty((5, height), np.float32)
        deviations_kernel(scheme.element)(
            _padded(tile.levels, (height, width)),
            _padded(tile.wanted, (height, width)),
            _padded(tile.grid, (3, height, len(self.counts))),
            self._codebook,
            self.order,
            self._starts,
            column_noise,
            tuple(
                map(np.float32, (lowest, highest, slack, range_slack, self.least_scale, *drift, least_step))
            ),
            bool(scheme.zero or scheme.centered),
            not column_noise.any(),
            by_cell,
            by_row,
            totals,
        )
        return TileSums(tile.start, by_cell[:, :, :rows], by_row[:, :rows])


def _range_slack(weight: Weight, levels: float) -> float:
    """Offsets and transforms add numbers, so what their arithmetic loses goes with the cell's range."""
    if weight.scheme.zero == "float" or weight.scheme.centered or not weight.is_plain:
        return ARITHMETIC / 2 * levels
    # Adding a whole number rounds to a half at worst, or else to the nearest code itself.
    return min(ARITHMETIC / 4 * levels, 0.5) if weight.scheme.zero else 0.0


def column_sums(totals: Array) -> tuple[Fit, Array, Array]:
    """Each column's fit, its count of deviations, and the sum of their squares over their cell's noise.

    The last is summed only while no column has a noise yet, and offsets only where the scheme has some.
    """
    sums = totals.reshape(-1, _LANES) @ np.ones(_LANES, np.float32)
    along, size, energy, misses, offset, total, noise = sums.reshape(len(totals), -1).T
    return Fit(along, size, offset, total, energy), misses, noise


class _Basis:
    """Takes rows of W to the rows of Q that would give them. Padded columns of W count as zero."""

    def __init__(self, weight: Weight) -> None:
        self.width = weight.used_columns
        self.inputs, self.outputs = (
            None if transform is None else _inverses(transform.matrices()).astype(np.float32)
            for transform in (weight.input_transform, weight.output_transform)
        )
        self.residual = None if weight.residual is None else [part.read_floats() for part in weight.residual]

    def __call__(self, values: Array, start: int) -> Array:
        with np.errstate(all="ignore"):
            if self.residual is not None:
                values = values - self.residual[0][start : start + len(values)] @ self.residual[1]
            if self.outputs is not None:
                blocks = values.reshape(-1, self.outputs.shape[-1], values.shape[1])
                values = (self.outputs[0] @ blocks).reshape(values.shape)
            if self.inputs is not None:
                values = multiply_blocks(fit_width(values, self.width), self.inputs)
        return values


def _inverses(matrices: Array) -> Array:
    """A transform that has none gives NaN, which no comparison accepts."""
    try:
        return np.linalg.inv(matrices)
    except np.linalg.LinAlgError:
        return np.full_like(matrices, np.nan)


def _grid(band: Band) -> Array:
    grid = np.zeros((3, *band.scales.shape), np.float32)
    grid[0] = band.scales
    if band.weight.scheme.element.kind == "int":
        grid[1] = band.zeros
    if band.row_factors is not None:
        grid[2] = band.centers
        with np.errstate(all="ignore"):
            grid[::2] *= band.row_factors[:, None]
    return grid


def _padded(values: Array, shape: tuple[int, ...]) -> Array:
    if values.shape == shape:
        return np.ascontiguousarray(values)
    result = np.zeros(shape, np.float32)
    result[tuple(map(slice, values.shape))] = values
    return result
