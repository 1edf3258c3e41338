"""One pass over a layer with new codes: its noise, and the cells, rows and columns that stand out of it."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

import numpy as np

from weighbridge.ir.dtypes import Array
from weighbridge.ir.scheme import Scheme
from weighbridge.ir.tensor import Tensor
from weighbridge.ir.weight import Weight
from weighbridge.kernels.dense import Difference
from weighbridge.kernels.deviations import (
    MOST_CLIPPED,
    SECOND_ROUNDING,
    Comparison,
    Fit,
    Tile,
    TileSums,
    column_sums,
)
from weighbridge.kernels.gpu.device import Gpu, Work
from weighbridge.kernels.screening import RowSums, can_screen, rounding_error, screen

# The first rows show how noisy each column is. GPTQ leaves some a hundred times as noisy as others.
_OPENING_ROWS = 128
# In a layer this large, the first rows are screened first, to see if that is worth while for the rest.
_LARGE_LAYER = 1 << 21
# Tiles are judged together until they have this many cells, since each NumPy step waits for the GIL.
_CELLS_AT_ONCE = 1 << 16
# A trend counts if it is this many standard errors, and this share of the noise that it leaves. The second
# matters in long rows and columns, where GPTQ's moves are far from independent.
_STANDARD_ERRORS, _SHARE_OF_NOISE = 7.0, 0.55
# A layer has thousands of cells, and GPTQ's noise has longer tails than a normal distribution. So their
# limit is higher, and rises with their number, and where they have few weights or few levels.
_CELL_ERRORS, _USUAL_CELLS, _GROWTH_WITH_CELLS, _COARSE_CELLS = 10.0, 1e4, 0.05, 1.25
_FULL_CELL, FEW_BITS = 64, 3
# As a share of its limit.
_USUAL_OFFSET = 0.1
# Noise seldom changes a cell's size by much, so a change counts for more, up to this factor.
_LARGE_CHANGE = 1.5
# However quiet its row, a cell is granted this share of the noise that the model expects.
_LEAST_NOISE = 0.5
# Over the noise of the rest of the row: that of a cell that lost its original, and that of any cell. The
# errors of minifloats have long tails, and so do the moves that make up for them.
_MOST_NOISE = {"int": (8.0, 15.0), "codebook": (8.0, 15.0), "float": (20.0, math.inf)}
_LOST_SLOPE = -0.5
# A row's largest weight is lost if less than this share of it is left, and if that error is this many
# times the noise of its row and column. GPTQ at two bits reaches 1.6.
_LEFT_OF_A_PEAK, _PEAK_ERRORS = 0.25, 6.0
# With fewer codes that are not the nearest, a column may be zero, or constant, by chance.
_FEWEST_ZEROED, _FEWEST_STUCK = 4, 24
# As shares of a typical weight. Scales underflow below these, and nothing depends on such weights.
_NEGLIGIBLE_STEP, _NEGLIGIBLE_CELL, _SMALLEST_STEP = 2.0**-10, 2.0**-7, 1e-15
# Over the scale that just covers a cell: more than rounding adds, and what a fine-tune adds.
_SCALE_ROUNDING, _SLIGHTLY_OVER, _FAR_OVER = 0.01, 0.05, 0.1


@dataclass(slots=True)
class Region:
    """The rows and columns in which a test failed. `row` and `column` are where it failed worst."""

    rows: Array
    columns: Array
    row: int = 0
    column: int = 0
    # Whether it is made of cells, and of how many.
    cells: int = 0
    worst: float = 0.0
    # How much of the layer's deviations it accounts for.
    weight: float = 0.0


def trends(scheme: Scheme, fit: Fit, count: int, least_noise: Array | float = 1.0) -> tuple[Array, Array]:
    """Each line's change of size, or its offset, over the limit. And the squares that it explains."""

    def scored(explained: Array, errors: float) -> tuple[Array, Array]:
        explained = np.where(explained > 0, explained, 0)
        left = np.maximum((fit.energy - explained) / max(count - 1, 1), least_noise)
        return np.sqrt(explained / (left * max(errors**2, _SHARE_OF_NOISE**2 * count))), explained

    scores, explained = scored(np.square(fit.along) / fit.size, _STANDARD_ERRORS)
    if not (scheme.zero or scheme.centered):
        return scores, explained
    # A LayerNorm's outputs add up to zero, so GPTQ moves errors into the mean of every row.
    offsets, by_offset = scored(np.square(fit.offset) / fit.total, _CELL_ERRORS)
    offsets /= max(float(np.median(offsets)) / _USUAL_OFFSET, 1)
    return np.maximum(scores, offsets), np.maximum(explained, by_offset)


