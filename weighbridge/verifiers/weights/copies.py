"""Dense copies of quantized weights: telling one from an original, and how other libraries round them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain

import ml_dtypes
import numpy as np

from weighbridge.ir.dtypes import NUMPY, to_float
from weighbridge.ir.findings import CheckpointError
from weighbridge.ir.tensor import InMemory, Tensor
from weighbridge.ir.weight import Weight
from weighbridge.kernels.decode import Decoded
from weighbridge.kernels.dense import Difference, converted
from weighbridge.verifiers.weights.values import as_values, measure

# Float32 arithmetic in another order, relative to the largest value of a row.
ARITHMETIC_NOISE = 2.0**-19
# A few roundings to bfloat16.
SHORT_NOISE = 2.0**-6
_COPY_SHARE = 0.99
# A row is varied unless this many values make up this share of it.
_FEW_VALUES, _MOSTLY = 3, 0.9
_SAMPLED_LAYERS, _SAMPLED_ROWS = 9, 16


def is_copy(dense: Tensor, difference: Difference) -> bool:
    """Whether a dense matrix matches a quantized one too well to be its original."""
    mostly_equal = difference.not_nearest <= (1 - _COPY_SHARE) * difference.count
    is_noise = max(difference.max_error, difference.relative_error) <= ARITHMETIC_NOISE
    return (mostly_equal or is_noise) and _is_varied(dense)


def is_dequantized_copy(layers: Sequence[tuple[Weight, Tensor]]) -> bool:
    """The layers vote, since one with a wrong scale or zero point looks like an original on its own."""
    sample = layers[:: len(layers) // _SAMPLED_LAYERS + 1]
    return bool(sample) and 2 * sum(_starts_as_copy(*layer) for layer in sample) >= len(sample)


def is_rounded_twice(copy: Tensor, source: Weight | Tensor, difference: Difference) -> bool:
    """Whether every value of `copy` is just what 16-bit arithmetic makes of `source`."""
    return difference.max_error <= SHORT_NOISE and any(
        not measure(copy, values).not_nearest for values in _in_short_arithmetic(source)
    )


def _is_varied(dense: Tensor) -> bool:
    """Any quantizer reproduces most of a ternary or nearly constant matrix, or of one whose values are so
    tiny that its own dtype has only a few of them. A match with those proves nothing.
    """
    rows = to_float(dense.read_rows(0, min(dense.row_count, _SAMPLED_ROWS)), dense.dtype)
    rows = np.where(np.abs(rows) < ml_dtypes.finfo(NUMPY[dense.dtype]).smallest_normal, 0, rows)
    commonest = [np.sort(np.unique(row, return_counts=True)[1])[-_FEW_VALUES:].sum() for row in rows]
    return bool(np.median(commonest) < _MOSTLY * rows.shape[1])


def _starts_as_copy(weight: Weight, dense: Tensor) -> bool:
    rows = min(weight.shape[0], _SAMPLED_ROWS)
    candidates = chain([Decoded(weight)], _in_short_arithmetic(weight))
    try:
        opening = dense.slice_rows(0, rows)
        return any(is_copy(opening, measure(opening, values.slice_rows(0, rows))) for values in candidates)
    except CheckpointError:  # reported with the layer
        return False


def _in_short_arithmetic(source: Weight | Tensor) -> Iterator[Tensor]:
    """Libraries round the product to their working dtype, and some round the scale to it first."""
    for dtype in ("BF16", "F16"):
        yield converted(as_values(source), dtype)
        if isinstance(source, Weight) and not source.centers and source.scheme.global_scale != "row":
            scales = source.scales.read_floats(np.float64)
            scales = scales * source.global_scale.multipliers() if source.global_scale else scales
            scheme = replace(source.scheme, scale_dtype=dtype, global_scale=None)
            rounded = replace(source, scheme=scheme, scales=InMemory(dtype, scales), global_scale=None)
            yield converted(Decoded(rounded), dtype)
