"""Round to nearest: scales and codes for a tile of float32 values."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

import numpy as np

from weighbridge.ir.dtypes import NUMPY, Array, round_to, round_up, to_float
from weighbridge.ir.reference import levels
from weighbridge.ir.scheme import Element, Scheme
from weighbridge.kernels.fields import fit_width

# Each cell tries its plain scale times these, and keeps the one with the least squared error.
_INTEGER_SEARCH = (1.0, 0.95, 0.9, 0.85)
_FEW_LEVELS_SEARCH = (1.0, 0.9, 0.8, 0.7, 0.6, 0.5)
_FP4_SEARCH = (1.0, 0.92, 1.1, 1.2, 1.35, 1.5)
_POWER_OF_TWO_SEARCH = (1.0, 0.5)
_DEVIATION_SEARCH = (1.0, 0.92, 1.08, 1.2)
_RANGE_SEARCH = (1.0, 0.9, 0.8)
# The least and the greatest positive scale of each dtype. A zero scale breaks loaders that divide by it.
_SCALE_RANGE = {
    "BF16": (2.0**-100, 2.0**127),
    "F16": (2.0**-24, 65504.0),
    "F32": (2.0**-100, 2.0**127),
    "F8_E4M3": (2.0**-9, 448.0),
    "F8_E8M0": (2.0**-100, 2.0**127),
}


@dataclass(frozen=True, slots=True)
class CellParameters:
    """One entry a cell. `scales` and `centers` have the scale dtype; `steps` is scale times global."""

    scales: Array
    steps: Array
    zeros: Array | None = None
    centers: Array | None = None


@cache
def largest_level(element: Element) -> float:
    return float(np.nanmax(levels(element))) if element.kind != "codebook" else 0.0


def to_cells(values: Array, height: int, width: int) -> Array:
    """A matrix as one row a cell, in row-major order of the cells. Partial cells are padded with zeros."""
    values = fit_width(values, round_up(values.shape[1], width))
    if height > 1:
        values = np.pad(values, ((0, -len(values) % height), (0, 0)))
        values = values.reshape(-1, height, values.shape[1] // width, width).transpose(0, 2, 1, 3)
    return np.ascontiguousarray(values).reshape(-1, height * width)


def from_cells(cells: Array, height: int, width: int, shape: tuple[int, int]) -> Array:
    padded_width = round_up(shape[1], width)
    blocks = cells.reshape(-1, padded_width // width, height, width).transpose(0, 2, 1, 3)
    return np.ascontiguousarray(blocks.reshape(-1, padded_width)[: shape[0], : shape[1]])


def cell_extremes(cells: Array) -> tuple[Array, Array]:
    """Each cell's lowest and highest value, zero included. A cell that is not finite has a NaN highest."""
    from weighbridge.kernels.cpu import encode

    lowest, highest = np.empty((2, len(cells)), np.float32)
    encode.cell_extremes(_padded(cells), lowest, highest)
    return lowest, highest


def choose_parameters(
    cells: Array,
    scheme: Scheme,
    global_multiplier: float = 1.0,
    codebook: Array | None = None,
    search: bool = True,
    rival: CellParameters | None = None,
) -> CellParameters:
    """Scales, and zero points or centers, for finite float32 cells. A `rival` stays unless it is beaten."""
    element = scheme.element
    trials = (
        _scale_trials(cells, scheme, global_multiplier)
        if element.kind != "codebook" or codebook is None
        else _codebook_trials(cells, scheme.scale_dtype, codebook)
    )
    best, least = rival or next(trials), None
    for candidate in trials if search else ():
        if least is None:
            least = _run(cells, element, best, codebook, None)
        errors = _run(cells, element, candidate, codebook, None)
        better = -(errors < least).view(np.int8)
        np.minimum(least, errors, out=least)
        for kept, new in zip(_searched(best), _searched(candidate), strict=True):
            # A masked copy would branch on every cell, and mispredict.
            kept ^= (kept ^ new) & better
    return best


def encode_cells(
    cells: Array, element: Element, parameters: CellParameters, codebook: Array | None = None
) -> tuple[Array, Array]:
    """The nearest uint8 code for each value, and each cell's squared error."""
    codes = np.empty((len(cells), round_up(cells.shape[1], 8)), np.uint8)
    errors = _run(cells, element, parameters, codebook, codes)
    return codes[:, : cells.shape[1]], errors


def store_scales(ideal: Array, dtype: str) -> Array:
    """Positive, finite scales of `dtype` near the ideal ones. Powers of two round up, so as not to clip."""
    ideal = np.clip(ideal, *_SCALE_RANGE[dtype], dtype=np.float32)
    if dtype == "F8_E8M0":
        ideal = ((ideal.view(np.uint32) + np.uint32(0x7FFFFF)) & np.uint32(0x7F800000)).view(np.float32)
    return _nearest_e4m3(ideal) if dtype == "F8_E4M3" else round_to(ideal, dtype)


