"""The programs that read a band of codes as it is stored: dequantizing, and the screen of new codes.

`kernels/gpu/bands.py` prepares their arguments. Rows count from the band's first, which is `skipped` rows
into its cell.
"""

from dataclasses import dataclass

import triton.language as tl

from weighbridge.kernels.triton.numbers import (
    DtypeName,
    is_finite,
    minifloat_code,
    minifloat_value,
    narrow,
    whole_number,
    widen,
)
from weighbridge.kernels.triton.tile import jit


@dataclass(frozen=True)
class Storage:
    """What the programs are compiled for. A dtype is empty where the weight lacks the part."""

    kind: str
    bits: int
    exponent_bits: int
    mantissa_bits: int
    # Magnitudes from this one up are NaN; 0 means that the element has none.
    first_nan: int
    scale_dtype: DtypeName
    zero_dtype: DtypeName
    center_dtype: DtypeName
    # What a row's factor does: "none", "multiplies" or "divides" the scale, or multiplies "last".
    factor: str


@jit
def _levels(
    row: tl.tensor, columns: tl.tensor, inside: tl.tensor, codebook: tl.tensor, form: tl.constexpr
) -> tl.tensor:
    offset = columns * form.bits
    field = tl.load(row + (offset >> 3), inside, other=0).to(tl.int32)
    if 8 % form.bits != 0:
        straddles = inside & ((offset & 7) + form.bits > 8)
        field |= tl.load(row + (offset >> 3) + 1, straddles, other=0).to(tl.int32) << 8
    codes = (field >> (offset & 7)) & ((1 << form.bits) - 1)
    if form.kind == "int":
        levels = codes.to(tl.float32)
    elif form.kind == "float":
        levels = minifloat_value(codes, form.exponent_bits, form.mantissa_bits)
        if form.first_nan > 0:
            levels = tl.where((codes & 0x7F) < form.first_nan, levels, float("nan"))
    else:
        levels = tl.load(codebook + codes)
    return levels


