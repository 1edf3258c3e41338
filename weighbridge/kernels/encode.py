"""Round to nearest: scales and codes for dense rows.

The bytes are the same on every CPU and GPU, because the arithmetic is fixed. It is float32 throughout, with
IEEE division, ties to even, and no fused multiply-add. For a cell whose range, zero included, is `low` to
`high`, and for each factor of its search:

    ideal  = (high - low) / largest with zero points, else max(high, -low) / reach
    scale  = ideal * float32(factor / multiplier), clamped to the scale dtype's range and rounded to it
    step   = scale * multiplier
    zero   = round(min(-low * factor / step, largest)), or the midpoint
    center = -(step * zero) rounded to the scale dtype, if the scheme is affine; then zero = 0, x = x - center
    error  = the sum of (nearest_level(x * (1 / step)) * step - x)², added column by column from the left

The first candidate with the least error wins, and a code is that of `nearest_level(x / step)`.
"""

import math
from dataclasses import dataclass
from functools import cache

import numpy as np

from weighbridge.ir.dtypes import ITEM_BYTES, NUMPY, Array, ceil_div, round_to, round_up, to_float
from weighbridge.ir.reference import levels
from weighbridge.ir.scheme import WHOLE, Element, Scheme
from weighbridge.ir.tensor import Tensor
from weighbridge.kernels.fields import fit_width

# Each cell tries its plain scale times these, and keeps the one with the least squared error.
_INTEGER_SEARCH = (1.0, 0.95, 0.9, 0.85)
_FEW_LEVELS_SEARCH = (1.0, 0.9, 0.8, 0.7, 0.6, 0.5)
_FP4_SEARCH = (1.0, 0.92, 1.1, 1.2, 1.35, 1.5)
_POWER_OF_TWO_SEARCH = (1.0, 0.5)
# A codebook is centered on the mean, and scaled by these times the standard deviation. That clips at about
# two deviations, and a model can hang on a few weights ten times as far out. So it is also scaled to these
# shares of the range, with its outermost level on the cell's furthest value.
_DEVIATION_SEARCH, _RANGE_SEARCH = (1.0, 0.92, 1.08, 1.2), (1.0, 0.9, 0.8)
# The least and the greatest positive scale of each dtype. A zero scale breaks loaders that divide by it.
SCALE_RANGE = {
    "BF16": (2.0**-100, 2.0**127),
    "F16": (2.0**-24, 65504.0),
    "F32": (2.0**-100, 2.0**127),
    "F8_E4M3": (2.0**-9, 448.0),
    "F8_E8M0": (2.0**-100, 2.0**127),
}
# The kernels work on so many rows at once.
STRIP_ROWS = 16
_ENTRIES, _INFINITY = 8, 0x7F800000
# One kernel call takes this much of a stored matrix: milliseconds of work, so threads seldom meet at the GIL.
_CALL_BYTES = 8 << 20
# Rows that must be computed first come in smaller tiles, as they pass through several float32 arrays.
COMPUTED_WEIGHTS = 1 << 19
_NOT_GIVEN = np.empty((4, 0, 0), np.float32)
_NO_CODEBOOK = np.zeros((2, _ENTRIES), np.float32)


@dataclass(frozen=True, slots=True)
class CellParameters:
    """One entry a cell. `scales` and `centers` have the scale dtype; `steps` is scale times global."""

    scales: Array
    steps: Array
    zeros: Array | None = None
    centers: Array | None = None


@dataclass(frozen=True, slots=True)
class Encoded:
    """The codes as bit streams, and the rest by [row, cell]. What was not asked for has no columns."""

    stream: Array
    scales: Array
    zeros: Array | None
    centers: Array | None
    errors: Array
    # Both are known only where parameters were chosen.
    is_finite: bool
    is_saturated: bool


@cache
def largest_level(element: Element) -> float:
    return float(np.nanmax(levels(element))) if element.kind != "codebook" else 0.0


def least_exponent(element: Element) -> int:
    """The float32 exponent field of a minifloat's smallest normal number."""
    return 129 - (1 << (element.exponent_bits - 1)) if element.exponent_bits else 127 + element.mantissa_bits


