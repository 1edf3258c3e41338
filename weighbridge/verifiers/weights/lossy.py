"""Judging new codes against the dense original, by the noise that the layer itself shows."""

import math
from dataclasses import dataclass, replace
from enum import Enum, auto

import numpy as np

from weighbridge.ir.dtypes import Array
from weighbridge.ir.tensor import Tensor
from weighbridge.ir.weight import Weight
from weighbridge.kernels.decode import Decoded
from weighbridge.kernels.dense import Difference
from weighbridge.kernels.deviations import Comparison, Fit
from weighbridge.kernels.gpu.device import Gpu
from weighbridge.kernels.screening import rounding_error
from weighbridge.verifiers.weights.causes import describe, holds_another_column, place_of
from weighbridge.verifiers.weights.evidence import FEW_BITS, Evidence, Region, trends
from weighbridge.verifiers.weights.values import locate, measure

# Calibrated methods trade weight error for output error: GPTQ reaches 2.8 times that of rounding.
_MARGIN, _CODEBOOK_MARGIN = 4.0, 2.0
_LEAST_ERROR, _MOST_ERROR = 2.0**-8, 1.25
# No quantizer moves a weight by much more than the layer's largest.
_LARGEST_MOVE = 1.25
# Of a row's squared size, and over the squared error of rounding the row or its layer.
_LOST_ROW, _ROW_MARGIN = 0.6, 36.0
_RESIDUAL_MARGIN = 1.5
# In smallest scales: the error that a layer has whose weights are too small for its scales.
_UNDERFLOW = 4
# A whole layer may change size by this, and by this share of its squared error: noise meets the clipping.
_LEAST_GROWTH, _GROWTH_OF_NOISE, _STANDARD_ERRORS = 0.005, 0.25, 7.0
# A whole layer's mean deviation, over its noise.
_MOST_OFFSET = 0.4
# A table of vectors holds few of the combinations of its levels: IQ1_S spends 1.4 bits on six levels.
_VECTOR_MARGIN = 1.25
# Where columns have this noise, a few of them must be this far past their limit.
_NOISY_COLUMN, _FEW_COLUMNS, _CERTAIN_COLUMN = 0.1, 8, 2.0
# In steps past the nearest code: what no arithmetic explains, and what no tuning of the rounding does.
_STRAY, _UNTUNED = 0.25, 1.25
# The share of rows and of columns with deviations, beyond which they lie throughout the layer.
_SPREAD = 0.25
# GPTQ's first column has nothing to make up for. It has at most this share of a typical one's deviations.
_QUIET = 0.02
# Where a typical column has this many, none is spared by chance.
_MANY_MISSES = 12
_MANY_CELLS, _RARE = 0.05, 8
_FEWEST_CELLS = 20
# Fitting a scale to codes already chosen, as llama.cpp does, enlarges it too, but spoils fewer than these.
_REFITTED = 0.015
_CHANCE, _SHORTEST_RUN = 1e-4, 4
_WITHIN_NOISE = "the reference's values, to within the layer's own noise"


class Kind(Enum):
    """What a layer is faulted for, or doubted for."""

    UNEXPLAINED = "the layer is further from the reference than its scheme can explain"
    UNLIKE_PEERS = "the codes stray from the reference, and those of the layer's peers do not"
    OTHER_WEIGHTS = "the codes were chosen for other weights than the reference's, such as a fine-tune's"
    ZEROED = "whole columns are zero, which is sound only if their inputs are never active"
    UNSETTLED = "the weights cannot tell whether calibration or a fault moved these codes"


@dataclass(frozen=True, slots=True)
class Objection:
    kind: Kind
    expected: str
    found: str
    is_certain: bool = True


class Habit(Enum):
    """Where a layer's codes are not the nearest ones."""

    NOWHERE = auto()
    # Too few, and too near, to prove anything.
    BARELY = auto()
    # In a row or a column, or a block of them.
    IN_PLACES = auto()
    # In few rows or few columns, but here and there, as GPTQ leaves them when it has little to do.
    SCATTERED = auto()
    # Throughout, but so thinly that a column may be spared by chance.
    THINLY = auto()
    # Throughout but for a column, as GPTQ leaves them.
    AFTER_A_COLUMN = auto()
    # In every column, as auto-round leaves them.
    EVERYWHERE = auto()


@dataclass(frozen=True, slots=True)
class Straying:
    """The codes that are not the nearest. Only a layer's peers can say if they are its quantizer's work."""

    habit: Habit
    found: str = ""
    # Whether some lie further off than any tuning of the rounding moves them.
    is_far: bool = False


@dataclass(frozen=True, slots=True)
class Assessment:
    difference: Difference
    limit: float
    objection: Objection | None
    straying: Straying | None = None


