"""Reading `qweight`, `qzeros` and `scales`, in GPTQ's layout and in AWQ's. auto-round writes both."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from weighbridge.formats.common.reading import FLOATS, Module, Reader, is_plain_order
from weighbridge.formats.common.transposed import all_fields_equal
from weighbridge.ir.dtypes import Array, ceil_div
from weighbridge.ir.rearranged import transposed
from weighbridge.ir.scheme import WHOLE, Scheme, integer
from weighbridge.ir.tensor import Tensor, mapped
from weighbridge.ir.weight import Codes, Packing, Weight
from weighbridge.kernels.decode import read_group_index
from weighbridge.kernels.fields import INTERLEAVE, PackedDownColumns, word_count

# GPTQ's versions. The first stores each zero point less one.
V1, V2 = "gptq", "gptq_v2"
_INT4 = integer(4)
_NIBBLE_OF_ROW = tuple(INTERLEAVE.index(row) for row in range(8))


@dataclass(frozen=True, slots=True)
class LayerSettings:
    bits: int
    cell_columns: int
    symmetric: bool
    # Whether the columns may be assigned to groups in any order.
    desc_act: bool


def read_column_stream(module: Module, layer: LayerSettings, version: str, reader: Reader) -> Weight:
    bits, headers_only = layer.bits, reader.source.headers_only
    packed = module.take_matrix("qweight", ("I32",))
    rows, (columns, spare_bits) = packed.shape[1], divmod(packed.shape[0] * 32, bits)
    listed = module.tensors.get("g_idx")
    if listed is not None and word_count(listed.size, bits) == packed.shape[0]:
        columns, spare_bits = listed.size, 0
    if spare_bits or (listed is not None and listed.size != columns):
        message = "the shape does not fit the config's bits"
        expected = listed and [word_count(listed.size, bits), rows]
        raise module.fault("tensor-shape", "qweight", message, packed, expected, list(packed.shape))
    width = WHOLE if layer.cell_columns > columns else layer.cell_columns
    groups = ceil_div(columns, width or columns)
    scales = module.take("scales", FLOATS, (groups, rows))
    words = module.take("qzeros", ("I32",), (groups, word_count(rows, bits)))
    is_symmetric = layer.symmetric if headers_only else _is_symmetric(module, words, layer, version)
    group_index = _group_index(module, layer, (groups, columns), reader)
    scheme = Scheme(
        integer(bits),
        1,
        width,
        scales.dtype,
        None if is_symmetric else "int",
        reordered=group_index is not None,
    )
    weight = Weight(
        module.name,
        (rows, columns),
        scheme,
        Codes(packed, Packing.COLUMN_STREAM, bits, rows, columns),
        transposed(scales),
        zeros=None if is_symmetric else _zero_points(words, bits, rows, version),
        group_index=group_index,
    )
    if not headers_only:
        read_group_index(weight)
    return weight


def read_interleaved(module: Module, width: int, has_zeros: bool, headers_only: bool) -> Weight:
    packed = module.take_matrix("qweight", ("I32",))
    rows, columns = 8 * packed.shape[1], packed.shape[0]
    if columns % (width or 1):
        message = "the config's group size does not divide the columns"
        raise module.fault("tensor-shape", "qweight", message, packed, f"a multiple of {width}", columns)
    groups = columns // (width or columns)
    scales = module.take("scales", FLOATS, (groups, rows))
    zeros = None
    if has_zeros or "qzeros" in module.tensors:
        words = module.take("qzeros", ("I32",), (groups, rows // 8))
        if has_zeros if headers_only else not all_fields_equal(words, _INT4.bits, _INT4.midpoint):
            if not has_zeros:
                message = "the config denies zero points, but these are not all the midpoint"
                raise module.fault("zero-point-invalid", "qzeros", message, words)
            zeros = PackedDownColumns(with_nibbles(transposed(words), _NIBBLE_OF_ROW), _INT4.bits, rows)
    return Weight(
        module.name,
        (rows, columns),
        Scheme(_INT4, 1, width, scales.dtype, zero=None if zeros is None else "int"),
        Codes(packed, Packing.INTERLEAVED, _INT4.bits, rows, columns),
        transposed(scales),
        zeros=zeros,
    )


def with_nibbles(words: Tensor, order: Sequence[int]) -> Tensor:
    """Words whose nibble i is nibble `order[i]` of the given ones."""
    return mapped(words, "I32", partial(_gather_nibbles, order=order))


def _gather_nibbles(words: Array, order: Sequence[int]) -> Array:
    result = np.zeros_like(words)
    for place, origin in enumerate(order):
        result |= (words >> 4 * origin & 15) << 4 * place
    return result


def _is_symmetric(module: Module, words: Tensor, layer: LayerSettings, version: str) -> bool:
    midpoint = integer(layer.bits).midpoint
    stored = {V1: midpoint - 1, V2: midpoint}
    if all_fields_equal(words, layer.bits, stored[version]):
        return True
    if not layer.symmetric:
        return False
    other = V2 if version == V1 else V1
    if all_fields_equal(words, layer.bits, stored[other]):
        message = "the zero points are those of GPTQ's other version, so loaders would disagree by a step"
        raise module.fault("gptq-version-mismatch", "qzeros", message, words, version, other)
    message = "the config says sym, but the zero points are not all the midpoint, and vLLM would ignore them"
    raise module.fault("zero-point-invalid", "qzeros", message, words)


def _zero_points(words: Tensor, bits: int, rows: int, version: str) -> Tensor:
    down_columns = transposed(words)
    if version == V2:
        return PackedDownColumns(down_columns, bits, rows)
    if 32 % bits:
        return mapped(
            PackedDownColumns(down_columns, bits, rows), "U8", lambda fields: (fields + 1) % (1 << bits)
        )
    # Version 1 subtracts from the whole word, so a zero point of 0 has borrowed from its neighbour.
    one_in_each_field = np.uint32(0xFFFFFFFF // ((1 << bits) - 1))
    restored = mapped(
        down_columns, "I32", lambda run: (run.view(np.uint32) + one_in_each_field).view(np.int32)
    )
    return PackedDownColumns(restored, bits, rows)


def _group_index(
    module: Module, layer: LayerSettings, size: tuple[int, int], reader: Reader
) -> Tensor | None:
    groups, columns = size
    is_declared = layer.desc_act and groups > 1
    if "g_idx" not in module.tensors and not is_declared:
        return None
    index = module.take("g_idx", ("I32", "I64"), (columns,))
    if reader.source.headers_only:
        return index if is_declared else None
    if is_plain_order(index, layer.cell_columns):
        return None
    if not layer.desc_act:
        message = "g_idx reorders the columns, but the config does not say desc_act, so vLLM would ignore it"
        reader.note("gptq-order-undeclared", "error", message, module.name, "Set desc_act to true.")
    return index
