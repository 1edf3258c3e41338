"""One GPTQ module's tensors, from a Weight."""

from functools import partial

import numpy as np

from weighbridge.formats.common.packed_words import V1
from weighbridge.formats.common.transposed import zero_words
from weighbridge.ir.dtypes import Array
from weighbridge.ir.rearranged import transposed
from weighbridge.ir.tensor import Computed, Tensor, cast
from weighbridge.ir.weight import Weight
from weighbridge.kernels.codes import as_column_stream


def write_weight(weight: Weight, version: str) -> dict[str, Tensor]:
    """Version 1 is written for symmetric weights only."""
    scheme, columns = weight.scheme, weight.shape[1]
    plain_order = Computed("I32", (columns,), partial(_plain_order, scheme.cell_columns or columns))
    return {
        "qweight": as_column_stream(weight.codes),
        "qzeros": transposed(zero_words(weight, scheme.element.midpoint - (version == V1))),
        "scales": transposed(weight.scales),
        "g_idx": cast(weight.group_index or plain_order, "I32"),
    }


def _plain_order(width: int, start: int, stop: int) -> Array:
    return (np.arange(start, stop) // width).astype(np.int32)