def _nearest_e4m3(values: Array) -> Array:
    """For positive float32 values in range. The dtype's own cast takes one number at a time."""
    exponent = np.maximum(values.view(np.uint32) >> 23, 121)
    # At this size one float32 step is one E4M3 step, so the sum rounds for us.
    rounder = (exponent + 20) << 23
    codes: Array = (values + rounder.view(np.float32)).view(np.uint32) - rounder + ((exponent - 121) << 3)
    return codes.astype(np.uint8).view(NUMPY["F8_E4M3"])


def _scale_trials(cells: Array, scheme: Scheme, multiplier: float) -> Iterator[CellParameters]:
    element, (lowest, highest) = scheme.element, cell_extremes(cells)
    if element.kind == "float":
        ideal = np.maximum(highest, -lowest) / np.float32(largest_level(element))
    elif scheme.zero:
        ideal = (highest - lowest) / np.float32(largest_level(element))
    else:
        ideal = np.maximum(highest, -lowest) / np.float32(largest_level(element) / 2)
    for factor in _search_factors(scheme):
        scales = store_scales(ideal * np.float32(factor / multiplier), scheme.scale_dtype)
        steps = to_float(scales, scheme.scale_dtype) * np.float32(multiplier)
        zeros = None
        if scheme.zero:
            zeros = np.clip(np.rint(-lowest * factor / steps), 0, largest_level(element)).astype(np.uint8)
        if zeros is not None and scheme.is_affine:
            # Whole steps from zero, so that the codes can go on to a format with zero points.
            yield CellParameters(
                scales, steps, np.zeros_like(zeros), round_to(-steps * zeros, scheme.scale_dtype)
            )
        else:
            yield CellParameters(scales, steps, zeros)


def _codebook_trials(cells: Array, dtype: str, codebook: Array) -> Iterator[CellParameters]:
    means, deviations = cells.mean(axis=1), cells.std(axis=1)
    for factor in _DEVIATION_SEARCH:
        scales = store_scales(deviations * np.float32(factor), dtype)
        yield CellParameters(scales, to_float(scales, dtype), centers=round_to(means, dtype))
    # Those clip at about two deviations, and a model can hang on a few weights ten times as far out.
    # These put the outermost level on the cell's furthest value.
    lowest, highest = cell_extremes(cells)
    is_high = highest - means > means - lowest
    furthest, level = np.where(is_high, highest, lowest), np.where(is_high, codebook[-1], codebook[0])
    for factor in _RANGE_SEARCH:
        scales = store_scales((highest - lowest) * np.float32(factor / np.ptp(codebook)), dtype)
        steps = to_float(scales, dtype)
        yield CellParameters(scales, steps, centers=round_to(furthest - level * steps, dtype))


def _search_factors(scheme: Scheme) -> tuple[float, ...]:
    element = scheme.element
    if scheme.scale_dtype == "F8_E8M0":
        return _POWER_OF_TWO_SEARCH
    if element.bits > 5:
        return (1.0,)
    if element.kind == "float":
        return _FP4_SEARCH
    return _INTEGER_SEARCH if element.bits > 3 else _FEW_LEVELS_SEARCH


def _searched(parameters: CellParameters) -> list[Array]:
    parts = (parameters.scales, parameters.steps, parameters.zeros, parameters.centers)
    return [part.view(f"i{part.itemsize}") for part in parts if part is not None]


def _padded(cells: Array) -> Array:
    return fit_width(cells.astype(np.float32, copy=False), round_up(cells.shape[1], 8))


def _run(
    cells: Array, element: Element, parameters: CellParameters, codebook: Array | None, codes: Array | None
) -> Array:
    from weighbridge.kernels.cpu.encode import encode_kernel

    offsets = parameters.centers if element.kind == "codebook" else parameters.zeros
    if element.kind == "int" and parameters.centers is not None:
        cells = cells - parameters.centers.astype(np.float32)[:, None]
    if offsets is None:
        offsets = np.full(len(cells), element.midpoint if element.kind == "int" else 0)
    table = np.zeros(8, np.float32) if codebook is None else np.array(codebook, np.float32)
    if not (len(parameters.steps) == len(offsets) == len(cells) and table.shape == (8,)):
        raise ValueError("each cell needs one step and one offset, and a codebook eight entries")
    errors = np.empty(len(cells), np.float32)
    encode_kernel(element, largest_level(element), codes is not None)(
        _padded(cells),
        np.ascontiguousarray(parameters.steps, np.float32),
        np.ascontiguousarray(offsets, np.float32),
        table,
        errors,
        np.empty((0, 0), np.uint8) if codes is None else codes,
    )
    return errors
