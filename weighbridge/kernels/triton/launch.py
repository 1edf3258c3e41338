"""Choosing tiles for the Triton programs, and launching them on a weight whose arrays are torch tensors."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cache

import torch
import triton

from weighbridge.ir.dtypes import ceil_div
from weighbridge.ir.scheme import FP8, FP8_E5M2
from weighbridge.kernels.packed import Geometry, Packed
from weighbridge.kernels.triton.programs import (
    dequantize_program,
    product_program,
    regroup_program,
    sum_program,
)
from weighbridge.kernels.triton.tile import Form

# Triton decides this as the programs are defined, from TRITON_INTERPRET.
INTERPRETED: bool = triton.knobs.runtime.interpret

_CELL_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
_FIRST_NAN = {FP8: 0x7F, FP8_E5M2: 0x7C}
_FIELD_DTYPES = {1: torch.uint8, 2: torch.int16}
_SUM_BLOCK = 512
_REGROUP_FIELDS = 128
# The default, which newer Triton warns about unless it is stated.
_OPTIONS = {"enable_fp_fusion": True}


@dataclass(frozen=True, slots=True)
class Tiling:
    """A program has `batch` tokens and `height` rows, `width` columns at a time, in one of K's `parts`."""

    batch: int
    height: int
    width: int
    parts: int = 1
    warps: int = 4
    stages: int = 3


def dequantize(
    packed: Packed, dtype: torch.dtype, rows: torch.Tensor | None = None, tiling: Tiling | None = None
) -> torch.Tensor:
    """Q, or those of its `rows` that are given, which the caller has checked to be in range."""
    geometry, codes = packed.geometry, packed.arrays["codes"]
    count = geometry.rows if rows is None else len(rows)
    target = torch.empty((count, geometry.columns), dtype=dtype, device=codes.device)
    tiling = tiling or Tiling(0, 32, 128)
    programs = ceil_div(count, tiling.height) * ceil_div(geometry.columns, tiling.width)
    with _on(codes.device):
        dequantize_program[(programs,)](
            *_pointers(packed),
            None if rows is None else rows.contiguous(),
            target,
            count,
            _form(geometry),
            tiling.height,
            tiling.width,
            num_warps=tiling.warps,
            **_OPTIONS,
        )
    return target


def multiply(
    packed: Packed, inputs: torch.Tensor, bias: torch.Tensor | None = None, tiling: Tiling | None = None
) -> torch.Tensor:
    """`inputs @ Q.T + bias`, with Q rounded to the dtype of the inputs, and sums in float32."""
    geometry, tokens = packed.geometry, len(inputs)
    if inputs.shape[1:] != (geometry.columns,) or (bias is not None and bias.shape != (geometry.rows,)):
        raise ValueError(
            f"inputs {list(inputs.shape)} or the bias do not fit {geometry.rows} x {geometry.columns}"
        )
    target = inputs.new_empty((tokens, geometry.rows))
    if not tokens:
        return target
    tiling = tiling or choose_tiling(geometry, tokens, inputs.dtype, inputs.device)
    steps, leftover = divmod(ceil_div(geometry.columns, tiling.width), tiling.parts)
    if leftover:
        raise ValueError(f"{tiling} does not divide {geometry.columns} columns")
    partial = (
        target if tiling.parts == 1 else inputs.new_empty((tiling.parts, *target.shape), dtype=torch.float32)
    )
    programs = ceil_div(tokens, tiling.batch) * ceil_div(geometry.rows, tiling.height)
    form = _form(geometry)
    row_fields = steps * tiling.parts * tiling.width // form.codes_per_field
    regrouped = inputs.new_empty((tokens, form.codes_per_field, row_fields))
    with _on(inputs.device):
        regroup_program[tokens, ceil_div(row_fields, _REGROUP_FIELDS)](
            inputs.contiguous(), regrouped, row_fields, form, _REGROUP_FIELDS, **_OPTIONS
        )
        product_program[programs, tiling.parts](
            *_pointers(packed),
            regrouped,
            None if bias is None else bias.contiguous(),
            partial,
            tokens,
            geometry.rows,
            form,
            tiling.batch,
            tiling.height,
            tiling.width,
            steps,
            num_warps=tiling.warps,
            **_OPTIONS,
            num_stages=tiling.stages,
        )
        if tiling.parts > 1:
            size = target.numel()
            sum_program[(ceil_div(size, _SUM_BLOCK),)](
                partial, target, size, form, tiling.parts, _SUM_BLOCK, **_OPTIONS
            )
    return target


def choose_tiling(geometry: Geometry, tokens: int, dtype: torch.dtype, device: torch.device) -> Tiling:
    # The narrowest tile has the 16 fields that one matrix instruction takes.
    width = 16 * _form(geometry).codes_per_field
    if dtype == torch.float32:
        return Tiling(16, 64, width, stages=1)
    if tokens > 64:
        return Tiling(128, 128, width, warps=8, stages=2)
    batch, height = (16 if tokens <= 16 else 64), 64
    # K is split until the device is full. Few tokens wait on memory, which more programs can hide.
    wanted = _multiprocessors(device) * (4 if batch == 16 else 1)
    programs, steps, parts = ceil_div(geometry.rows, height), ceil_div(geometry.columns, width), 1
    while programs * parts < wanted and steps % (2 * parts) == 0 and steps >= 8 * parts:
        parts *= 2
    return Tiling(batch, height, width, parts)


@cache
def _multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 1


def _on(device: torch.device) -> AbstractContextManager[object]:
    """Triton launches on the current device, wherever the tensors are."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def _pointers(packed: Packed) -> tuple[torch.Tensor, tuple[torch.Tensor, ...]]:
    """The stream, and the `parameters` of `decode`. The stream stands in for those that a weight lacks."""
    geometry, arrays = packed.geometry, packed.arrays
    stream = arrays["codes"].view(_FIELD_DTYPES.get(geometry.element.bits, torch.int32))
    dtypes = {"scales": geometry.scale_dtype, "zeros": geometry.zero_dtype, "centers": geometry.center_dtype}
    cells = (
        arrays[name].view(_CELL_DTYPES[dtype]) if dtype in _CELL_DTYPES else arrays.get(name, stream)
        for name, dtype in dtypes.items()
    )
    others = (arrays.get(name, stream) for name in ("cell_of_run", "factors", "scale_values", "codebook"))
    return stream, (*cells, *others)


@cache
def _form(geometry: Geometry) -> Form:
    element = geometry.element
    return Form(
        kind=element.kind,
        bits=element.bits,
        exponent_bits=element.exponent_bits,
        mantissa_bits=element.mantissa_bits,
        first_nan=_FIRST_NAN.get(element, 0),
        columns=geometry.columns,
        codes_per_field=8 if element.bits in (1, 2, 4) else 4,
        row_items=geometry.row_bytes // _FIELD_DTYPES.get(element.bits, torch.int32).itemsize,
        cell_rows=geometry.cell_rows,
        cell_columns=geometry.cell_columns,
        cells_per_row=geometry.cells_per_row,
        run=geometry.run,
        byte_scales=geometry.scale_dtype not in _CELL_DTYPES,
        zero={None: "none", "U8": "int"}.get(geometry.zero_dtype, "float"),
        centered=geometry.center_dtype is not None,
        factor={None: "none", False: "multiplies", True: "divides"}[geometry.divides],
        interpreted=INTERPRETED,
    )
