"""GPTQ's inner loop. A row here is a column of the weight, so that the lanes are independent outputs."""

from functools import cache

from weighbridge.ir.dtypes import Array
from weighbridge.ir.scheme import Element
from weighbridge.kernels.cpu.jit import Kernel, kernel
from weighbridge.kernels.cpu.lanes import absolute, larger, smaller
from weighbridge.kernels.cpu.simd import (
    LANES,
    address_of,
    bits_of,
    floats,
    from_bits,
    load_floats,
    multiply_add,
    store_floats,
    words,
)

# Independent chains of roundings that are in flight at once.
WIDTH = 4 * LANES


@cache
def feedback_kernel(element: Element, largest: float) -> Kernel:
    """Rounds from the last row to the first. Row k's error, times `factor[j, k] / factor[j, j]`, joins row j.

    Levels run from `-zeros` to `largest - zeros`. `carried` is scratch space of `[rows, WIDTH]`.
    """
    is_integer, mantissa_bits = element.kind == "int", element.mantissa_bits
    least_exponent = 129 - (1 << max(element.exponent_bits - 1, 0))

    @kernel(element)
    def round_with_feedback(
        values: Array,
        factor: Array,
        steps: Array,
        zeros: Array,
        carried: Array,
        rounded: Array,
        losses: Array,
    ) -> None:
        count = values.shape[0]
        for first in range(0, values.shape[1], WIDTH):
            carried[:] = 0
            for row in range(count - 1, -1, -1):
                diagonal = floats(factor[row, row])
                for place in range(0, WIDTH, LANES):
                    at = 4 * (first + place)
                    step, zero = load_floats(address_of(steps) + at), load_floats(address_of(zeros) + at)
                    value = load_floats(address_of(values) + row * values.strides[0] + at)
                    own = address_of(carried) + 4 * (row * WIDTH + place)
                    wanted = value + load_floats(own) / diagonal
                    level = smaller(larger(wanted / step, 0.0 - zero), largest - zero)
                    # A float32 of this size has the element's spacing, so adding it rounds.
                    if is_integer:
                        rounder = floats(1.5 * 2**23)
                    else:
                        exponent = larger(bits_of(absolute(level)) >> 23, words(least_exponent))
                        rounder = from_bits((exponent + (23 - mantissa_bits)) << 23) * 1.5
                    result = ((level + rounder) - rounder) * step
                    store_floats(address_of(rounded) + row * rounded.strides[0] + at, result)
                    miss, total = (wanted - result) * diagonal, address_of(losses) + at
                    store_floats(total, multiply_add(miss, miss, load_floats(total)))
                    store_floats(own, value - result)
                errors = address_of(carried) + 4 * row * WIDTH
                a, b = load_floats(errors), load_floats(errors + 32)
                c, d = load_floats(errors + 64), load_floats(errors + 96)
                for earlier in range(row):
                    share, sums = floats(factor[earlier, row]), address_of(carried) + 4 * earlier * WIDTH
                    store_floats(sums, multiply_add(share, a, load_floats(sums)))
                    store_floats(sums + 32, multiply_add(share, b, load_floats(sums + 32)))
                    store_floats(sums + 64, multiply_add(share, c, load_floats(sums + 64)))
                    store_floats(sums + 96, multiply_add(share, d, load_floats(sums + 96)))

    return round_with_feedback
