"""Number formats on vectors. Each has a form in integer operations, which needs no CPU extension."""

from weighbridge.kernels.cpu.halves import HAS_HALVES, from_halves, to_halves
from weighbridge.kernels.cpu.jit import helper
from weighbridge.kernels.cpu.simd import (
    LANES,
    Vector,
    bits_of,
    from_bits,
    lane,
    like,
    load_at,
    load_floats,
    load_halves,
    look_up,
    select,
    store_floats,
    store_halves,
    to_floats,
)

FLOAT32, BFLOAT16, FLOAT16 = range(3)
DENSE_KINDS = {"F32": FLOAT32, "BF16": BFLOAT16, "F16": FLOAT16}

_SIGN, _MAGNITUDE, _INFINITY, _QUIET_NAN = 0x80000000, 0x7FFFFFFF, 0x7F800000, 0x7FC00000


@helper
def absolute(values: Vector) -> Vector:
    return from_bits(bits_of(values) & _MAGNITUDE)


@helper
def larger(left: Vector, right: Vector) -> Vector:
    return select(left > right, left, right)


@helper
def smaller(left: Vector, right: Vector) -> Vector:
    return select(left < right, left, right)


@helper
def lane_sum(values: Vector) -> float:
    total = 0.0
    for index in range(LANES):
        total += lane(values, index)
    return total


@helper
def lane_max(values: Vector) -> Vector:
    best = lane(values, 0)
    for index in range(1, LANES):
        best = max(best, lane(values, index))
    return best


@helper
def codebook_values(codes: Vector, codebook: int, bits: int) -> Vector:
    """`codebook` is the address of at least eight floats. Up to sixteen are picked within registers."""
    if bits > 4:
        return load_at(codebook, codes)
    low = look_up(load_floats(codebook), codes & 7)
    if bits < 4:
        return low
    return select(codes > 7, look_up(load_floats(codebook + 4 * LANES), codes & 7), low)


@helper
def minifloat_values(codes: Vector, exponent_bits: int, mantissa_bits: int, first_nan: int) -> Vector:
    """Magnitudes from `first_nan` up are NaN; 0 means that the type has none."""
    magnitude_bits = exponent_bits + mantissa_bits
    magnitude = codes & ((1 << magnitude_bits) - 1)
    result = bits_of(to_floats(magnitude))
    if exponent_bits:
        bias = (1 << (exponent_bits - 1)) - 1
        tiny = to_floats(magnitude) * from_bits(like(codes, (128 - bias - mantissa_bits) << 23))
        normal = (magnitude << (23 - mantissa_bits)) + ((127 - bias) << 23)
        result = select(magnitude < (1 << mantissa_bits), bits_of(tiny), normal)
    if first_nan:
        result = select(magnitude < first_nan, result, _QUIET_NAN)
    return from_bits(result | ((codes << (31 - magnitude_bits)) & _SIGN))


@helper
def narrow(values: Vector, kind: int) -> Vector:
    """The bits of the nearest 16-bit floats, ties to even."""
    pattern = bits_of(values)
    if kind == BFLOAT16:
        rounded = (pattern + 0x7FFF + ((pattern >> 16) & 1)) >> 16
        return select(values != values, 0x7FC0, rounded)
    if HAS_HALVES:
        # The processor would keep a NaN's payload, and the bytes would then depend on the machine.
        return to_halves(select(values != values, from_bits(pattern & _SIGN | _QUIET_NAN), values))
    magnitude = pattern & _MAGNITUDE
    normal = (magnitude - ((112 << 23) - 0xFFF) + ((magnitude >> 13) & 1)) >> 13
    # Adding 0.5 lets the hardware round to float16's subnormal step.
    tiny = bits_of(from_bits(magnitude) + 0.5) - (126 << 23)
    huge = select(magnitude > _INFINITY, like(pattern, 0x7E00), 0x7C00)
    result = select(magnitude < (113 << 23), tiny, select(magnitude < (143 << 23), normal, huge))
    return result | ((pattern >> 16) & 0x8000)


@helper
def widen(halves: Vector, kind: int) -> Vector:
    if kind == BFLOAT16:
        return from_bits(halves << 16)
    if HAS_HALVES:
        return from_halves(halves)
    finite, magnitude = bits_of(minifloat_values(halves, 5, 10, 0)), halves & 0x7FFF
    special = finite | select(magnitude > 0x7C00, like(halves, _QUIET_NAN), _INFINITY)
    return from_bits(select(magnitude < 0x7C00, finite, special))


@helper
def load_dense(base: int, index: int, kind: int) -> Vector:
    if kind == FLOAT32:
        return load_floats(base + 4 * index)
    return widen(load_halves(base + 2 * index), kind)


@helper
def store_dense(base: int, index: int, kind: int, values: Vector) -> None:
    if kind == FLOAT32:
        store_floats(base + 4 * index, values)
    else:
        store_halves(base + 2 * index, narrow(values, kind))
