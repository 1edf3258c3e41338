"""Rounding in which each column makes up for the errors of those rounded before it."""

import numpy as np

from weighbridge.ir.dtypes import Array, round_up
from weighbridge.ir.scheme import Element
from weighbridge.kernels.encode import CellParameters, largest_level
from weighbridge.kernels.fields import fit_width


def round_with_feedback(
    columns: Array, factor: Array, element: Element, parameters: CellParameters
) -> tuple[Array, Array]:
    """Round `[columns, outputs]`, last column first, so as to keep `|factor @ error|` small for each output.

    `factor` is upper triangular, and each output has one cell's parameters. Returns the rounded values, and
    that norm's square.
    """
    from weighbridge.kernels.cpu.feedback import WIDTH, feedback_kernel

    count, outputs = columns.shape
    if factor.shape != (count, count) or parameters.steps.shape != (outputs,) or element.kind == "codebook":
        raise ValueError("feedback needs a square factor, a step for each output, and evenly coded levels")
    span, below = largest_level(element), parameters.zeros
    if element.kind == "float":
        span, below = 2 * span, np.full(outputs, span)
    elif below is None:
        below = np.full(outputs, element.midpoint)
    width = round_up(outputs, WIDTH)
    centers = None if parameters.centers is None else parameters.centers.astype(np.float32)

    def padded(rows: Array) -> Array:
        return np.ascontiguousarray(fit_width(rows, width), np.float32)

    rounded, losses = np.empty((count, width), np.float32), np.zeros(width, np.float32)
    feedback_kernel(element, span)(
        padded(columns if centers is None else columns - centers),
        np.ascontiguousarray(factor, np.float32),
        padded(parameters.steps[None])[0],
        padded(below[None])[0],
        np.empty((count, WIDTH), np.float32),
        rounded,
        losses,
    )
    rounded = rounded[:, :outputs]
    return rounded if centers is None else rounded + centers, losses[:outputs]
