"""The arithmetic that `kernels.encode` states, in plain NumPy. Every kernel must give these bytes."""

import numpy as np

from weighbridge.ir.dtypes import round_to, to_float
from weighbridge.ir.reference import levels
from weighbridge.kernels.encode import SCALE_RANGE, largest_level, search_factors

F32 = np.float32


def round_plainly(values, scheme, multiplier=1.0):
    """One code a byte, and the scales, zero points and centers by cell, for a float32 matrix."""
    height, width = scheme.cell_rows or len(values), scheme.cell_columns or values.shape[1]
    grid = scheme.grid(*values.shape)
    codes, chosen = np.empty(values.shape, np.uint8), []
    for row, column in np.ndindex(grid):
        place = np.s_[row * height : (row + 1) * height, column * width : (column + 1) * width]
        cell = values[place].ravel()
        factors = search_factors(scheme)[: None if scheme.cell_rows else 1]
        candidates = [_candidate(cell, scheme, multiplier, factor) for factor in factors]
        errors = [_error(cell, scheme.element, *candidate[1:]) for candidate in candidates]
        scale, step, zero, center = candidates[np.argmin(errors)]
        codes[place] = _nearest((values[place] - center) / step, scheme.element, zero)[0]
        chosen.append((scale, zero, center))
    scales, zeros, centers = np.array(chosen, F32).T.reshape(3, *grid)
    dtype = scheme.scale_dtype
    centers = round_to(centers, dtype) if scheme.centered else None
    return codes, round_to(scales, dtype), zeros.astype(np.uint8) if scheme.zero else None, centers


def _candidate(cell, scheme, multiplier, factor):
    element, dtype, largest = scheme.element, scheme.scale_dtype, F32(largest_level(scheme.element))
    depth, high = abs(cell.min(initial=0)), cell.max(initial=0)
    reach = largest / F32(2) if element.kind == "int" else largest
    ideal = (high + depth) / largest if scheme.zero else max(high, depth) / reach
    scale = np.clip(ideal * F32(factor / multiplier), *map(F32, SCALE_RANGE[dtype]))
    scale = F32(2 ** np.ceil(np.log2(float(scale)))) if dtype == "F8_E8M0" else _rounded(scale, dtype)
    step, zero = scale * F32(multiplier), F32(element.midpoint)
    if scheme.zero:
        zero = np.rint(min(depth * F32(factor) / step, largest))
    if scheme.centered:
        return scale, step, F32(0), _rounded(-(step * zero), dtype)
    return scale, step, zero, F32(0)


def _rounded(value, dtype):
    return to_float(round_to(np.array([value], F32), dtype), dtype)[0]


def _error(cell, element, step, zero, center):
    errors = _nearest((cell - center) * (F32(1) / step), element, zero)[1] * step - (cell - center)
    # Unlike `sum`, this adds from left to right.
    return np.cumsum(errors * errors, dtype=F32)[-1]


def _nearest(scaled, element, zero):
    """The codes, and the levels less the zero point."""
    if element.kind == "int":
        level = np.rint(np.clip(scaled, -zero, F32(largest_level(element)) - zero))
        return level + zero, level
    table = levels(element)[: element.midpoint]
    table = table[np.isfinite(table)]
    borders, size = (table[1:] + table[:-1]) / 2, np.abs(scaled)
    down, up = np.searchsorted(borders, size, "left"), np.searchsorted(borders, size, "right")
    code = np.where(down % 2, up, down)
    return code + element.midpoint * (scaled < 0), np.copysign(table[code], scaled).astype(F32)