def assess(weight: Weight, original: Tensor, doubt: float = 0.0, gpu: Gpu | None = None) -> Assessment:
    """`doubt` is the share by which the original's values may themselves be off."""
    evidence, harmed = _beside_residual(Evidence(Comparison(weight, original, doubt), gpu))
    is_whole = weight.is_plain and not evidence.zeroed.any()
    difference = evidence.difference if is_whole else measure(Decoded(weight), original)
    margin = _CODEBOOK_MARGIN if weight.scheme.element.kind == "codebook" else _MARGIN
    margin *= _VECTOR_MARGIN if weight.vector_coded else 1
    with np.errstate(all="ignore"):
        rounding = _relative_rounding(evidence)
        limit = min(margin * rounding + _LEAST_ERROR + doubt, _MOST_ERROR)
        if not math.isfinite(difference.squared_error + evidence.difference.squared_error):
            found = str(locate(Decoded(weight), original))
            return Assessment(
                difference, limit, Objection(Kind.UNEXPLAINED, "finite values of the reference's size", found)
            )
        if evidence.is_cleared:
            objection = _too_far(evidence, difference, limit) or _lost_rows(evidence, rounding) or harmed
            return Assessment(difference, limit, objection, None if objection else Straying(Habit.NOWHERE))
        objection = (
            _stuck_columns(evidence)
            or _outliers(evidence)
            or _too_far(evidence, evidence.difference if weight.is_plain else difference, limit)
            or _bias(evidence)
            or _lost_rows(evidence, rounding)
            or _lost_peak(evidence)
            or harmed
        )
        if objection:
            return Assessment(difference, limit, objection)
        straying = _straying(evidence)
        doubts = _zeroed_columns(evidence), _other_weights(evidence, straying), _noisy_columns(evidence)
    gravest = max(filter(None, doubts), key=lambda each: each.is_certain, default=None)
    return Assessment(difference, limit, gravest, straying)


def _beside_residual(evidence: Evidence) -> tuple[Evidence, Objection | None]:
    """Codes are chosen either for what a residual leaves, or first, and then it must lessen their errors."""
    comparison, weight = evidence.comparison, evidence.comparison.weight
    if weight.residual is None:
        return evidence, None
    bare = replace(weight, scheme=replace(weight.scheme, residual_rank=0), residual=None)
    alone = Evidence(Comparison(bare, comparison.original, comparison.doubt))
    if alone.row_misses.sum() > evidence.row_misses.sum():
        return evidence, None
    usual = alone.row_errors + _LEAST_ERROR**2 * alone.row_sizes.mean()
    usual += weight.used_columns * (_UNDERFLOW * comparison.least_scale) ** 2
    scores = evidence.row_errors / (_RESIDUAL_MARGIN * usual)
    rows = _lines(scores, scores, weight.used_columns)
    found = rows and f"a larger error with it than without, in {place_of(comparison, rows)}"
    return alone, Objection(Kind.UNEXPLAINED, "a residual that lessens the error", found) if found else None


def _relative_rounding(evidence: Evidence) -> float:
    weight, sizes = evidence.comparison.weight, evidence.row_sizes
    errors = evidence.row_roundings
    if weight.scheme.cell_rows != 1:
        errors = rounding_error(weight.scheme, sizes, evidence.largest, weight.shape[1])
    return math.sqrt(errors.sum() / sizes.sum()) if 0 < sizes.sum() < math.inf else 0.0


def _stuck_columns(evidence: Evidence) -> Objection | None:
    if not evidence.stuck.any():
        return None
    region = Region(np.ones(len(evidence.row_errors), bool), evidence.stuck, 0, int(evidence.stuck.argmax()))
    return Objection(Kind.UNEXPLAINED, _WITHIN_NOISE, describe(evidence.comparison, region))


def _outliers(evidence: Evidence) -> Objection | None:
    """Cells, rows or columns. One fault often shows in all three, and the one that fits it best is named."""
    width, by_column = len(evidence.zeroed), _trending_columns(evidence)
    by_row = _lines(*trends(evidence.comparison.weight.scheme, Fit(*evidence.row_fits), width), width)
    if by_column and _may_be_noise(evidence, by_column):
        by_column = None
    regions = [evidence.trending, evidence.noisy, by_row, by_column]
    failed = [region for region in regions if region and region.weight]
    if evidence.clipped.cells > max(evidence.trending.cells, evidence.noisy.cells):
        failed = [evidence.clipped]
    if not failed:
        return None
    return Objection(
        Kind.UNEXPLAINED, _WITHIN_NOISE, describe(evidence.comparison, max(failed, key=_aptness))
    )


