"""A layer's Hessian, put in the order in which its columns are rounded, damped and factored."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from weighbridge.converters.options import DEFAULT_DAMPING
from weighbridge.ir.dtypes import Array, round_up
from weighbridge.ir.scheme import Scheme
from weighbridge.ir.transform import Transform

# Columns are rounded in runs of this many where no cell sets the width.
_RUN_COLUMNS = 128


@dataclass(frozen=True)
class Curvature:
    """`factor.T @ factor` is the damped Hessian of the columns `order`. The last of them is rounded first.

    Each `run` of the order lies in one scale cell. Columns past the weight's own fill the last run.
    """

    order: Array
    run: int
    factor: torch.Tensor
    # As a share of the mean diagonal.
    damping: float

    def stiffened(self, times: float) -> "Curvature":
        """With `times` the damping, under which GPTQ moves weights less."""
        hessian = self.factor.T @ self.factor
        level = float(hessian.diagonal().double().mean()) / (1 + self.damping)
        factor, damping = _damped_factor(hessian, level, times * self.damping, added=self.damping)
        return replace(self, factor=factor, damping=damping)


def factor_hessian(
    hessian: torch.Tensor, scheme: Scheme, transform: Transform | None, damping: float = DEFAULT_DAMPING
) -> Curvature:
    """`hessian` is finite, and is used up. `transform` is the fixed one that the inputs pass through."""
    if transform is not None:
        block = torch.tensor(transform.matrices()[0].T, dtype=hessian.dtype, device=hessian.device)
        for _ in range(2):
            hessian = (hessian.reshape(-1, transform.size) @ block).reshape(hessian.shape).T
    run, columns = scheme.cell_columns or _RUN_COLUMNS, len(hessian)
    level = float(hessian.diagonal().double().mean()) or 1.0
    padding = round_up(columns, run) - columns
    if padding:
        hessian = torch.nn.functional.pad(hessian, (0, padding, 0, padding))
    order = _order(hessian.diagonal().cpu().numpy(), scheme, run)
    index = torch.from_numpy(order).to(hessian.device)
    # On a GPU, two indices at once would each be expanded to twice the Hessian's size.
    hessian = hessian.index_select(0, index).index_select(1, index)
    return Curvature(order, run, *_damped_factor(hessian, level, damping))


def _damped_factor(
    hessian: torch.Tensor, level: float, damping: float, added: float = 0.0
) -> tuple[torch.Tensor, float]:
    """The damping is doubled until there is a factor. `hessian` has `added` of it already."""
    while True:
        hessian.diagonal().add_((damping - added) * level)
        factor, failed = torch.linalg.cholesky_ex(hessian, upper=True)
        if not failed:
            return factor, damping
        damping, added = 2 * damping, damping


def _order(energies: Array, scheme: Scheme, run: int) -> Array:
    """The columns that matter most are rounded first, while most others can still make up for them.

    Cells stay together, so the stored weight needs no `g_idx`.
    """
    if not scheme.cell_columns:
        return np.argsort(energies, kind="stable")
    cells = energies.reshape(-1, run)
    columns = np.arange(len(energies)).reshape(cells.shape)
    if not fits_transform(scheme):
        columns = np.take_along_axis(columns, np.argsort(cells, axis=1, kind="stable"), axis=1)
    return columns[np.argsort(cells.sum(axis=1), kind="stable")].reshape(-1)


def fits_transform(scheme: Scheme) -> bool:
    """Whether the scheme has WUSH's transform: one matrix for each cell's columns, fitted to the data."""
    return scheme.input_transform is not None and scheme.input_transform.name == "per-block"
