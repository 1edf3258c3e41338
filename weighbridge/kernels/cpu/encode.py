"""Kernels that choose the nearest code. A row is one scale cell, padded to a multiple of eight."""

from functools import cache

from weighbridge.ir.dtypes import Array
from weighbridge.ir.scheme import Element
from weighbridge.kernels.cpu.jit import Kernel, kernel
from weighbridge.kernels.cpu.lanes import absolute, lane_max, lane_sum, larger, minifloat_values, smaller
from weighbridge.kernels.cpu.simd import (
    LANES,
    address_of,
    bits_of,
    floats,
    from_bits,
    load_floats,
    look_up,
    multiply_add,
    select,
    store_bytes,
    to_words,
    words,
)

# Adding this and taking it away again rounds a float32 to a whole number, ties to even.
_ROUNDER = 1.5 * 2**23


@kernel()
def cell_extremes(values: Array, lowest: Array, highest: Array) -> None:
    """Each cell's range, widened to include zero. A NaN or infinity makes `highest` NaN."""
    for cell in range(values.shape[0]):
        below, above, poison = floats(0.0), floats(0.0), floats(0.0)
        for index in range(0, values.shape[1], LANES):
            value = load_floats(address_of(values) + cell * values.strides[0] + 4 * index)
            below, above = larger(0.0 - value, below), larger(value, above)
            poison = poison + (value - value)
        lowest[cell], highest[cell] = -lane_max(below), lane_max(above) + lane_sum(poison)


@cache
def encode_kernel(element: Element, largest: float, keeps_codes: bool) -> Kernel:
    """Gives each cell's squared error and, if `keeps_codes`, its codes. A step of zero gives zero values.

    `offsets` are zero points for integers and centers for a codebook, which has eight ascending entries.
    """
    exponent_bits, mantissa_bits, midpoint = element.exponent_bits, element.mantissa_bits, element.midpoint
    is_integer, is_codebook = element.kind == "int", element.kind == "codebook"
    least_exponent = 129 - (1 << max(exponent_bits - 1, 0))

    @kernel(element, keeps_codes)
    def encode(
        values: Array, steps: Array, offsets: Array, codebook: Array, errors: Array, codes: Array
    ) -> None:
        table = load_floats(address_of(codebook))
        for cell in range(values.shape[0]):
            step, offset = floats(steps[cell]), floats(offsets[cell])
            divisor = select(step == 0.0, floats(1.0), step)
            total = floats(0.0)
            for index in range(0, values.shape[1], LANES):
                value = load_floats(address_of(values) + cell * values.strides[0] + 4 * index)
                if is_codebook:
                    value = value - offset
                scaled = select(step == 0.0, floats(0.0), value / divisor)
                if is_integer:
                    bounded = smaller(larger(scaled, 0.0 - offset), largest - offset)
                    level = (bounded + _ROUNDER) - _ROUNDER
                    code = to_words(level + offset)
                elif is_codebook:
                    code = words(0)
                    for entry in range(7):
                        code = select(scaled > 0.5 * (codebook[entry] + codebook[entry + 1]), entry + 1, code)
                    level = look_up(table, code)
                else:
                    magnitude = smaller(absolute(scaled), floats(largest))
                    exponent = larger(bits_of(magnitude) >> 23, words(least_exponent))
                    # At this size one float32 step is one step of the minifloat, so the sum rounds for us.
                    rounder = (exponent + (23 - mantissa_bits)) << 23
                    code = bits_of(magnitude + from_bits(rounder)) - rounder
                    code = code + ((exponent - least_exponent) << mantissa_bits)
                    code = select(scaled < 0.0, code | midpoint, code)
                    level = minifloat_values(code, exponent_bits, mantissa_bits, 0)
                error = level * step - value
                total = multiply_add(error, error, total)
                if keeps_codes:
                    store_bytes(address_of(codes) + cell * codes.strides[0] + index, code)
            errors[cell] = lane_sum(total)

    return encode