def _aptness(region: Region) -> float:
    """Cells can follow any fault, and so can the whole layer. A few lines that come near them say more."""
    is_vague = region.cells > 1 or region.rows.mean() * region.columns.mean() > 1 - _SPREAD
    return region.weight / 2 if is_vague else region.weight


def _trending_columns(evidence: Evidence) -> Region | None:
    rows, scheme = len(evidence.row_errors), evidence.comparison.weight.scheme
    # A column's own deviations gave its noise, so that noise is no floor here.
    lines = _lines(*trends(scheme, evidence.column_fits, rows, 1 / (1 + evidence.column_noise)), rows)
    return lines and replace(lines, rows=lines.columns, columns=lines.rows, row=0, column=lines.row)


def _noisy_columns(evidence: Evidence) -> Objection | None:
    region = _trending_columns(evidence)
    if region is None:
        return None
    return Objection(Kind.UNSETTLED, _WITHIN_NOISE, describe(evidence.comparison, region), is_certain=False)


def _lines(scores: Array, explained: Array, length: int) -> Region | None:
    failed = scores > 1
    if not failed.any():
        return None
    worst = int(np.where(failed, scores, 0).argmax())
    return Region(
        failed,
        np.ones(length, bool),
        worst,
        worst=float(scores[worst]),
        weight=float(explained[failed].sum()),
    )


def _may_be_noise(evidence: Evidence, region: Region) -> bool:
    """GPTQ moves a column by the errors of others, which may resemble it, and with few levels such noise
    can fill its range. But that leaves all columns noisy, and it befalls only a few, far apart.
    """
    has_few_levels = evidence.comparison.weight.scheme.element.bits <= FEW_BITS
    return (
        bool(np.median(evidence.column_noise) > _NOISY_COLUMN)
        and region.worst < _CERTAIN_COLUMN * (2 if has_few_levels else 1)
        and region.columns.sum() < max(_FEW_COLUMNS, len(region.columns) / 100)
        and _longest_run(region.columns) < _SHORTEST_RUN
        and not holds_another_column(evidence.comparison, region)
    )


def _longest_run(marks: Array) -> int:
    edges = np.flatnonzero(np.diff(marks, prepend=False, append=False))
    return int((edges[1::2] - edges[::2]).max())


def _too_far(evidence: Evidence, difference: Difference, limit: float) -> Objection | None:
    if difference.relative_error <= limit and difference.max_error <= _LARGEST_MOVE + limit:
        return None
    if difference.worst <= _UNDERFLOW * evidence.comparison.least_scale:
        return None
    rows, width = np.ones(len(evidence.row_errors), bool), np.ones(len(evidence.zeroed), bool)
    found = describe(evidence.comparison, Region(rows, width, int(evidence.row_errors.argmax())))
    return Objection(
        Kind.UNEXPLAINED, f"a relative error up to {limit:.3g}", f"{difference.relative_error:.3g}: {found}"
    )


def _bias(evidence: Evidence) -> Objection | None:
    """A quantizer's deviations cancel on the whole. Those of wrong scales or zero points do not."""
    fit = Fit(*evidence.row_fits.sum(axis=1, dtype=np.float64))
    if not fit.energy:
        return None
    # Rows without deviations were not summed, and are as large as the others.
    summed = np.count_nonzero(evidence.row_fits[Fit._fields.index("total")]) / evidence.row_fits.shape[1]
    noise = math.sqrt(max(float(fit.energy) / (summed * evidence.comparison.weight.size), 1))
    growth, error = float(fit.along / fit.size) * summed, evidence.difference.relative_error
    chance = _STANDARD_ERRORS * noise / math.sqrt(fit.size) if fit.size else math.inf
    most = max(_LEAST_GROWTH + _GROWTH_OF_NOISE * error**2 + evidence.comparison.doubt, chance)
    if abs(growth) > most:
        found = f"about {1 + growth:.3g} times its size in the whole layer, as from wrong scales"
        return Objection(Kind.UNEXPLAINED, f"the reference's size, to within {most:.1%}", found)
    offset = abs(float(fit.offset)) / math.sqrt(fit.total)
    if offset > noise * max(_STANDARD_ERRORS, _MOST_OFFSET * math.sqrt(evidence.comparison.weight.size)):
        found = f"a mean error of {fit.offset / fit.total:.3g} in the whole layer, as from wrong zero points"
        return Objection(Kind.UNEXPLAINED, "errors that cancel", found)
    return None


