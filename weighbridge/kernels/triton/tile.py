"""Decoding Q in registers, for every program that needs it.

A field is a few consecutive codes of a row, loaded as one integer. Indices are tensors of any rank that
broadcast against each other.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl

jit: Callable[[Callable[..., Any]], Any] = triton.jit


@dataclass(frozen=True)
class Form:
    """What a kernel is compiled for. Most fields are those of `Geometry`."""

    kind: str
    bits: int
    exponent_bits: int
    mantissa_bits: int
    # Magnitudes from this one up are NaN; 0 means that the element has none.
    first_nan: int
    columns: int
    codes_per_field: int
    # The length of a row in items of `stream`: fields, or 32-bit words where codes straddle them.
    row_items: int
    cell_rows: int
    cell_columns: int
    cells_per_row: int
    run: int
    byte_scales: bool
    # "none", "int" or "float"
    zero: str
    centered: bool
    # "none", "multiplies" or "divides"
    factor: str
    # The interpreter truncates to bfloat16, and multiplies bfloat16 matrices wrongly.
    interpreted: bool


@jit
def _load(pointers: tl.tensor, inside: tl.tensor, exact_fit: tl.constexpr) -> tl.tensor:
    return tl.load(pointers) if exact_fit else tl.load(pointers, inside, other=0)


@jit
def load_fields(
    stream: tl.tensor, rows: tl.tensor, fields: tl.tensor, form: tl.constexpr, exact_fit: tl.constexpr
) -> tl.tensor:
    """`exact_fit` promises that no field lies past the end of a row."""
    row_start = stream + rows.to(tl.int64) * form.row_items
    if 32 % form.bits == 0:
        loaded = _load(row_start + fields, fields < form.row_items, exact_fit).to(tl.int32)
    else:
        offset = fields * (form.codes_per_field * form.bits)
        word, shift = offset // 32, offset % 32
        low = _load(row_start + word, word < form.row_items, exact_fit).to(tl.uint32, bitcast=True)
        high = _load(row_start + word + 1, word < form.row_items, exact_fit)
        loaded = (low >> shift.to(tl.uint32)).to(tl.int32, bitcast=True) | ((high << 1) << (31 - shift))
    return loaded


@jit
def _minifloat_values(codes: tl.tensor, form: tl.constexpr) -> tl.tensor:
    magnitude = codes & ((1 << (form.bits - 1)) - 1)
    sign = (codes >> (form.bits - 1)) << 31
    if form.exponent_bits == 0:
        values = (magnitude.to(tl.float32).to(tl.int32, bitcast=True) | sign).to(tl.float32, bitcast=True)
    else:
        # Set into a float32, the fields are off by the difference of the biases, subnormals included.
        tiny = ((magnitude << (23 - form.mantissa_bits)) | sign).to(tl.float32, bitcast=True)
        values = tiny * 2.0 ** (128 - (1 << (form.exponent_bits - 1)))
    if form.first_nan > 0:
        values = tl.where(magnitude < form.first_nan, values, float("nan"))
    return values


@jit
def _with_factor(cells: tl.tensor, factors: tl.tensor, rows: tl.tensor, form: tl.constexpr) -> tl.tensor:
    if form.factor != "none":
        factor = tl.broadcast_to(tl.load(factors + rows), cells.shape)
        cells = tl.div_rn(cells, factor) if form.factor == "divides" else cells * factor
    return cells


@jit
def decode(
    loaded: tl.tensor,
    place: tl.tensor,
    rows: tl.tensor,
    fields: tl.tensor,
    first: tl.tensor,
    parameters: tl.tensor,
    form: tl.constexpr,
    width: tl.constexpr,
) -> tl.tensor:
    """Float32 Q for the code at `place` in each loaded field. Past the last column it is 0.

    The fields lie in the `width` columns from `first`, which is a multiple of `width`.
    """
    scales, zeros, centers, cell_of_column, factors, scale_values, codebook = parameters
    columns = fields * form.codes_per_field + place
    # Cells are looked up once for the tile, once for a field, or else once for each code.
    if form.run >= width:
        probe = first
    elif form.run >= form.codes_per_field:
        probe = fields * form.codes_per_field
    else:
        probe = columns
    if form.columns % width != 0:
        probe = tl.minimum(probe, form.columns - 1)
    cell = tl.load(cell_of_column + probe) if form.run == 1 else probe // form.cell_columns
    cells = (rows // form.cell_rows).to(tl.int64) * form.cells_per_row + cell
    scale = tl.load(scales + cells)
    scale = tl.load(scale_values + scale.to(tl.int32)) if form.byte_scales else scale.to(tl.float32)
    codes = (loaded >> (place * form.bits)) & ((1 << form.bits) - 1)
    if form.kind == "int":
        # In the mantissa of 2**23 a code becomes a float without the slow conversion instruction.
        biased = (codes | 0x4B000000).to(tl.float32, bitcast=True)
        if form.zero == "none":
            values = biased - (8388608.0 + (1 << (form.bits - 1)))
        elif form.zero == "int":
            values = biased - (8388608.0 + tl.load(zeros + cells).to(tl.float32))
        else:
            values = (biased - 8388608.0) - tl.load(zeros + cells).to(tl.float32)
    elif form.kind == "float":
        values = _minifloat_values(codes, form)
    else:
        values = tl.load(codebook + codes)
    values = values * _with_factor(scale, factors, rows, form)
    if form.centered:
        values += _with_factor(tl.load(centers + cells).to(tl.float32), factors, rows, form)
    if form.columns % width != 0:
        values = tl.where(columns < form.columns, values, 0.0)
    return values


@jit
def round_to(values: tl.tensor, dtype: tl.constexpr, form: tl.constexpr) -> tl.tensor:
    """Float32 values to the nearest of `dtype`."""
    if form.interpreted and dtype == tl.bfloat16:
        pattern = values.to(tl.int32, bitcast=True)
        rounded = ((pattern + 0x7FFF + ((pattern >> 16) & 1)) >> 16).to(tl.int16).to(dtype, bitcast=True)
    else:
        rounded = values.to(dtype)
    return rounded