class Evidence:
    """Memory grows with a layer's sides, never with its cells."""

    def __init__(self, comparison: Comparison, gpu: Gpu | None = None) -> None:
        self.comparison = comparison
        rows, width = comparison.weight.shape[0], comparison.weight.used_columns
        self.row_fits = np.zeros((len(Fit._fields), rows), np.float32)
        self.row_errors, self.row_sizes, self.row_misses, self.row_excess = np.zeros((4, rows))
        # The squared error that rounding each row's cells would leave, if each has scales of its own.
        self.row_roundings = np.zeros(rows)
        self.trending, self.noisy, self.clipped, self.straying = (
            Region(np.zeros(rows, bool), np.zeros(width, bool)) for _ in range(4)
        )
        # The first row, and the column, whose largest weight is gone.
        self.lost_peak: tuple[int, int] | None = None
        self.worst = self.largest = 0.0
        # Counts of cells in the first rows, and of those whose scales are larger than the original needs.
        self.opening_cells = self.slightly_over = self.far_over = 0
        self.column_noise = np.zeros(width, np.float32)
        # Columns that are zero where the original is not. The other tests expect zeros there.
        self.zeroed = np.zeros(width, bool)
        # Columns with one other code throughout the first rows, which is seldom the nearest.
        self.stuck = np.zeros(width, bool)
        suspects = self._screen(gpu.screen if gpu else screen)
        # Whether every code is the nearest and no cell is clipped. Then only the sums by row say anything.
        self.is_cleared = not suspects.any()
        if gpu:
            gpu.record(Work.COMPARING, comparison.weight.name, self.is_cleared)
        if not self.is_cleared:
            self._examine(suspects)

    def _screen(self, sums_of: Callable[[Weight, Tensor, int], RowSums]) -> Array:
        """Takes the sums of the rows that were plainly rounded, and marks the others."""
        weight, original = self.comparison.weight, self.comparison.original
        rows = weight.shape[0]
        is_large = weight.size > _LARGE_LAYER and rows > _OPENING_ROWS
        if not can_screen(weight) or (is_large and sums_of(weight, original, _OPENING_ROWS).suspect.any()):
            return np.ones(rows, bool)
        sums = sums_of(weight, original, rows)
        suspects: Array = sums.suspect != 0
        if suspects[:_OPENING_ROWS].any():
            # What the first rows show of the columns bears on every row.
            return np.ones(rows, bool)
        self.row_errors[:], self.row_sizes[:], self.row_roundings[:] = sums.error, sums.size, sums.rounding
        self.worst, self.largest = (each.max(where=~suspects, initial=0) for each in (sums.worst, sums.peak))
        return suspects

    def _examine(self, suspects: Array) -> None:
        comparison, rows = self.comparison, len(suspects)
        self._counts = comparison.counts[:, None].astype(np.float32)
        self._caution = max(rows * len(self._counts) / _USUAL_CELLS, 1) ** _GROWTH_WITH_CELLS
        is_coarse = (self._counts < _FULL_CELL) | (comparison.weight.scheme.element.bits <= FEW_BITS)
        errors = np.where(is_coarse, _COARSE_CELLS, 1) * _CELL_ERRORS * self._caution
        self._cell_limits = np.maximum(errors**2, 2 * _SHARE_OF_NOISE**2 * self._counts).astype(np.float32)
        self._totals = comparison.column_totals()
        with np.errstate(all="ignore"):
            self._gather(self._tiles(suspects))
        self.column_fits, self.column_misses, _ = column_sums(self._totals)

    @cached_property
    def difference(self) -> Difference:
        """In the basis of the codes, and without the zeroed columns."""
        sums = (self.row_errors.sum(), self.row_sizes.sum(), self.worst, self.largest)
        return Difference(
            self.comparison.weight.size, 0, *(math.inf if math.isnan(x) else float(x) for x in sums)
        )

    def _tiles(self, suspects: Array) -> Iterator[Tile]:
        """Those of the first rows, and those with a suspect row."""
        step = self.comparison.tile_rows
        starts = np.arange(0, len(suspects), step)
        is_needed = np.logical_or.reduceat(suspects, starts) | (starts < _OPENING_ROWS)
        edges = step * np.flatnonzero(np.diff(is_needed, prepend=False, append=False))
        for start, stop in edges.reshape(-1, 2).tolist():
            yield from self.comparison.tiles(start, stop)

    def _gather(self, tiles: Iterator[Tile]) -> None:
        comparison = self.comparison
        opening, rest = _split(tiles, _OPENING_ROWS)
        typical = float(np.median(np.abs(opening[0].wanted[:, ::7][:32])))
        least = max(comparison.least_scale, _SMALLEST_STEP)
        self._least_step = max(_NEGLIGIBLE_STEP * typical, least)
        lost = SECOND_ROUNDING * abs(comparison.weight.scale_offset or 0)
        self._least_sizes = self._counts * max(_NEGLIGIBLE_CELL * typical, 4 * least, lost) ** 2
        first = [self._sums(tile) for tile in opening]
        if any(sums.misses.any() or self._clipping(sums).max() > 1 for sums in first):
            self._learn_columns(opening, first)
            self._totals[:] = 0
            first = [self._sums(tile) for tile in opening]
        run: list[TileSums] = []
        for tile, sums in chain(zip(opening, first, strict=True), ((t, self._sums(t)) for t in rest)):
            if sums.misses.any():
                self._look_at_codes(tile, sums)
            if run and (run[-1].stop < sums.start or len(run) * sums.size.size >= _CELLS_AT_ONCE):
                self._add(TileSums.joined(run))
                run = []
            run.append(sums)
        self._add(TileSums.joined(run))

    def _learn_columns(self, opening: list[Tile], first: list[TileSums]) -> None:
        _, misses, noise = column_sums(self._totals)
        rows = sum(len(tile.levels) for tile in opening)
        self.column_noise = np.ascontiguousarray(noise / rows)
        suspects = np.flatnonzero(misses >= max(rows / 2, _FEWEST_STUCK))
        levels = np.concatenate([tile.levels[:, suspects] for tile in opening])
        self.stuck[suspects] = (levels == levels[0]).all(axis=0)
        is_zero: Array = np.count_nonzero(self.comparison.values(opening[0].cut(0, 8)), axis=0) == 0
        for tile in opening:
            is_zero[is_zero] = ~self.comparison.values(tile, np.flatnonzero(is_zero)).any(axis=0)
        if not is_zero.any():
            return
        is_clipped = np.any([(self._clipping(sums) > 1).any(axis=1) for sums in first], axis=0)
        self.zeroed = is_zero & ((misses >= _FEWEST_ZEROED) | is_clipped[self.comparison.cell_of_column])
        self.column_noise[self.zeroed], self.stuck[self.zeroed] = 0, False

    def _sums(self, tile: Tile) -> TileSums:
        if self.zeroed.any():
            is_gone = self.zeroed & (self.comparison.values(tile) == 0)
            tile = tile._replace(wanted=np.where(is_gone, np.float32(0), tile.wanted))
        return self.comparison.sums(tile, self.column_noise, self._least_step, self._totals)

    def _clipping(self, sums: TileSums) -> Array:
        # A calibrated method may have moved a small cell's weights before it chose their scale.
        moved = _STANDARD_ERRORS * self._counts * (sums.noise * self.column_noise.mean())
        # Where the scales of a row are codes themselves, as in K-quants, an outlier leaves none for the rest.
        crowded = self._counts * np.square(sums.peak / (4 << self.comparison.weight.scheme.element.bits))
        excused = self._least_sizes + np.maximum(moved, crowded)
        return np.asarray(sums.clipped / np.maximum(MOST_CLIPPED * sums.size, excused))

    def _add(self, sums: TileSums) -> None:
        scheme, rows = self.comparison.weight.scheme, slice(sums.start, sums.stop)
        peaks = np.maximum(sums.most, -sums.least)
        self.row_errors[rows], self.row_sizes[rows] = sums.error, sums.size.sum(axis=0)
        self.row_roundings[rows] = rounding_error(scheme, sums.size, peaks, self._counts).sum(axis=0)
        self.worst, self.largest = max(self.worst, sums.worst.max()), max(self.largest, peaks.max())
        if (sums.clipped > MOST_CLIPPED * sums.size).any():
            self._mark(self.clipped, sums.start, self._clipping(sums), sums.clipped)
        if not sums.misses.any():
            return
        fit = sums.fit
        self.row_misses[rows], self.row_excess[rows] = sums.misses, sums.excess.max(axis=0)
        self.row_fits[:, rows] = [part.sum(axis=0) for part in fit]
        self._note_worst(self.straying, sums.start, sums.excess)
        # A row of one cell is judged as a row.
        if len(self._counts) > 1 and self._may_stand_out(fit):
            self._judge_cells(sums.start, fit)

    def _look_at_codes(self, tile: Tile, sums: TileSums) -> None:
        """The tests that need more of a tile than its sums."""
        scheme = self.comparison.weight.scheme
        suspects = np.flatnonzero(sums.worst > (1 - _LEFT_OF_A_PEAK) * sums.peak)
        ends = np.array([tile.levels.min(), tile.levels.max()]) if suspects.size else suspects
        for row in suspects.tolist():
            self.lost_peak = self.lost_peak or self._lost_peak(tile.cut(row, row + 1), ends)
        if scheme.element.kind == "int" and scheme.cell_rows == 1 and tile.start < _OPENING_ROWS:
            ranges = sums.most - sums.least if scheme.zero else 2 * np.maximum(sums.most, -sums.least)
            self._count_large_scales(tile, ranges)

    def _lost_peak(self, row: Tile, outermost_levels: Array) -> tuple[int, int] | None:
        """One weight is little of a cell's sums, yet a model may depend on its few largest."""
        wanted = np.where(self.zeroed, 0, row.wanted[0])
        values, column = self.comparison.values(row)[0], int(np.abs(wanted).argmax())
        scale, zero, center = row.grid[:, 0, self.comparison.cell_of_column[column]]
        ends = (outermost_levels - zero) * scale + center
        # A search for scales may clip it.
        reach = np.clip(wanted[column], ends.min(), ends.max())
        if not values[column] / reach < _LEFT_OF_A_PEAK:
            return None
        noise = np.square(np.delete(values - wanted, column)).mean() * (1 + self.column_noise[column])
        least = max(self._least_step, abs(scale) * (self.comparison.weight.scheme.element.kind == "int") / 2)
        is_lost = abs(values[column] - reach) > _PEAK_ERRORS * max(math.sqrt(noise), least)
        return (row.start, column) if is_lost else None

    def _may_stand_out(self, fit: Fit) -> bool:
        """What `_judge_cells` needs at the least. Few sound tiles have it, and it is quick to see."""
        least = self._cell_limits * _LEAST_NOISE
        return bool(
            (np.square(fit.along) > fit.size * (least / _LARGE_CHANGE**2)).any()
            or (np.square(fit.offset) > fit.total * least).any()
            or (fit.energy > self._counts * _MOST_NOISE["int"][0]).any()
        )

    def _judge_cells(self, start: int, fit: Fit) -> None:
        """Each cell against the noise that the rest of its row shows."""
        scheme, counts = self.comparison.weight.scheme, self._counts
        others = (fit.energy.sum(axis=0) - fit.energy) / (counts.sum() - counts)
        slope = fit.along / fit.size
        explained = slope * fit.along
        emphasis = np.square(np.minimum(np.maximum(1 + slope, 1 / np.abs(1 + slope)), _LARGE_CHANGE))
        if scheme.zero or scheme.centered:
            by_offset = np.square(fit.offset) / fit.total
            emphasis, explained = np.where(by_offset > explained, 1, emphasis), np.fmax(explained, by_offset)
        noise = np.maximum(np.maximum(others, _LEAST_NOISE), (fit.energy - explained) / (2 * counts))
        self._mark(
            self.trending, start, np.sqrt(explained * emphasis / (noise * self._cell_limits)), explained
        )
        limit = np.where(slope < _LOST_SLOPE, *map(np.float32, _MOST_NOISE[scheme.element.kind]))
        allowed = np.maximum(counts, _FULL_CELL / 2) * np.maximum(others, 1) * limit * self._caution
        self._mark(self.noisy, start, fit.energy / allowed, fit.energy)

    def _count_large_scales(self, tile: Tile, ranges: Array) -> None:
        scheme = self.comparison.weight.scheme
        steps = (1 << scheme.element.bits) - 1
        over = np.abs(tile.grid[0].T) * steps / ranges - 1
        # Some quantizers leave the lowest code unused.
        is_usual = np.abs(over - 1 / max(steps - 1, 1)) < (0 if scheme.zero else _SCALE_ROUNDING)
        self.opening_cells += over.size
        self.slightly_over += int(((over > _SCALE_ROUNDING) & (over < _SLIGHTLY_OVER) & ~is_usual).sum())
        self.far_over += int(((over > _FAR_OVER) & ~is_usual).sum())

    def _mark(self, region: Region, start: int, scores: Array, weights: Array) -> None:
        failed = scores > 1
        if failed.any():
            region.rows[start : start + failed.shape[1]] = failed.any(axis=0)
            region.columns |= np.take(failed.any(axis=1), self.comparison.cell_of_column)
            region.cells += int(failed.sum())
            region.weight += float(weights[failed].sum())
            self._note_worst(region, start, np.where(failed, scores, 0))

    def _note_worst(self, region: Region, start: int, scores: Array) -> None:
        cell, row = divmod(int(scores.argmax()), scores.shape[1])
        if scores[cell, row] > region.worst:
            region.worst, region.row = float(scores[cell, row]), start + row
            region.column = int((self.comparison.cell_of_column == cell).argmax())


def _split(tiles: Iterator[Tile], rows: int) -> tuple[list[Tile], Iterator[Tile]]:
    opening = []
    for tile in tiles:
        room = rows - tile.start
        opening.append(tile.cut(0, room))
        if len(tile.levels) >= room:
            return opening, chain([tile.cut(room, None)] if len(tile.levels) > room else [], tiles)
    return opening, tiles