def _lost_rows(evidence: Evidence, rounding: float) -> Objection | None:
    """Under a scale that is far too large, the nearest codes are zeros."""
    usual = np.maximum(evidence.row_roundings, rounding**2 * evidence.row_sizes.mean())
    usual += len(evidence.zeroed) * evidence.comparison.least_scale**2
    scores = evidence.row_errors / np.maximum(_ROW_MARGIN * usual, _LOST_ROW * evidence.row_sizes)
    # Noise adds to a row. It never cancels it.
    scores *= evidence.row_misses < _SPREAD / 2 * len(evidence.zeroed)
    region = _lines(scores, scores, len(evidence.zeroed))
    expected = "rows that keep most of the reference's"
    return Objection(Kind.UNEXPLAINED, expected, describe(evidence.comparison, region)) if region else None


def _lost_peak(evidence: Evidence) -> Objection | None:
    if evidence.lost_peak is None:
        return None
    found = "a code near zero, or of the other sign, in row {}, column {}".format(*evidence.lost_peak)
    return Objection(Kind.UNEXPLAINED, "the largest weight of each row", found)


def _zeroed_columns(evidence: Evidence) -> Objection | None:
    """GPTQ zeroes a column whose input was zero throughout its calibration. Those lie scattered."""
    zeroed = evidence.zeroed
    if not zeroed.any():
        return None
    longest = _longest_run(zeroed)
    share = (zeroed.sum() - longest + 1) / (len(zeroed) - longest + 1)
    is_run = longest >= _SHORTEST_RUN and len(zeroed) * share**longest < _CHANCE
    region = Region(np.ones(len(evidence.row_errors), bool), zeroed, 0, int(zeroed.argmax()))
    found = f"only zeros in {place_of(evidence.comparison, region)}"
    is_certain = is_run or zeroed.mean() > 1 - _SPREAD / 2
    return Objection(
        Kind.UNEXPLAINED if is_certain else Kind.ZEROED, "the reference's values", found, is_certain
    )


def _straying(evidence: Evidence) -> Straying:
    by_row, by_column, worst = evidence.row_misses, evidence.column_misses, evidence.straying
    rows, columns = by_row > 0, by_column > 0
    if min(rows.mean(), columns.mean()) <= _SPREAD:
        if worst.worst > _STRAY:
            is_solid = by_row.sum() > _SPREAD * rows.sum() * columns.sum()
            found = describe(evidence.comparison, replace(worst, rows=rows, columns=columns))
            return Straying(Habit.IN_PLACES if is_solid else Habit.SCATTERED, found)
        if zeroed := _zeroed_columns(evidence):
            return Straying(Habit.IN_PLACES, zeroed.found)
        return Straying(Habit.BARELY if rows.any() else Habit.NOWHERE)
    typical, habit = np.median(by_column), Habit.EVERYWHERE
    if by_column[~evidence.zeroed].min(initial=np.inf) <= _QUIET * typical:
        habit = Habit.AFTER_A_COLUMN if typical >= _MANY_MISSES else Habit.THINLY
    cell = place_of(evidence.comparison, _worst_cell(evidence))
    share = by_row.sum() / evidence.comparison.weight.size
    found = f"{share:.2%} of the codes not the nearest, by up to {worst.worst:.2g} steps in {cell}"
    return Straying(habit, found, worst.worst > _UNTUNED)


def _worst_cell(evidence: Evidence) -> Region:
    worst, cells = evidence.straying, evidence.comparison.cell_of_column
    rows = np.arange(len(evidence.row_errors)) == worst.row
    return replace(worst, rows=rows, columns=cells == cells[worst.column], cells=1)


def _other_weights(evidence: Evidence, straying: Straying) -> Objection | None:
    """GPTQ leaves a column alone, and tuned rounding moves no weight by more than a step, under scales no
    larger than the original needs. Weights that were trained on do neither.
    """
    if straying.habit is not Habit.EVERYWHERE:
        return None
    comparison = evidence.comparison
    if straying.is_far:
        # With few levels, some methods train the codes on purpose.
        is_certain = comparison.weight.scheme.element.bits > FEW_BITS
        expected = "codes within a step of the nearest, or a column that has only the nearest"
        if np.count_nonzero(evidence.row_excess > _UNTUNED) > 1:
            return Objection(Kind.OTHER_WEIGHTS, expected, straying.found, is_certain)
        found = describe(comparison, _worst_cell(evidence))
        return Objection(Kind.UNEXPLAINED if is_certain else Kind.UNSETTLED, expected, found, is_certain)
    if evidence.row_misses.sum() < _REFITTED * comparison.weight.size:
        return None
    cells, over = evidence.opening_cells, evidence.slightly_over
    if not comparison.doubt and over >= max(_MANY_CELLS * cells, _RARE * evidence.far_over, _FEWEST_CELLS):
        found = f"{over / cells:.0%} of them slightly larger, and {straying.found}"
        return Objection(Kind.OTHER_WEIGHTS, "scales no larger than the reference needs", found)
    return None
