"""What GPTQ and AWQ share: integer weights whose scales and zero points are stored as `[groups, rows]`."""

from functools import lru_cache, partial

import numpy as np

from weighbridge.formats.adapter import Site
from weighbridge.formats.common.settings import Settings
from weighbridge.ir.dtypes import Array
from weighbridge.ir.rearranged import transposed
from weighbridge.ir.scheme import WHOLE, Scheme
from weighbridge.ir.tensor import Computed, Tensor
from weighbridge.ir.weight import Weight
from weighbridge.kernels.fields import pack_down_columns, pack_fields, word_count


def group_width(settings: Settings, key: str) -> int:
    """A config's group size, in which -1 means one group a row."""
    size = settings.integer(key, least=-1)
    if size == 0:
        raise settings.invalid(f"{settings.where}.{key} must be positive, or -1", size)
    return WHOLE if size == -1 else size


def all_fields_equal(words: Tensor, bits: int, value: int) -> bool:
    """Whether every field of a matrix of bit streams holds `value`."""
    row = _equal_fields(words.row_bytes * 8 // bits, bits, value)
    # The first row alone settles it for nearly every asymmetric module.
    return words.read_rows(0, 1).tobytes() == row and all(
        tile.tobytes() == row * len(tile) for tile in words.tiles()
    )


def zero_words(weight: Weight, symmetric_field: int) -> Tensor:
    """The zero points, packed as `[words, groups]`. A symmetric weight gets `symmetric_field` throughout."""
    bits, (rows, groups) = weight.scheme.element.bits, weight.scales.shape
    if weight.zeros is not None:
        return pack_down_columns(weight.zeros, bits)
    column = _equal_fields(rows, bits, symmetric_field)
    return transposed(Computed("I32", (groups, len(column) // 4), partial(_repeated, column)))


@lru_cache(maxsize=64)
def _equal_fields(count: int, bits: int, value: int) -> bytes:
    """One bit stream, in whole words."""
    return pack_fields(np.full((1, count), value, np.uint8), bits, 4 * word_count(count, bits)).tobytes()


def _repeated(row: bytes, start: int, stop: int) -> Array:
    return np.frombuffer(row * (stop - start), np.int32).reshape(stop - start, -1)


def cell_objection(format_name: str, scheme: Scheme, site: Site) -> str | None:
    if scheme.cell_rows != 1:
        return f"{format_name} has scales for each group or row, not for each {scheme.granularity}"
    if scheme.global_scale:
        return f"{format_name} has no global scale"
    if scheme.zero == "float":
        return f"{format_name} holds whole zero points only"
    # Loaders copy the scales into float16 or the model's dtype, which would round anything wider unseen.
    if scheme.scale_dtype != "F16" and (scheme.scale_dtype, site.target.dtype) != ("BF16", "BF16"):
        return f"{format_name}'s loaders keep scales as float16, or as bfloat16 in a bfloat16 model"
    return None
