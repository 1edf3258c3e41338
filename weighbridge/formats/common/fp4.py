"""What the NVFP4 and MXFP4 formats share: packed E2M1 codes, and stacks of transforms."""

import numpy as np

from weighbridge.formats.common.reading import Module
from weighbridge.ir.dtypes import same_bytes
from weighbridge.ir.scheme import FP4, NVFP4_ACTIVATIONS, SCALED_MXFP4_ACTIVATIONS, TransformKind
from weighbridge.ir.tensor import Computed, Tensor
from weighbridge.ir.transform import Transform, classify
from weighbridge.ir.weight import Codes, Packing

GROUP_SIZES = {"F8_E4M3": 16, "F8_E8M0": 32}
# How WUSH and FP-Quant quantize activations, by the dtype of the weight's scales.
SCALED_ACTIVATIONS = {"F8_E4M3": NVFP4_ACTIVATIONS, "F8_E8M0": SCALED_MXFP4_ACTIVATIONS}


def take_codes(module: Module, part: str, group_size: int) -> Codes:
    packed = module.take_matrix(part, ("U8", "F4_X2"))
    rows, columns = packed.shape[0], 2 * packed.shape[1]
    if columns % group_size:
        message = "the columns are not a whole number of groups"
        raise module.fault("tensor-shape", part, message, packed, f"a multiple of {group_size}", columns)
    return Codes(packed.view("U8"), Packing.STREAM, FP4.bits, rows, columns)


def classify_stack(blocks: Tensor, headers_only: bool = False) -> Transform | None:
    """`classify`, which here also knows a stack of diagonal matrices for one factor a column."""
    count, size = blocks.shape[:2]
    if headers_only:
        return Transform(TransformKind("shared" if count == 1 else "per-block", size), blocks)
    values = blocks.read()
    # Most stacks repeat one matrix, which then need not be widened to float64 thousands of times.
    is_repeated = same_bytes(values[1:], values[:-1])
    transform = classify(blocks.slice_rows(0, 1) if is_repeated else blocks)
    if (
        transform is None
        or is_repeated
        or np.count_nonzero(values) != np.count_nonzero(values.diagonal(0, 1, 2))
    ):
        return transform
    diagonals = Computed(
        blocks.dtype,
        (count, size),
        lambda start, stop: np.ascontiguousarray(blocks.read_rows(start, stop).diagonal(0, 1, 2)),
    )
    return classify(diagonals.reshape(count * size, 1, 1))
