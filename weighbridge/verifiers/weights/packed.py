"""Comparing two quantized weights without multiplying them out: the same levels, under the same scales."""

import math
from dataclasses import replace

import numpy as np

from weighbridge.ir.dtypes import Array, round_to, same_bytes, to_float
from weighbridge.ir.reference import unpack_reference
from weighbridge.ir.tensor import Tensor, constant, spans
from weighbridge.ir.transform import Transform
from weighbridge.ir.weight import Codes, Factor, Weight
from weighbridge.kernels.centers import as_zero_points, nearest_zeros
from weighbridge.kernels.codes import band_rows, paired_runs, recode
from weighbridge.kernels.decode import cell_values, load_band
from weighbridge.kernels.dense import convert
from weighbridge.kernels.fields import PackedDownColumns
from weighbridge.kernels.scales import SHORT_FLOATS, blank_cells, deciding_scales, round_scales, surely_fit
from weighbridge.verifiers.weights.values import identical

_CELLS_AT_ONCE = 1 << 17
# Of 16-bit scales, which are compared as they are.
_SHORT_CELLS_AT_ONCE = 1 << 20
_LEVELS_AT_ONCE = 1 << 17
# A float32 product or quotient of two numbers that are each rounded to float32.
_TWO_ROUNDINGS = 2.0**-22
_ONE = np.ones(1)


def comparable(found: Weight, wanted: Weight) -> bool:
    """Whether equal levels and scales would mean equal weights."""
    sides = (
        (found.input_transform, wanted.input_transform),
        (found.output_transform, wanted.output_transform),
    )
    factors = zip(found.residual or (None, None), wanted.residual or (None, None), strict=True)
    same_cells = (found.scheme.cell_rows, found.scales.shape) == (
        wanted.scheme.cell_rows,
        wanted.scales.shape,
    )
    if found.centers is None or wanted.centers is None:
        same_centers = not any(
            side.centers is not None and side.centers.read_floats().any() for side in (found, wanted)
        )
    else:
        same_centers = same_cells and _same_numbers(found.centers, wanted.centers)
    return (
        all(_same_transform(*pair) for pair in sides)
        and all(_same_numbers(*pair) for pair in factors)
        and _same_numbers(found.group_index, wanted.group_index)
        and (same_cells or found.group_index is None)
        and same_centers
    )


