"""The fused kernel that multiplies activations by packed rows."""

from functools import cache

import numpy as np

from weighbridge.ir.dtypes import Array
from weighbridge.ir.scheme import Element
from weighbridge.kernels.cpu.decode import FIRST_NAN
from weighbridge.kernels.cpu.jit import Kernel, helper, kernel
from weighbridge.kernels.cpu.lanes import (
    DENSE_KINDS,
    FLOAT32,
    codebook_values,
    lane_sum,
    load_dense,
    minifloat_values,
    narrow,
    widen,
)
from weighbridge.kernels.cpu.simd import (
    LANES,
    address_of,
    floats,
    gather,
    load_bytes,
    load_codes,
    load_floats,
    load_unsigned,
    multiply_add,
    store_floats,
    to_floats,
)

# How cells are stored, besides the dense kinds: as small integers, or as indices into a table.
ABSENT, BYTES, TABULATED = -1, 3, 4


@kernel()
def widen_cells(address: int, first: int, kind: int, table: Array, target: Array) -> None:
    """Fills `target`, whose length is a multiple of eight, from cell number `first` on."""
    if kind == TABULATED:
        for index in range(len(target)):
            target[index] = table[load_unsigned(address + first + index, 1)]
        return
    for index in range(0, len(target), LANES):
        if kind == BYTES:
            values = to_floats(load_bytes(address + first + index))
        else:
            values = load_dense(address, first + index, kind)
        store_floats(address_of(target) + 4 * index, values)


@helper
def _dot(left: int, right: int, groups: int) -> float:
    first, second, third, fourth = floats(0.0), floats(0.0), floats(0.0), floats(0.0)
    whole = groups // 4 * 128
    for at in range(0, whole, 128):
        first = multiply_add(load_floats(left + at), load_floats(right + at), first)
        second = multiply_add(load_floats(left + at + 32), load_floats(right + at + 32), second)
        third = multiply_add(load_floats(left + at + 64), load_floats(right + at + 64), third)
        fourth = multiply_add(load_floats(left + at + 96), load_floats(right + at + 96), fourth)
    for at in range(whole, 32 * groups, 32):
        first = multiply_add(load_floats(left + at), load_floats(right + at), first)
    total: float = lane_sum((first + second) + (third + fourth))
    return total


@cache
def forward_kernel(element: Element, dtype: str, indexed: bool, centered: bool) -> Kernel:
    """Computes `target[m, row] = inputs[m] . Q[row]` for rows `start` to `stop`, with Q rounded to `dtype`.

    Given no inputs, it writes Q[row] to `target[row - start]` instead. Rows of inputs and of Q are padded to
    a multiple of eight. `layout` is what `kernels.forward` derives from a `Geometry`.
    """
    bits, exponent_bits, mantissa_bits = element.bits, element.exponent_bits, element.mantissa_bits
    is_integer, is_codebook = element.kind == "int", element.kind == "codebook"
    first_nan, kind, midpoint = FIRST_NAN.get(element, 0), DENSE_KINDS[dtype], element.midpoint

    @kernel(element, dtype, indexed, centered)
    def forward(
        layout: Array,
        cell_of_run: Array,
        factors: Array,
        table: Array,
        codebook: Array,
        inputs: Array,
        target: Array,
        start: int,
        stop: int,
    ) -> None:
        codes, scale_data, zero_data, center_data, scale_kind, zero_kind, center_kind = layout[:7]
        row_bytes, cell_rows, cells_per_row, run_groups, divides = layout[7:]
        batch, groups = inputs.shape[0], inputs.shape[1] // LANES
        scales = np.empty((cells_per_row + LANES - 1) // LANES * LANES, np.float32)
        zeros, centers = np.empty_like(scales), np.empty_like(scales)
        decoded = np.empty(inputs.shape[1], np.float32)
        for cell in range(len(zeros)):
            zeros[cell] = midpoint
        for row in range(start, stop):
            first_cell = row // cell_rows * cells_per_row
            widen_cells(scale_data, first_cell, scale_kind, table, scales)
            if is_integer and zero_kind != ABSENT:
                widen_cells(zero_data, first_cell, zero_kind, table, zeros)
            if centered:
                widen_cells(center_data, first_cell, center_kind, table, centers)
            if len(factors):
                factor = factors[row]
                for cell in range(len(scales)):
                    scales[cell] = scales[cell] / factor if divides else scales[cell] * factor
                    if centered:
                        centers[cell] = centers[cell] / factor if divides else centers[cell] * factor
            reading = codes + row * row_bytes
            writing = address_of(decoded) if batch else address_of(target) + (row - start) * target.strides[0]
            total = floats(0.0)
            for run in range((groups + run_groups - 1) // run_groups):
                cell = cell_of_run[run]
                scale, zero, center = floats(scales[cell]), floats(zeros[cell]), floats(centers[cell])
                # A sum for each run keeps the additions from waiting on one another.
                partial = floats(0.0)
                for group in range(run * run_groups, min((run + 1) * run_groups, groups)):
                    if indexed:
                        cells = address_of(cell_of_run) + 4 * LANES * group
                        scale, zero = gather(address_of(scales), cells), gather(address_of(zeros), cells)
                        if centered:
                            center = gather(address_of(centers), cells)
                    packed = load_codes(reading + group * bits, bits)
                    if is_integer:
                        values = to_floats(packed) - zero
                    elif is_codebook:
                        values = codebook_values(packed, address_of(codebook), bits)
                    else:
                        values = minifloat_values(packed, exponent_bits, mantissa_bits, first_nan)
                    values = multiply_add(values, scale, center) if centered else values * scale
                    if kind != FLOAT32:
                        values = widen(narrow(values, kind), kind)
                    if batch == 1:
                        partial = multiply_add(values, load_floats(address_of(inputs) + 32 * group), partial)
                    else:
                        store_floats(writing + 32 * group, values)
                total = total + partial
            if batch == 1:
                target[0, row] = lane_sum(total)
            else:
                for token in range(batch):
                    target[token, row] = _dot(writing, address_of(inputs) + token * inputs.strides[0], groups)
        decoded[0] = (
            scales[0] + zeros[0] + centers[0]
        )  # keeps the buffers alive while they are read by address

    return forward
