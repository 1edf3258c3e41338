"""Where a layer went wrong, in words, and which known mistake would give those values."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from weighbridge.ir.dtypes import Array
from weighbridge.kernels.deviations import Comparison, Tile
from weighbridge.verifiers.weights.evidence import Region

_SAMPLED_ROWS = 64
# A mistake is named if undoing it leaves no more than this share of the squared error.
_LEFT_OVER = 0.4
# Where none does, a change of size may still be the most that can be said.
_LEFT_BY_A_SMALL_FACTOR = 0.85
# Lines that are this share of all, with gaps, stand for all. The others hid in their noise.
_NEARLY_ALL = 0.75
_FEWEST_VALUES, _FEWEST_TO_MATCH = 4, 32
# Cosines: of two lines that are the same but for rounding and their scales, and of two that are not.
_ALIKE, _UNLIKE = 0.7, 0.5
_WORD_COLUMNS = 8
_LISTED = 4


@dataclass(frozen=True, slots=True)
class _Sample:
    """Rows around the worst place. `picked` is the part of them that failed."""

    comparison: Comparison
    tile: Tile
    values: Array
    picked: Array

    def fits(self, mended: Array, left_over: float = _LEFT_OVER) -> bool:
        before, after = (
            np.square((each - self.tile.wanted)[self.picked]).sum() for each in (self.values, mended)
        )
        return bool(after < left_over * before)


def describe(comparison: Comparison, region: Region) -> str:
    """Such as `about 1.5 times its size in row 3, columns 64 to 127, as from a wrong scale`."""
    with np.errstate(all="ignore"):
        sample = _sample(comparison, region)
        seen, cause = next(_accounts(sample, region))
    return f"{seen} in {place_of(comparison, region)}" + (f", as from {cause}" if cause else "")


def place_of(comparison: Comparison, region: Region) -> str:
    rows, columns = region.rows, region.columns
    if region.cells > 1 and region.cells < rows.sum() * len(set(comparison.cell_of_column[columns])) / 2:
        return f"{region.cells:,} cells, the worst in row {region.row}, {_cell_of(comparison, region.column)}"
    if region.cells == 1:
        return f"row {region.row}" + ("" if columns.all() else f", {_cell_of(comparison, region.column)}")
    parts = [
        _lines(noun, lines) for noun, lines in (("row", rows), ("column", columns)) if not _are_all(lines)
    ]
    return ", ".join(parts) or "the whole layer"


def _are_all(lines: Array) -> bool:
    if lines.mean() <= _NEARLY_ALL:
        return False
    return bool(lines.all() or np.ptp(np.flatnonzero(lines)) >= lines.sum())


def _cell_of(comparison: Comparison, column: int) -> str:
    cell = comparison.cell_of_column[column]
    if comparison.weight.group_index is not None:
        return f"group {cell}"
    return _lines("column", comparison.cell_of_column == cell)


def _lines(noun: str, lines: Array) -> str:
    places = np.flatnonzero(lines)
    first, last = places[0], places[-1]
    if first == last:
        return f"{noun} {first}"
    if last - first + 1 == len(places):
        return f"{noun}s {first} to {last}"
    if len(places) <= _LISTED:
        return f"{noun}s {', '.join(map(str, places[:-1]))} and {last}"
    return f"{len(places):,} of the {noun}s {first} to {last}"


def _sample(comparison: Comparison, region: Region) -> _Sample:
    start = region.row - region.row % _SAMPLED_ROWS
    _, levels, grids, wanted = zip(
        *(tiles := list(comparison.tiles(start, start + _SAMPLED_ROWS))), strict=True
    )
    tile = Tile(tiles[0].start, np.concatenate(levels), np.concatenate(grids, axis=1), np.concatenate(wanted))
    picked = region.rows[tile.start : tile.start + len(tile.levels), None] & region.columns
    return _Sample(comparison, tile, comparison.values(tile), picked)


def _accounts(sample: _Sample, region: Region) -> Iterator[tuple[str, str]]:
    """What is seen and its likely cause, the simplest account first."""
    tile, picked = sample.tile, sample.picked
    found, wanted = (each[picked].astype(np.float64) for each in (sample.values, tile.wanted))
    if found.size >= _FEWEST_VALUES:
        if not found.any():
            yield "only zeros", ""
        if np.ptp(tile.levels[picked]) == 0:
            yield "one code throughout", "bytes that were zeroed or never written"
        factor = found @ wanted / (wanted @ wanted)
        if abs(factor) > 0 and sample.fits(sample.values / factor):
            yield f"about {factor:.3g} times its size", "wrong scales" if factor > 0 else "a flipped sign"
        steps = tile.grid[0][:, sample.comparison.cell_of_column]
        offset = np.median((found - wanted) / steps[picked])
        if sample.fits(sample.values - offset * steps):
            yield f"values off by about {offset:+.2g} steps", "wrong zero points"
        yield from _misplaced_parameters(sample)
        yield from _misplaced_lines(sample, region)
        if factor > 0 and sample.fits(sample.values / factor, _LEFT_BY_A_SMALL_FACTOR):
            yield f"about {factor:.3g} times its size", "wrong scales"
    if found.size == 1:
        yield f"{found[0]:.3g} for {wanted[0]:.3g}", "a wrong code"
    error = np.sqrt(np.square(found - wanted).sum() / np.square(wanted).sum())
    yield f"a relative error of {error:.2g}", "wrong codes" if error > 1 and region.cells == 1 else ""


def _misplaced_parameters(sample: _Sample) -> Iterator[tuple[str, str]]:
    comparison, tile = sample.comparison, sample.tile
    for part, name in enumerate(("scales", "zero points")):
        for axis, unit in ((1, "group"), (0, "row")):
            for shift in (1, -1):
                grid = tile.grid.copy()
                grid[part] = np.roll(grid[part], shift, axis)
                if sample.fits(comparison.values(tile._replace(grid=grid))):
                    yield (
                        f"the {name} of the next {unit}" if shift > 0 else f"the {name} of the {unit} before",
                        f"{name} that were shifted",
                    )
    if comparison.counts.max() > 2 * _FEWEST_VALUES:
        values, wanted = sample.values, tile.wanted
        factors = _by_cell(comparison, values * wanted) / _by_cell(comparison, wanted * wanted)
        # Dividing by the factors of unrelated values would only enlarge them.
        if sample.fits(np.where(factors == 0, values, values / factors)):
            yield "the right codes under other scales", "scales that are wrong or in another order"
        if comparison.weight.scheme.zero:
            offsets = _by_cell(comparison, values - wanted) / _by_cell(comparison, np.ones_like(values))
            if sample.fits(values - offsets):
                yield "an offset in each cell", "wrong zero points"


def _by_cell(comparison: Comparison, values: Array) -> Array:
    """Each value replaced by the sum of its cell."""
    cells = comparison.cell_of_column
    return np.array([np.bincount(cells, row)[cells] for row in values])


def _misplaced_lines(sample: _Sample, region: Region) -> Iterator[tuple[str, str]]:
    comparison, tile = sample.comparison, sample.tile
    row = sample.values[region.row - tile.start]
    if region.columns.mean() > 0.5 and len(row) >= _FEWEST_TO_MATCH:
        parts = [_cosines(row, each.wanted) for each in comparison.tiles(0, len(region.rows))]
        if (other := _match(np.concatenate(parts), region.row)) is not None:
            yield (
                f"other rows' values (row {region.row} has row {other}'s)",
                "rows that were swapped or reordered",
            )
    if region.rows.mean() > 0.5 and (columns := _other_column(sample, region)):
        column, other = columns
        is_packing = other // _WORD_COLUMNS == column // _WORD_COLUMNS and region.columns.mean() > 0.25
        cause = "codes packed in another order" if is_packing else "columns that were swapped or reordered"
        yield f"other columns' values (column {column} has column {other}'s)", cause


def holds_another_column(comparison: Comparison, region: Region) -> bool:
    return _other_column(_sample(comparison, region), region) is not None


def _other_column(sample: _Sample, region: Region) -> tuple[int, int] | None:
    tile = sample.tile
    if len(tile.wanted) < _FEWEST_TO_MATCH:
        return None
    sizes = np.linalg.norm(tile.wanted, axis=1, keepdims=True)
    values, wanted = (np.nan_to_num(each / sizes) for each in (sample.values, tile.wanted))
    errors = np.square(values - wanted).sum(axis=0) / np.square(wanted).sum(axis=0)
    column = int(np.nan_to_num(errors * region.columns).argmax())
    scales, zeros, centers = tile.grid[:, :, sample.comparison.cell_of_column]
    ideal = np.nan_to_num((tile.wanted - centers) / scales + zeros, posinf=0, neginf=0)
    # Either the values moved, or the codes alone did, and left their scales behind.
    for found, known in ((values, wanted), (tile.levels, ideal)):
        line = found[:, column] - found[:, column].mean()
        if (other := best_match(line, (known - known.mean(axis=0)).T, column)) is not None:
            return column, other
    return None


def best_match(line: Array, lines: Array, own: int) -> int | None:
    """Which of `lines` this one is, but for rounding. None if that is its `own`, or none."""
    return _match(_cosines(line, lines), own)


def _cosines(line: Array, lines: Array) -> Array:
    with np.errstate(all="ignore"):
        cosines: Array = lines @ line / (np.linalg.norm(lines, axis=1) * np.linalg.norm(line))
    return np.nan_to_num(cosines)


def _match(cosines: Array, own: int) -> int | None:
    best = int(cosines.argmax())
    return best if cosines[best] > _ALIKE and cosines[own] < _UNLIKE else None