def same_levels(found: Weight, wanted: Weight) -> bool:
    """Whether `level - zero` is the same for every weight."""
    offset = _code_offset(found, wanted)
    if offset is not None and _same_codes(found.codes, wanted.codes, offset):
        return True
    for start, stop in spans(0, found.shape[0], max(band_rows(found.codes), band_rows(wanted.codes))):
        ours, theirs = (load_band(side, start, stop).unscaled() for side in (found, wanted))
        for rows in spans(0, stop - start, _LEVELS_AT_ONCE // found.shape[1]):
            if not np.array_equal(ours.decode(*rows), theirs.decode(*rows)):
                return False
    return True


def affine_rounding(found: Weight, wanted: Weight) -> bool | None:
    """For integers of which one side is affine: whether scales or centers were rounded.

    None if the levels differ, or anything else by more than rounding.
    """
    sides = (found, wanted)
    if not (found.scheme.is_affine or wanted.scheme.is_affine):
        return None
    if any(side.scheme.element.kind != "int" or side.scheme.reordered or not side.is_plain for side in sides):
        return None
    ours, theirs = (int(unpack_reference(side.codes, 0, 1)[0, 0]) for side in sides)
    offset, changes = ours - theirs, scale_rounding(found, wanted)
    if changes is None:
        return None
    if not (
        _same_codes(found.codes, wanted.codes, offset)
        or same_levels(_counted_from(found, offset), _counted_from(wanted, 0))
    ):
        shifted = _zeros_folded(found, wanted)
        return None if shifted is None else shifted or any(changes)
    if offset == 0 and _same_layout(found, wanted) and _same_origin(found, wanted):
        return any(changes)
    shifted = _centers_shifted(found, wanted, offset)
    return None if shifted is None else shifted or any(changes)


def _zeros_folded(found: Weight, wanted: Weight) -> bool | None:
    """Whether centers moved to become whole zero points, which the other side took off its codes."""
    centered, other = (found, wanted) if found.scheme.is_affine else (wanted, found)
    uncentered = None if other.scheme.is_affine else as_zero_points(centered, None)
    return uncentered[1] > 0 if uncentered and same_levels(uncentered[0], other) else None


def _same_origin(found: Weight, wanted: Weight) -> bool:
    """The quick cases, over the same cells: equal centers, or centers that put zero at the midpoint."""
    if found.centers is None or wanted.zeros is not None:
        return _same_numbers(found.centers, wanted.centers)
    # A power of two, so that float32 holds the product.
    factor, parts = np.float32(-wanted.scheme.element.midpoint), (found.scales, found.centers)
    for rows in spans(0, found.scales.shape[0], _CELLS_AT_ONCE // found.scales.shape[1]):
        scales, centers = (to_float(part.read_rows(*rows), part.dtype) for part in parts)
        with np.errstate(over="ignore"):
            if not np.array_equal(scales * factor, centers):
                return False
    return True


def _counted_from(weight: Weight, zero: int) -> Weight:
    scheme = replace(weight.scheme, zero="float", centered=False)
    return replace(weight, scheme=scheme, zeros=constant("F32", weight.scales.shape, zero), centers=None)


def _centers_shifted(found: Weight, wanted: Weight, offset: int) -> bool | None:
    """Whether the found centers or zero points are only the nearest to the wanted. None if not even that."""
    shifted, indices = False, _common_cells(found, wanted)
    for start, stop in spans(0, found.shape[0], _CELLS_AT_ONCE // len(indices[0])):
        (scales, zeros, centers), (their_scales, their_zeros, their_centers) = (
            _cells(side, index, start, stop) for side, index in zip((found, wanted), indices, strict=True)
        )
        if found.centers is not None:
            with np.errstate(all="ignore"):
                exact = their_centers - (their_zeros + offset) * scales
            if np.array_equal(exact, centers):
                continue
            nearest, change = round_scales(exact, found.centers.dtype)
            agrees = np.array_equal(to_float(nearest, found.centers.dtype), centers)
        else:
            dtype = found.zeros.dtype if found.zeros and found.scheme.zero == "float" else None
            nearest, change = nearest_zeros(their_centers, their_scales, dtype, 0)
            agrees = bool(((nearest + offset == zeros) | (their_scales == 0)).all())
        if change is None or not agrees:
            return None
        shifted |= change > 0
    return shifted


def _cells(weight: Weight, index: Array, start: int, stop: int) -> tuple[Array, Array, Array]:
    """Scales, zero points and centers in float64. What is the same in every cell is one number."""

    def values(cells: Tensor | None, default: int) -> Array:
        if cells is None:
            return np.array(default, np.float64)
        band = cell_values(weight, cells, start, stop)
        return (band if band.shape[1] == len(index) else band[:, index]).astype(np.float64)

    if weight.scheme.is_affine:
        return values(weight.scales, 1), values(None, 0), values(weight.centers, 0)
    return values(weight.scales, 1), values(weight.zeros, weight.scheme.element.midpoint), values(None, 0)


def scale_rounding(found: Weight, wanted: Weight) -> tuple[float, float] | None:
    """The relative change of the global scale, and the largest of a cell's. None if more than rounding."""
    if (of_global := _global_rounding(found, wanted)) is None:
        return None
    global_change, ratio = of_global
    if ratio is _ONE or (ratio == 1).all():
        if _same_layout(found, wanted) and identical(found.scales, wanted.scales):
            return global_change, 0.0
        if _repeats_scales(found, wanted) and (short := _short_change(found, wanted)) is not None:
            return global_change, short
    cell_change, blank = 0.0, blank_cells(wanted) if wanted.scheme.is_microscaled else None
    ours_index, theirs_index = _common_cells(found, wanted)
    for start, stop in spans(0, found.shape[0], _CELLS_AT_ONCE // len(ours_index)):
        factor = ratio[start:stop, None] if ratio.size > 1 else ratio
        with np.errstate(all="ignore"):
            exact = cell_values(wanted, wanted.scales, start, stop)[:, theirs_index] * factor
        stored = cell_values(found, found.scales, start, stop)[:, ours_index]
        if blank is not None:
            exact[blank[start:stop, theirs_index] & (stored == 0)] = 0
        nearest, change = round_scales(exact, found.scales.dtype)
        if change is None or not np.array_equal(to_float(nearest, found.scales.dtype), stored):
            return None
        cell_change = max(cell_change, change)
    return global_change, cell_change


def _global_rounding(found: Weight, wanted: Weight) -> tuple[float, Array] | None:
    """The relative change of the global scale, and the factor that the cells' scales must have taken on."""
    gain = _gain(wanted) / _gain(found)
    ours, theirs = found.global_scale, wanted.global_scale
    if ours is None and theirs is None and gain == 1:
        return 0.0, _ONE
    with np.errstate(all="ignore"):
        ratio = gain * (theirs.multipliers() if theirs else _ONE) / (ours.multipliers() if ours else 1)
        if ours is None or (theirs is not None and ours.values.size != theirs.values.size):
            return 0.0, ratio
        # A power of two may move between the global scale and the cells' at no cost.
        shift = np.exp2(np.rint(np.log2(ratio)))
        if not _is_rounded(ours, theirs or Factor.of(1.0), gain, shift):
            return None
        return float(np.abs(shift / ratio - 1).max()), shift


def _repeats_scales(found: Weight, wanted: Weight) -> bool:
    """Whether 16-bit scales are the nearest to the wanted, each over a whole number of cells of a row."""
    ours, theirs, columns = found.scales, wanted.scales, found.used_columns
    width, their_width = (side.scheme.cell_columns or columns for side in (found, wanted))
    repeats = their_width // width
    if (found.scheme.cell_rows, wanted.scheme.cell_rows, their_width % width) != (1, 1, 0):
        return False
    if ours.shape[1] != theirs.shape[1] * repeats or not {ours.dtype, theirs.dtype} <= SHORT_FLOATS:
        return False
    for run in spans(0, ours.row_count, _SHORT_CELLS_AT_ONCE // ours.shape[1]):
        bits = np.ascontiguousarray(ours.read_rows(*run)).view(np.uint16).reshape(-1)
        changes = bits[1:] != bits[:-1]
        changes[repeats - 1 :: repeats] = False
        if changes.any() or not same_bytes(
            bits[::repeats], convert(theirs.read_rows(*run), theirs.dtype, ours.dtype)
        ):
            return False
    return True


def _short_change(found: Weight, wanted: Weight) -> float | None:
    """The largest change that rounding made to a 16-bit scale. None if it is more, or one is not finite."""
    theirs, dtype, largest = wanted.scales, found.scales.dtype, 0.0
    if surely_fit(theirs, dtype):
        return 0.0
    for run in theirs.runs(0, theirs.row_count, max(_CELLS_AT_ONCE // found.scales.shape[1], 1)):
        exact = deciding_scales(run, theirs.dtype, dtype)
        if not np.isfinite(exact).all() or (change := round_scales(exact, dtype)[1]) is None:
            return None
        largest = max(largest, change)
    return largest


def factor_rounding(found: Factor, wanted: Factor) -> float | None:
    """The relative change of a scale that is the same or its rounded reciprocal, and None for any other."""
    if found.values.size != wanted.values.size or not _is_rounded(found, wanted, 1.0, _ONE):
        return None
    ours, theirs = found.multipliers(), wanted.multipliers()
    with np.errstate(all="ignore"):
        return float(np.where(ours == theirs, 0, np.abs(ours / theirs - 1)).max())


def _is_rounded(found: Factor, wanted: Factor, gain: float, shift: Array) -> bool:
    stored, dtype = found.values.read_floats(np.float64), found.values.dtype
    with np.errstate(all="ignore"):
        exact = wanted.values.read_floats(np.float64)
        exact = exact if found.divides == wanted.divides else 1 / exact
        exact = exact * (shift / gain if found.divides else gain / shift)
        if np.array_equal(to_float(round_to(exact, dtype), dtype, np.float64), stored):
            return True
        if gain != 1:
            return bool((np.abs(stored / exact - 1) <= _TWO_ROUNDINGS).all())
        # Either of two reciprocals may be the one that was rounded from the other.
        back = (shift / stored) if found.divides else 1 / (stored * shift)
        return found.divides != wanted.divides and np.array_equal(
            round_to(back, "F32"), wanted.values.read_floats()
        )


def _gain(weight: Weight) -> float:
    transforms = (weight.input_transform, weight.output_transform)
    return math.prod([t.hadamard_gain() for t in transforms if t and t.kind.name == "hadamard"])


def _same_transform(found: Transform | None, wanted: Transform | None) -> bool:
    if found is None or wanted is None or found is wanted:
        return found is wanted
    if found.kind.name == wanted.kind.name == "hadamard":
        return found.size == wanted.size
    return bool(np.array_equal(found.matrices(), wanted.matrices()))


def _same_numbers(found: Tensor | None, wanted: Tensor | None) -> bool:
    if found is None or wanted is None:
        return found is wanted
    if found.shape != wanted.shape:
        return False
    if isinstance(found, PackedDownColumns) and isinstance(wanted, PackedDownColumns):
        alike = (found.bits, found.padded) == (wanted.bits, wanted.padded)
        if alike and identical(found.words, wanted.words):
            return True
    if found.dtype == wanted.dtype:
        return identical(found, wanted)
    return bool(np.array_equal(found.read_floats(np.float64), wanted.read_floats(np.float64)))


def _same_layout(found: Weight, wanted: Weight) -> bool:
    ours, theirs = found.scheme, wanted.scheme
    return (ours.cell_rows, ours.cell_columns, ours.scale_dtype) == (
        theirs.cell_rows,
        theirs.cell_columns,
        theirs.scale_dtype,
    )


def _common_cells(found: Weight, wanted: Weight) -> tuple[Array, Array]:
    """For each run of columns that lies within one cell of both, its cell in each."""
    columns = found.used_columns
    ours, theirs = (side.scheme.cell_columns or columns for side in (found, wanted))
    starts = np.union1d(np.arange(0, columns, ours), np.arange(0, columns, theirs))
    return starts // ours, starts // theirs


def _code_offset(found: Weight, wanted: Weight) -> int | None:
    """The number by which every found code must exceed the wanted one, if there is such a number."""
    ours, theirs = found.scheme.element, wanted.scheme.element
    if found.codes.columns != wanted.codes.columns or ours.kind != theirs.kind:
        return None
    if ours.kind != "int":
        return 0 if ours == theirs and _same_numbers(found.codebook, wanted.codebook) else None
    if found.zeros is None and wanted.zeros is None:
        return ours.midpoint - theirs.midpoint
    if found.scheme.cell_columns == wanted.scheme.cell_columns and _same_numbers(found.zeros, wanted.zeros):
        return 0
    offsets: set[float] = set()
    indices = _common_cells(found, wanted)
    for start, stop in spans(0, found.shape[0], _CELLS_AT_ONCE // len(indices[0])):
        first, second = (
            side.scheme.element.midpoint
            if side.zeros is None
            else cell_values(side, side.zeros, start, stop)[:, index]
            for side, index in zip((found, wanted), indices, strict=True)
        )
        gaps = np.subtract(first, second, dtype=np.float64)
        offsets.update((float(gaps.min()), float(gaps.max())))
    offset = offsets.pop()
    return int(offset) if not offsets and offset.is_integer() else None


def _same_codes(found: Codes, wanted: Codes, offset: int) -> bool:
    if (found.packing, found.bits, offset) == (wanted.packing, wanted.bits, 0) and identical(
        found.tensor, wanted.tensor
    ):
        return True
    narrow, wide, offset = (wanted, found, offset) if wanted.bits <= found.bits else (found, wanted, -offset)
    # Widening cannot overflow, whatever the codes are; narrowing could hide a difference.
    if not 0 <= offset <= (1 << wide.bits) - (1 << narrow.bits):
        return False
    width = wide.stream_bytes
    for ours, theirs in paired_runs(narrow, wide):
        widened = (
            recode(ours, narrow.columns, narrow.bits, wide.bits, offset) if narrow.bits < wide.bits else ours
        )
        if not same_bytes(widened[:, :width], theirs[:, :width]):
            return False
    return True