@jit
def _cells(
    scales: tl.tensor,
    zeros: tl.tensor,
    centers: tl.tensor,
    factor_at: tl.tensor,
    places: tl.tensor,
    form: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The terms of `((level - zero) * scale + center) * last`. Absent ones change no bit of it."""
    scale = widen(tl.load(scales + places), form.scale_dtype)
    zero, last = tl.zeros_like(scale), tl.full(scale.shape, 1, tl.float32)
    center = tl.full(scale.shape, -(1 << 31), tl.int32).to(tl.float32, bitcast=True)
    if form.kind == "int":
        if form.zero_dtype != "":
            zero = widen(tl.load(zeros + places), form.zero_dtype)
        else:
            zero += 1 << (form.bits - 1)
    if form.center_dtype != "":
        center = widen(tl.load(centers + places), form.center_dtype)
    if form.factor == "last":
        last *= tl.load(factor_at)
    elif form.factor == "multiplies":
        scale *= tl.load(factor_at)
    elif form.factor == "divides":
        scale = tl.div_rn(scale, last * tl.load(factor_at))
    return scale, zero, center, last


@jit
def decode_program(
    stream: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    centers: tl.tensor,
    factors: tl.tensor,
    codebook: tl.tensor,
    row_bytes: int,
    width: int,
    skipped: int,
    cell_rows: int,
    cell_columns: int,
    cells_per_row: int,
    cell_of_column: tl.tensor,
    target: tl.tensor,
    not_finite: tl.tensor,
    form: tl.constexpr,
    indexed: tl.constexpr,
    dtype: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """`not_finite` is set if a value is NaN or infinite."""
    across = (width + block - 1) // block
    row = tl.program_id(0) // across
    columns = tl.program_id(0) % across * block + tl.arange(0, block)
    inside, nearest = columns < width, tl.minimum(columns, width - 1)
    cells = tl.load(cell_of_column + nearest) if indexed else nearest // cell_columns
    places = (row + skipped) // cell_rows * cells_per_row + cells
    scale, zero, center, last = _cells(scales, zeros, centers, factors + row, places, form)
    levels = _levels(stream + row * row_bytes, columns, inside, codebook, form)
    values = ((levels - zero) * scale + center) * last
    tl.store(target + row * width + columns, narrow(values, dtype), inside)
    tl.store(not_finite + tl.zeros_like(columns), 1, inside & ~is_finite(values))


@jit
def screen_program(
    stream: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    centers: tl.tensor,
    factors: tl.tensor,
    codebook: tl.tensor,
    row_bytes: int,
    width: int,
    skipped: int,
    cell_rows: int,
    cell_columns: int,
    cells_per_row: int,
    original: tl.tensor,
    sums: tl.tensor,
    largest: float,
    slack: float,
    most_error: float,
    step_error: float,
    relative_error: float,
    form: tl.constexpr,
    dtype: tl.constexpr,
    block: tl.constexpr,
    lanes: tl.constexpr,
) -> None:
    """A program gives one row's `RowSums`, from `block` cells at a time."""
    row = tl.program_id(0)
    errors, suspects = tl.zeros((block,), tl.float32), tl.zeros((block,), tl.int32)
    sizes, roundings, worsts, peaks = errors, errors, errors, errors
    for first_cell in range(0, cells_per_row, block):
        cells = first_cell + tl.arange(0, block)
        places = (row + skipped) // cell_rows * cells_per_row + tl.minimum(cells, cells_per_row - 1)
        scale, zero, center, last = _cells(scales, zeros, centers, factors + row, places[:, None], form)
        scale, center = scale * last, center * last
        inverse = tl.where(tl.abs(scale) > 1e-37, tl.div_rn(tl.full(scale.shape, 1, tl.float32), scale), 0.0)
        error = tl.zeros((block, lanes), tl.float32)
        size, worst, peak, missed = error, error, error, tl.zeros((block, lanes), tl.int32)
        for first in range(0, cell_columns, lanes):
            place = first + tl.arange(0, lanes)[None, :]
            columns = cells[:, None] * cell_columns + place
            inside = (place < cell_columns) & (columns < width)
            weight = widen(tl.load(original + row * width + columns, inside, other=0), dtype)
            level = _levels(stream + row * row_bytes, columns, inside, codebook, form)
            ideal = tl.minimum((weight - center) * inverse + zero, largest)
            if form.kind == "int":
                ideal = tl.maximum(ideal, 0.0)
                nearest = tl.abs(whole_number(ideal) - ideal)
            else:
                ideal = tl.maximum(ideal, 0.0 - largest)
                code = minifloat_code(tl.abs(ideal), form.exponent_bits, form.mantissa_bits)
                best = minifloat_value(code, form.exponent_bits, form.mantissa_bits)
                nearest = tl.abs(best - tl.abs(ideal))
            further = tl.abs(level - ideal) - nearest
            missed |= (inside & (further > slack * tl.abs(ideal - zero))).to(tl.int32)
            gap = tl.where(inside, (level - zero) * scale + center - weight, 0.0)
            error, size = error + gap * gap, size + weight * weight
            worst, peak = tl.maximum(worst, tl.abs(gap)), tl.maximum(peak, tl.abs(weight))
        cell_error, cell_size, cell_peak = tl.sum(error, 1), tl.sum(size, 1), tl.max(peak, 1)
        counts = tl.minimum(tl.maximum(width - cells * cell_columns, 0), cell_columns).to(tl.float32)
        rounding = cell_peak * cell_peak * (counts * step_error) + relative_error * cell_size
        suspects |= tl.max(missed, 1) | tl.where(cell_error <= most_error * cell_size, 0, 1)
        errors, sizes = errors + cell_error, sizes + cell_size
        roundings += tl.minimum(rounding, cell_size)
        worsts, peaks = tl.maximum(worsts, tl.max(worst, 1)), tl.maximum(peaks, cell_peak)
    at, row_error, row_size = sums + 6 * row, tl.sum(errors), tl.sum(sizes)
    tl.store(at, row_error)
    tl.store(at + 1, row_size)
    tl.store(at + 2, tl.max(worsts))
    tl.store(at + 3, tl.max(peaks))
    tl.store(at + 4, tl.sum(roundings))
    tl.store(at + 5, tl.where(is_finite(row_error + row_size), tl.max(suspects), 1).to(tl.float32))
