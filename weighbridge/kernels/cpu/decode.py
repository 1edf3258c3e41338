"""The fused kernel that turns packed codes into dense rows."""

from functools import cache

from weighbridge.ir.dtypes import Array
from weighbridge.ir.scheme import FP8, FP8_E5M2, Element
from weighbridge.kernels.cpu.dense import NO_SUMS, Sums, add_differences
from weighbridge.kernels.cpu.jit import Kernel, kernel
from weighbridge.kernels.cpu.lanes import DENSE_KINDS, FLOAT32, codebook_values, minifloat_values, store_dense
from weighbridge.kernels.cpu.simd import (
    LANES,
    address_of,
    floats,
    gather,
    gather_pairs,
    load_codes,
    to_floats,
)

FIRST_NAN = {FP8: 0x7F, FP8_E5M2: 0x7C}


@cache
def decode_kernel(element: Element, dtype: str, indexed: bool, finished: bool, compares: bool) -> Kernel:
    """`indexed`: each column names its own cell. `finished`: centers and a factor for each row apply.
    `compares`: `target` is read and not written, and the result says how it differs from the float32 rows.

    Cell parameters are float32 with one row a matrix row. The width of `target` is a multiple of eight, and
    so is `cell_width` unless `indexed`. A codebook is padded to at least eight entries.
    `line` has room for a row of floats, `spare` for a row of codes and four bytes, and `pairs` for two
    floats a cell.
    """
    bits, exponent_bits, mantissa_bits = element.bits, element.exponent_bits, element.mantissa_bits
    is_integer, is_codebook = element.kind == "int", element.kind == "codebook"
    first_nan, kind = FIRST_NAN.get(element, 0), DENSE_KINDS[dtype]

    @kernel(element, dtype, indexed, finished, compares)
    def decode(
        stream: Array,
        scales: Array,
        zeros: Array,
        centers: Array,
        row_factors: Array,
        codebook: Array,
        cell_of_column: Array,
        cell_width: int,
        target: Array,
        line: Array,
        spare: Array,
        pairs: Array,
    ) -> Sums:
        rows, groups = target.shape[0], target.shape[1] // LANES
        row_bytes = stream.shape[1]
        cell_groups = groups if indexed else cell_width // LANES
        sums = NO_SUMS
        for row in range(rows):
            if indexed and is_integer:
                for cell in range(len(pairs)):
                    pairs[cell, 0], pairs[cell, 1] = scales[row, cell], zeros[row, cell]
            reading = address_of(stream) + row * row_bytes
            if (rows - row) * row_bytes < len(spare):
                # Loads reach past the codes, which near the end would leave the array.
                for index in range(min(row_bytes, len(spare))):
                    spare[index] = stream[row, index]
                reading = address_of(spare)
            writing = address_of(target) + row * target.strides[0]
            factor = floats(row_factors[row] if finished else 1.0)
            for cell in range((groups + cell_groups - 1) // cell_groups):
                scale = floats(scales[row, cell])
                zero = floats(zeros[row, cell] if is_integer else 0.0)
                center = floats(centers[row, cell] if finished else 0.0)
                for group in range(cell * cell_groups, min((cell + 1) * cell_groups, groups)):
                    if indexed:
                        cells = address_of(cell_of_column) + 4 * LANES * group
                        if is_integer:
                            scale, zero = gather_pairs(address_of(pairs), cells)
                        else:
                            scale = gather(address_of(scales) + row * scales.strides[0], cells)
                        if finished:
                            center = gather(address_of(centers) + row * centers.strides[0], cells)
                    codes = load_codes(reading + group * bits, bits)
                    if is_integer:
                        values = to_floats(codes) - zero
                    elif is_codebook:
                        values = codebook_values(codes, address_of(codebook), bits)
                    else:
                        values = minifloat_values(codes, exponent_bits, mantissa_bits, first_nan)
                    values = values * scale
                    if finished:
                        values = (values + center) * factor
                    if compares:
                        store_dense(address_of(line), group * LANES, FLOAT32, values)
                    else:
                        store_dense(writing, group * LANES, kind, values)
            if compares:
                sums = add_differences(sums, writing, kind, address_of(line), groups * LANES)
        return sums

    return decode
