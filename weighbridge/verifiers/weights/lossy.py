"""Judging new codes: how much error a scheme explains, and of what kind."""

import math
from dataclasses import dataclass, replace

import numpy as np

from weighbridge.ir.findings import CheckpointError
from weighbridge.ir.scheme import Scheme
from weighbridge.ir.tensor import Tensor
from weighbridge.ir.transform import hadamard
from weighbridge.kernels.dense import Difference
from weighbridge.kernels.quantize import Rounding
from weighbridge.verifiers.weights.values import Sums, locate, measure_sums

# Calibrated methods trade weight error for output error: GPTQ reaches 2.8 times that of rounding.
_MARGIN, _CODEBOOK_MARGIN = 4.0, 2.0
_LEAST_ERROR, _MOST_ERROR = 2.0**-8, 1.25
# What the signs alone leave of a normal distribution.
_ONE_BIT_ERROR = 0.6
# No quantizer moves a weight by much more than the layer's largest.
_LARGEST_MOVE = 1.25
# Clipping shrinks a layer. But zeros, or another layer's weights, keep nothing of it.
_SHRINK_MARGIN, _MOST_SHRINKAGE = 1.5, 0.6
_ROW_MARGIN, _COLUMN_MARGIN = 6.0, 3.0
# Quantizers zero single columns that calibration never reached, so columns are judged in runs.
_FEWEST_COLUMNS = 32
_ROWS_EXAMINED = 8
# Weights on NVFP4's grid leave it under another global scale, by the rounding of their E4M3 scales.
_E4M3_ERROR = 0.026
_MIXED_COLUMNS = 32

# What the scheme explains, and what was found in its place.
Objection = tuple[str, str]


@dataclass(frozen=True, slots=True)
class Assessment:
    difference: Difference
    limit: float
    objection: Objection | None


def assess(scheme: Scheme, found: Tensor, wanted: Tensor) -> Assessment:
    difference, sums = measure_sums(found, wanted)
    rounding = _rounding_error(scheme, wanted, difference.squared_size)
    margin = _CODEBOOK_MARGIN if scheme.element.kind == "codebook" else _MARGIN
    limit = min(margin * rounding + _LEAST_ERROR, _MOST_ERROR)
    objection = None
    if not (difference.relative_error <= limit and difference.max_error <= _LARGEST_MOVE + limit):
        worst = f"{difference.relative_error:.3g}; the worst is {locate(found, wanted)}"
        objection = f"a relative error up to {limit:.3g}", worst
    elif difference.worst:
        objection = (
            _bias(difference, sums, rounding)
            or _ruined_columns(scheme, sums, rounding)
            or _ruined_row(scheme, wanted, sums, rounding)
        )
    return Assessment(difference, limit, objection)


def _rounding_error(scheme: Scheme, wanted: Tensor, squared_size: float) -> float:
    """The relative error of rounding `wanted` to the nearest levels of `scheme`."""
    element = scheme.element
    if element.kind == "int" and element.bits == 1:
        return _ONE_BIT_ERROR
    scale_dtype = scheme.scale_dtype if scheme.is_nvfp4 or scheme.is_microscaled else "F32"
    plain = Scheme(element, scheme.cell_rows, scheme.cell_columns, scale_dtype, scheme.zero and "int")
    if element.kind == "float" and element.exponent_bits == 0:
        plain = replace(plain, element=replace(element, kind="int"))
    roundings = [Rounding("", wanted, plain)]
    if (scheme.input_transform or scheme.output_transform) and element.kind != "codebook":
        # Weights that were quantized before lie on the grid until a transform mixes them.
        roundings.append(Rounding("", wanted, plain, hadamard(math.gcd(wanted.shape[1], _MIXED_COLUMNS))))
    try:
        squared_error = max(rounding.nearest_error() for rounding in roundings)
    except CheckpointError:
        return 0.0
    error = math.sqrt(squared_error / squared_size) if squared_size > 0 else 0.0
    return max(error, _E4M3_ERROR) if plain.is_nvfp4 else error


def _bias(difference: Difference, sums: Sums, rounding: float) -> Objection | None:
    """A quantizer's errors cancel on the whole. Those of wrong scales or zero points do not."""
    most = min(max(_SHRINK_MARGIN * rounding, (2 * rounding) ** 2) + _LEAST_ERROR, _MOST_SHRINKAGE)
    growth = sums.errors_times_values.sum() / difference.squared_size
    if abs(growth) > most:
        return f"the reference's size, to within {most:.1%}", f"{1 + growth:.3g} times its size"
    offset = sums.errors.sum() / math.sqrt(difference.count * difference.squared_size)
    if abs(offset) > most:
        return (
            f"a mean error within {most:.3g} of a typical weight",
            f"{offset:.3g}, as from wrong zero points",
        )
    return None


def _ruined_columns(scheme: Scheme, sums: Sums, rounding: float) -> Objection | None:
    """One group with wrong scales in every row, such as the last, hides in the error of a wide layer."""
    width, count = max(scheme.cell_columns, _FEWEST_COLUMNS), len(sums.column_squared_sizes)
    starts = np.arange(0, count, width)
    sizes = np.add.reduceat(sums.column_squared_sizes, starts)
    growth = np.add.reduceat(sums.column_errors_times_values, starts) / np.maximum(sizes, sizes.mean())
    worst, most = int(np.abs(growth).argmax()), max(_MOST_SHRINKAGE, _COLUMN_MARGIN * rounding)
    if abs(growth[worst]) <= most:
        return None
    first = int(starts[worst])
    found = f"a change of {growth[worst]:+.0%} in columns {first} to {min(first + width, count) - 1}"
    return f"the reference's size in each run of columns, to within {most:.0%}", found


def _ruined_row(scheme: Scheme, wanted: Tensor, sums: Sums, rounding: float) -> Objection | None:
    """A few rows that have little to do with the reference's hide in the error of a large layer."""
    # A small row may share its scales with larger ones.
    yardsticks = np.maximum(sums.squared_sizes, sums.squared_sizes.mean())
    is_unlike = np.abs(sums.errors_times_values) >= _MOST_SHRINKAGE * sums.squared_sizes
    relative = np.sqrt(sums.squared_errors / yardsticks) * is_unlike
    for row in map(int, np.argsort(-relative)[:_ROWS_EXAMINED]):
        if relative[row] <= _ROW_MARGIN * (rounding + _LEAST_ERROR):
            break
        # Only rounding the row's own cells shows whether an outlier in them is to blame.
        height = scheme.cell_rows or len(relative)
        first = row - row % height
        cells = wanted.slice_rows(first, min(first + height, len(relative)))
        own = _rounding_error(scheme, cells, float(yardsticks[row]) * cells.shape[0])
        if relative[row] > (most := _ROW_MARGIN * max(own, rounding)):
            return f"a relative error up to {most:.3g} in each row", f"{relative[row]:.3g} in row {row}"
    return None
