"""GPTQ (arXiv:2210.17323): columns are rounded in turn, and those still to come make up for the errors.

With the Hessian as `U.T @ U` and `U` upper triangular, the output error is `|U @ E|` for a weight error `E`.
Row j of that involves only columns from j on, so going from last to first needs no inverse of the Hessian.
Matrices here, `E` among them, are transposed: `[columns, outputs]`.
"""

from dataclasses import dataclass

import numpy as np
import torch

from weighbridge.converters.quantizing.calibration.curvature import Curvature, fits_transform
from weighbridge.converters.quantizing.calibration.wush import fit_block
from weighbridge.ir.dtypes import Array, round_up
from weighbridge.ir.scheme import Scheme
from weighbridge.ir.tensor import spans
from weighbridge.kernels.encode import CellParameters, choose_parameters, encode_cells
from weighbridge.kernels.feedback import round_with_feedback

# Errors cross from one panel to the next in a large product on the device, and within a panel in small ones.
_PANEL_COLUMNS = 256
# As a share of the layer's largest weight. Beside an input a thousand times the others, making up for its
# error in one small column would take a huge weight there, which ruins that column's group.
_LARGEST_MOVE = 0.5
# A group tries its plain scale times these, and keeps the one with the least output error.
_INTEGER_TRIALS = (1.0, 0.95, 0.9, 0.85, 0.8, 0.72)
_FEW_LEVELS_TRIALS = (1.0, 0.9, 0.8, 0.7, 0.6, 0.5)
_FP4_TRIALS = (1.0, 0.92, 0.84, 1.1, 1.2, 1.35, 1.5)
_POWER_OF_TWO_TRIALS = (1.0, 0.5)


@dataclass(frozen=True)
class Rounded:
    """One code a byte, and parameters in the shape of the scheme's grid."""

    codes: Array
    scales: Array
    zeros: Array | None = None
    transforms: Array | None = None
    # Of the weights themselves, not of the outputs.
    squared_error: float = 0.0
    worst_error: float = 0.0
    centers: Array | None = None


def round_matrix(
    values: Array,
    curvature: Curvature,
    scheme: Scheme,
    multiplier: float,
    dtype: str,
    fixed: CellParameters | None = None,
) -> Rounded:
    """Quantize float32 `[outputs, columns]`. `dtype` is that of a fitted transform.

    A group's scale is chosen when its turn comes. Larger cells come with theirs, as the grid `fixed`.
    """
    (outputs, width), order, run = values.shape, curvature.order, curvature.run
    columns = np.zeros((len(order), outputs), np.float32)
    columns[:width] = values.T
    columns = columns[order]
    furthest = _LARGEST_MOVE * max(float(values.max()), -float(values.min()))
    codes = np.empty((outputs, len(order)), np.uint8)
    chosen: dict[int, CellParameters] = {}
    transforms: dict[int, Array] = {}
    errors = curvature.factor.new_empty(columns.shape)
    for start, stop in reversed(list(spans(0, len(order), round_up(_PANEL_COLUMNS, run)))):
        carried = (curvature.factor[start:stop, stop:] @ errors[stop:]).cpu().numpy()
        factor = np.ascontiguousarray(curvature.factor[start:stop, start:stop].cpu().numpy())
        panel = columns[start:stop]
        for first, last in reversed(list(spans(0, stop - start, run))):
            own, places = factor[first:last, first:last], order[start + first : start + last]
            cell = int(places[0]) // run if scheme.cell_columns else 0
            # The panel's later rows hold their errors by now.
            owed = carried[first:last] + factor[first:last, last:] @ panel[last:]
            move = np.linalg.inv(own.astype(np.float64)).astype(np.float32) @ owed
            wanted = panel[first:last] + move.clip(-furthest, furthest)
            if fits_transform(scheme):
                transforms[cell] = fit_block(wanted, own, dtype)
                wanted, own = _in_basis(transforms[cell], wanted, own)
            if fixed is None:
                chosen[cell], rounded = _round_group(wanted, own, scheme, multiplier)
            else:
                chosen[cell] = _for_each_output(fixed, cell, scheme.cell_rows or outputs, outputs)
                rounded = round_with_feedback(wanted, own, scheme.element, chosen[cell])[0]
            codes[:, places] = encode_cells(np.ascontiguousarray(rounded.T), scheme.element, chosen[cell])[0]
            panel[first:last] -= transforms[cell].T.astype(np.float32) @ rounded if transforms else rounded
        errors[start:stop] = torch.from_numpy(panel)
    codes = np.ascontiguousarray(codes[:, :width])
    sizes = float(errors.norm(dim=1).square().sum()), float(errors.norm(torch.inf))
    if fixed is not None:
        return Rounded(codes, fixed.scales, fixed.zeros, None, *sizes, fixed.centers)
    cells = [chosen[cell] for cell in sorted(chosen)]
    return Rounded(
        codes,
        np.stack([cell.scales for cell in cells], axis=1),
        _side_by_side([cell.zeros for cell in cells]),
        np.stack([transforms[cell] for cell in sorted(transforms)]) if transforms else None,
        *sizes,
        _side_by_side([cell.centers for cell in cells]),
    )


def _side_by_side(columns: list[Array | None]) -> Array | None:
    present = [column for column in columns if column is not None]
    return np.stack(present, axis=1) if present else None


def _in_basis(transform: Array, wanted: Array, factor: Array) -> tuple[Array, Array]:
    """A block's weights and Cholesky factor, for inputs that have passed through `transform`."""
    moved = np.linalg.inv(transform).T.astype(np.float32) @ wanted
    return moved, np.linalg.qr(factor @ transform.T).R


def _round_group(
    wanted: Array, factor: Array, scheme: Scheme, multiplier: float
) -> tuple[CellParameters, Array]:
    # A plain scale depends on a cell's extremes alone. The kernels take cells eight values wide.
    extremes = np.zeros((wanted.shape[1], 8), np.float32)
    extremes[:, 0], extremes[:, 1] = wanted.min(axis=0), wanted.max(axis=0)
    trials = [
        choose_parameters(extremes * share, scheme, multiplier, search=False) for share in _trials(scheme)
    ]
    losses = [round_with_feedback(wanted, factor, scheme.element, trial)[1] for trial in trials]
    winners = np.arange(len(extremes)), np.argmin(losses, axis=0)
    tried = CellParameters(
        np.stack([trial.scales for trial in trials], axis=1),
        np.stack([trial.steps for trial in trials], axis=1),
        _side_by_side([trial.zeros for trial in trials]),
        _side_by_side([trial.centers for trial in trials]),
    )
    best = _picked(tried, winners)
    return best, round_with_feedback(wanted, factor, scheme.element, best)[0]


def _trials(scheme: Scheme) -> tuple[float, ...]:
    if scheme.scale_dtype == "F8_E8M0":
        return _POWER_OF_TWO_TRIALS
    if scheme.element.bits > 5:
        return (1.0,)
    if scheme.element.kind == "float":
        return _FP4_TRIALS
    return _INTEGER_TRIALS if scheme.element.bits > 3 else _FEW_LEVELS_TRIALS


def _for_each_output(grid: CellParameters, cell: int, height: int, outputs: int) -> CellParameters:
    return _picked(grid, (np.arange(outputs) // height, cell))


def _picked(grid: CellParameters, places: tuple[Array, Array | int]) -> CellParameters:
    zeros, centers = (None if part is None else part[places] for part in (grid.zeros, grid.centers))
    return CellParameters(grid.scales[places], grid.steps[places], zeros, centers)
