"""The programs that round a band of dense rows, by the arithmetic that `kernels.encode` states."""

from dataclasses import dataclass

import triton.language as tl

from weighbridge.kernels.triton.numbers import (
    DtypeName,
    bits_of,
    from_bits,
    is_finite,
    minifloat_code,
    minifloat_value,
    narrow,
    whole_number,
    widen,
)
from weighbridge.kernels.triton.tile import jit


@dataclass(frozen=True)
class Grid:
    """What the programs are compiled for: the source's dtype, and the numbers that it is rounded to."""

    dtype: DtypeName
    is_integer: bool
    bits: int
    exponent_bits: int
    mantissa_bits: int
    largest: float
    scale_dtype: DtypeName
    has_zeros: bool
    is_affine: bool


@jit
def _clamp(values: tl.tensor, least: tl.tensor, most: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(values, least), most)


@jit
def _nearest_code(scaled: tl.tensor, zero: tl.tensor, form: tl.constexpr) -> tl.tensor:
    if form.is_integer:
        codes = (whole_number(_clamp(scaled, 0.0 - zero, form.largest - zero)) + zero).to(tl.int32)
    else:
        codes = minifloat_code(
            tl.minimum(tl.abs(scaled), form.largest), form.exponent_bits, form.mantissa_bits
        )
        codes = tl.where(scaled < 0, codes | (1 << (form.bits - 1)), codes)
    return codes


@jit
def scales_program(
    source: tl.tensor,
    trials: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    centers: tl.tensor,
    rows: int,
    width: int,
    cell_rows: int,
    cell_columns: int,
    cells_per_row: int,
    cell_count: int,
    trial_count: int,
    multiplier: float,
    least_scale: float,
    most_scale: float,
    form: tl.constexpr,
    block: tl.constexpr,
    lanes: tl.constexpr,
) -> None:
    """A program has `block` cells. `trials` holds a gain and a factor for each.

    Only cells of one row may have more than one trial.
    """
    cells = tl.minimum(tl.program_id(0) * block + tl.arange(0, block), cell_count - 1)
    top, left = cells // cells_per_row * cell_rows, cells % cells_per_row * cell_columns
    below, above = tl.zeros((block, lanes), tl.float32), tl.zeros((block, lanes), tl.float32)
    for down in range(cell_rows):
        for first in range(0, cell_columns, lanes):
            row, place = top[:, None] + down, first + tl.arange(0, lanes)[None, :]
            inside = (row < rows) & (place < cell_columns) & (left[:, None] + place < width)
            tile = widen(tl.load(source + row * width + left[:, None] + place, inside, other=0), form.dtype)
            below, above = tl.maximum(0.0 - tile, below), tl.maximum(tile, above)
    depth, height = tl.abs(tl.max(below, 1)), tl.abs(tl.max(above, 1))
    span = height + depth if form.has_zeros else tl.maximum(height, depth)
    reach: tl.constexpr = form.largest / 2 if form.is_integer and not form.has_zeros else form.largest
    ideal = tl.div_rn(span, tl.full((block,), reach, tl.float32))

    least = tl.zeros((block,), tl.float32)
    best_scale, best_zero, best_center = least, least, least
    for trial in range(trial_count):
        gain, factor = tl.load(trials + 2 * trial), tl.load(trials + 2 * trial + 1)
        wanted = _clamp(ideal * gain, least_scale, most_scale)
        scale = widen(narrow(wanted, form.scale_dtype), form.scale_dtype)
        step = scale * multiplier
        zero, center = tl.full((block,), 1 << (form.bits - 1), tl.float32), tl.zeros((block,), tl.float32)
        if form.has_zeros:
            zero = whole_number(tl.minimum(tl.div_rn(depth * factor, step), form.largest))
        if form.is_affine:
            negated = from_bits(bits_of(step * zero) | -(1 << 31))
            center, zero = widen(narrow(negated, form.scale_dtype), form.scale_dtype), tl.zeros_like(zero)
        error = tl.zeros((block,), tl.float32)
        if trial_count > 1:
            inverse = tl.div_rn(tl.full((block,), 1, tl.float32), step)
            for column in range(cell_columns):
                is_column = left + column < width
                stored = tl.load(source + top * width + left + column, is_column, other=0)
                value = widen(stored, form.dtype) - center
                codes = _nearest_code(value * inverse, zero, form)
                if form.is_integer:
                    level = codes.to(tl.float32) - zero
                else:
                    level = minifloat_value(codes, form.exponent_bits, form.mantissa_bits)
                gap = tl.where(is_column, level * step - value, 0.0)
                error += gap * gap
        wins = (error < least) | (trial == 0)
        least, best_scale = tl.where(wins, error, least), tl.where(wins, scale, best_scale)
        best_zero, best_center = tl.where(wins, zero, best_zero), tl.where(wins, center, best_center)
    tl.store(scales + cells, narrow(best_scale, form.scale_dtype))
    if form.has_zeros:
        tl.store(zeros + cells, best_zero.to(tl.int32).to(tl.uint8))
    if form.is_affine:
        tl.store(centers + cells, narrow(best_center, form.scale_dtype))


@jit
def codes_program(
    source: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    centers: tl.tensor,
    stream: tl.tensor,
    not_finite: tl.tensor,
    rows: int,
    width: int,
    cell_rows: int,
    cell_columns: int,
    cells_per_row: int,
    multiplier: float,
    form: tl.constexpr,
    field_bits: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """A program packs `block` runs of eight codes, each of which lies in one cell and fills whole bytes."""
    across, row_bytes = (width + 7) // 8, (width * field_bits + 7) // 8
    runs = tl.minimum(tl.program_id(0) * block + tl.arange(0, block), rows * across - 1)[:, None]
    row, run, place = runs // across, runs % across, tl.arange(0, 8)[None, :]
    cells = row // cell_rows * cells_per_row + 8 * run // cell_columns
    inside = 8 * run + place < width
    values = widen(tl.load(source + row * width + 8 * run + place, inside, other=0), form.dtype)
    tl.store(not_finite + tl.zeros((block, 8), tl.int32), 1, ~is_finite(values))
    step = widen(tl.load(scales + cells), form.scale_dtype) * multiplier
    zero = tl.full((block, 1), 1 << (form.bits - 1), tl.float32)
    if form.has_zeros:
        zero = tl.load(zeros + cells).to(tl.float32)
    if form.is_affine:
        values -= widen(tl.load(centers + cells), form.scale_dtype)
    codes = tl.where(
        inside, _nearest_code(tl.div_rn(values, tl.broadcast_to(step, (block, 8))), zero, form), 0
    )
    if field_bits != 8:
        packed = tl.sum(codes.to(tl.int64) << (place * field_bits).to(tl.int64), 1)[:, None]
        codes = (packed >> (8 * place).to(tl.int64)).to(tl.int32)
    byte = run * field_bits + place
    tl.store(stream + row * row_bytes + byte, codes.to(tl.uint8), (place < field_bits) & (byte < row_bytes))