def rows_of_a_call(matrix: Tensor) -> int:
    """How many rows of a dense matrix to read for one call of a kernel."""
    return max(_CALL_BYTES // matrix.row_bytes if matrix.file else COMPUTED_WEIGHTS // matrix.shape[1], 1)


def search_factors(scheme: Scheme) -> tuple[float, ...]:
    element = scheme.element
    if scheme.scale_dtype == "F8_E8M0":
        return _POWER_OF_TWO_SEARCH
    if element.bits > 5:
        return (1.0,)
    if element.kind == "float":
        return _FP4_SEARCH
    return _INTEGER_SEARCH if element.bits > 3 else _FEW_LEVELS_SEARCH


def to_cells(values: Array, height: int, width: int) -> Array:
    """A matrix as one row a cell, in row-major order of the cells. Partial cells are padded with zeros."""
    values = fit_width(values, round_up(values.shape[1], width))
    if height > 1:
        values = np.pad(values, ((0, -len(values) % height), (0, 0)))
        values = values.reshape(-1, height, values.shape[1] // width, width).transpose(0, 2, 1, 3)
    return np.ascontiguousarray(values).reshape(-1, height * width)


def block_extremes(values: Array, height: int, width: int) -> Array:
    """`[lowest, highest]` for each block, row by row, with zero included. A NaN shows in one of them."""
    from weighbridge.kernels.cpu import encode

    patterns = np.ascontiguousarray(values).view(f"i{values.itemsize}")
    extremes = np.empty((ceil_div(len(values), height), ceil_div(values.shape[1], width), 2), patterns.dtype)
    encode.block_extremes(patterns, height, width, extremes)
    return extremes.view(values.dtype).reshape(-1, 2)


def choose_parameters(
    cells: Array,
    scheme: Scheme,
    global_multiplier: float = 1.0,
    codebook: Array | None = None,
    search: bool = True,
    rival: CellParameters | None = None,
) -> CellParameters:
    """Scales, and zero points or centers, for finite float32 cells. A `rival` stays unless it is beaten."""
    trials = search_trials(scheme, global_multiplier, codebook)[: None if search else 1]
    cells = cells.astype(np.float32, copy=False)
    found = encode_rows(cells, "F32", scheme, cells.shape[1], 0, global_multiplier, codebook, trials, rival)
    steps = to_float(found.scales[:, 0], scheme.scale_dtype) * np.float32(global_multiplier)
    zeros, centers = (None if part is None else part[:, 0] for part in (found.zeros, found.centers))
    return CellParameters(found.scales[:, 0], steps, zeros, centers)


def encode_cells(
    cells: Array, element: Element, parameters: CellParameters, codebook: Array | None = None
) -> tuple[Array, Array]:
    """The nearest uint8 code for each value, and each cell's squared error. A step of 0 gives zero values."""
    if len(parameters.steps) != len(cells):
        raise ValueError("each cell needs one step")
    scheme = Scheme(element, 1, WHOLE, "F32", centered=parameters.centers is not None)
    cells = cells.astype(np.float32, copy=False)
    found = encode_rows(
        cells, "F32", scheme, cells.shape[1], 8, 1.0, codebook, None, parameters, measure=True
    )
    return found.stream, found.errors[:, 0]


def search_trials(scheme: Scheme, multiplier: float, codebook: Array | None) -> Array:
    """A gain and a factor for each scale that a cell tries. For a codebook, the factor marks its range."""
    if codebook is None or scheme.element.kind != "codebook":
        return np.array([(factor / multiplier, factor) for factor in search_factors(scheme)], np.float32)
    by_range = [(factor / np.ptp(codebook), 1) for factor in _RANGE_SEARCH]
    return np.array([(factor, 0) for factor in _DEVIATION_SEARCH] + by_range, np.float32)


def encode_rows(
    values: Array,
    dtype: str,
    scheme: Scheme,
    width: int,
    bits: int,
    multiplier: float,
    codebook: Array | None,
    trials: Array | None,
    given: CellParameters | None = None,
    height: int = 1,
    measure: bool = False,
) -> Encoded:
    """One kernel call, from rows as stored to codes in fields of `bits`; 0 asks for no codes.

    Each run of `width` columns takes the best of its `trials` and of what is `given`, which has an entry for
    each block of `height` rows, or one for all.
    """
    from weighbridge.kernels.cpu.candidates import E4M3, E8M0, Settings
    from weighbridge.kernels.cpu.encode import encode_kernel
    from weighbridge.kernels.cpu.lanes import DENSE_KINDS
    from weighbridge.kernels.cpu.strips import RUN, VECTOR

    (rows, columns), element, scale_dtype = values.shape, scheme.element, scheme.scale_dtype
    chooses, is_codebook = trials is not None, element.kind == "codebook"
    table = _NOT_GIVEN if given is None else _table(given, element, ceil_div(rows, height))
    if table.shape[2] == 1 and not (chooses or measure):
        width = RUN
    elif given is not None and table.shape[2] != ceil_div(columns, width):
        raise ValueError("each cell needs one set of parameters")
    if rows < STRIP_ROWS:
        values = np.concatenate([values, np.zeros((STRIP_ROWS - rows, columns), values.dtype)])
    cells, row_bytes = ceil_div(columns, width), ceil_div(columns * bits, 8)
    has_centers = scheme.centered or is_codebook
    scale_bytes = cells * ITEM_BYTES[scale_dtype] * chooses
    sizes = (scale_bytes, cells * chooses * bool(scheme.zero), scale_bytes * has_centers, 4 * cells * measure)
    # A run of odd fields ends in the middle of a vector, so the next one starts there.
    room = round_up(row_bytes + bits % 2 * VECTOR // 2, VECTOR)
    outputs = [np.empty((len(values), size), np.uint8) for size in (room, *sizes)]
    largest = largest_level(element)
    reach = largest / 2 if element.kind == "int" and not scheme.zero else largest
    scale_kind = (DENSE_KINDS | {"F8_E4M3": E4M3, "F8_E8M0": E8M0})[scale_dtype]
    settings = Settings(
        *(DENSE_KINDS[dtype], columns, min(width, columns), min(math.lcm(width, RUN), columns), height),
        *(bits, element.midpoint, element.mantissa_bits, least_exponent(element)),
        *(bool(scheme.zero), scale_kind),
        *map(np.float32, (largest, reach, multiplier, *SCALE_RANGE[scale_dtype])),
    )
    peak, top_scale = encode_kernel(element.kind, has_centers)(
        np.ascontiguousarray(values).view(np.uint8),
        settings,
        table,
        np.empty((0, 2), np.float32) if trials is None else trials,
        _levels_and_borders(codebook) if is_codebook else _NO_CODEBOOK,
        *outputs,
    )
    stream, scales, zeros, centers, errors = (output[:rows] for output in outputs)
    return Encoded(
        fit_width(stream, row_bytes),
        scales.view(NUMPY[scale_dtype]),
        zeros if scheme.zero else None,
        centers.view(NUMPY[scale_dtype]) if has_centers else None,
        errors.view(np.float32),
        peak < _INFINITY,
        top_scale == _top_scale_bits(scale_dtype),
    )


@cache
def _top_scale_bits(dtype: str) -> int:
    return int(_bits(round_to(np.array([SCALE_RANGE[dtype][1]], np.float32), dtype))[0])


def _bits(values: Array) -> Array:
    return values.view(f"u{values.itemsize}")


def _table(given: CellParameters, element: Element, cell_rows: int) -> Array:
    table = np.zeros((4, len(given.steps)), np.float32)
    table[0].view(np.uint32)[:], table[1] = _bits(given.scales), given.steps
    table[2] = element.midpoint if given.zeros is None else given.zeros
    if given.centers is not None:
        table[3] = given.centers
    return table.reshape(4, 1 if len(given.steps) == 1 else cell_rows, -1)


def _levels_and_borders(codebook: Array | None) -> Array:
    if codebook is None or len(codebook) != _ENTRIES:
        raise ValueError("a codebook needs eight entries")
    table = np.zeros((2, _ENTRIES), np.float32)
    table[0] = codebook
    table[1, :-1] = (table[0, :-1] + table[0, 1:]) / 2
    return table
