"""Number formats for the programs that must give the CPU's bits.

They are built from integer operations and single float32 ones, which every GPU and the interpreter round
alike. Floats of fewer than 32 bits are loaded and stored as unsigned integers.
"""

import triton.language as tl

from weighbridge.kernels.triton.tile import jit

# The compiler passes a bare string to no function.
DtypeName = tl.constexpr
# Adding this and taking it away again rounds a float32 to a whole number, ties to even.
_ROUNDER = tl.constexpr(1.5 * 2**23)
_INFINITY = tl.constexpr(0x7F800000)


@jit
def bits_of(values: tl.tensor) -> tl.tensor:
    return values.to(tl.int32, bitcast=True)


@jit
def from_bits(patterns: tl.tensor) -> tl.tensor:
    return patterns.to(tl.float32, bitcast=True)


@jit
def is_finite(values: tl.tensor) -> tl.tensor:
    return (bits_of(values) & _INFINITY) != _INFINITY


@jit
def whole_number(values: tl.tensor) -> tl.tensor:
    return (values + _ROUNDER) - _ROUNDER


@jit
def minifloat_value(codes: tl.tensor, exponent_bits: tl.constexpr, mantissa_bits: tl.constexpr) -> tl.tensor:
    """Codes that stand for NaN or infinity give the numbers that would follow the largest."""
    magnitude = codes & ((1 << (exponent_bits + mantissa_bits)) - 1)
    if exponent_bits == 0:
        size = magnitude.to(tl.float32)
    else:
        # Set into a float32, the fields are off by the difference of the biases, subnormals included.
        size = from_bits(magnitude << (23 - mantissa_bits)) * 2.0 ** (128 - (1 << (exponent_bits - 1)))
    return from_bits(bits_of(size) | ((codes >> (exponent_bits + mantissa_bits)) << 31))


@jit
def minifloat_code(sizes: tl.tensor, exponent_bits: tl.constexpr, mantissa_bits: tl.constexpr) -> tl.tensor:
    """The nearest code for values from 0 to the largest level, ties to even."""
    least: tl.constexpr = 129 - (1 << (exponent_bits - 1))
    exponent = tl.maximum(bits_of(sizes) >> 23, least)
    # At this size one float32 step is one step of the minifloat, so the sum rounds for us.
    rounder = (exponent + (23 - mantissa_bits)) << 23
    return bits_of(sizes + from_bits(rounder)) - rounder + ((exponent - least) << mantissa_bits)


@jit
def widen(stored: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Values of one of `WIDENED` as float32."""
    if dtype == "F32":
        values = stored
    elif dtype == "BF16":
        values = from_bits(stored.to(tl.int32) << 16)
    elif dtype == "F16":
        values = stored.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
    elif dtype == "F8_E4M3":
        codes = stored.to(tl.int32)
        values = tl.where((codes & 0x7F) == 0x7F, float("nan"), minifloat_value(codes, 4, 3))
    elif dtype == "F8_E8M0":
        codes = stored.to(tl.int32)
        values = tl.where(codes == 0xFF, float("nan"), from_bits(tl.maximum(codes << 23, 1 << 22)))
    else:
        values = stored.to(tl.float32)
    return values


@jit
def narrow(values: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """The nearest of `dtype`, but E8M0 rounds up. One-byte types take only positive values in their range."""
    pattern = bits_of(values)
    if dtype == "F32":
        stored = values
    elif dtype == "BF16":
        stored = ((pattern + 0x7FFF + ((pattern >> 16) & 1)) >> 16).to(tl.uint16)
    elif dtype == "F16":
        stored = values.to(tl.float16).to(tl.uint16, bitcast=True)
    elif dtype == "F8_E4M3":
        stored = minifloat_code(values, 4, 3).to(tl.uint8)
    else:
        stored = ((pattern + 0x7FFFFF) >> 23).to(tl.uint8)
    return stored


WIDENED = ("F32", "BF16", "F16", "F8_E4M3", "F8_E8M0", "U8")
