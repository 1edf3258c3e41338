"""Kernels on flat dense arrays, whose length is a multiple of eight. 16-bit floats arrive as uint16."""

from functools import cache

from weighbridge.ir.dtypes import Array
from weighbridge.kernels.cpu.jit import Kernel, kernel
from weighbridge.kernels.cpu.lanes import (
    DENSE_KINDS,
    FLOAT32,
    absolute,
    lane_max,
    lane_sum,
    larger,
    load_dense,
    narrow,
    store_dense,
    widen,
)
from weighbridge.kernels.cpu.simd import LANES, address_of, floats, load_floats, multiply_add, select

# Sums move to float64 this often, before float32 loses digits.
_RUN = 4096


@cache
def convert_kernel(source_dtype: str, target_dtype: str) -> Kernel:
    source_kind, target_kind = DENSE_KINDS[source_dtype], DENSE_KINDS[target_dtype]

    @kernel(source_dtype, target_dtype)
    def convert(source: Array, target: Array) -> None:
        for index in range(0, len(source), LANES):
            values = load_dense(address_of(source), index, source_kind)
            store_dense(address_of(target), index, target_kind, values)

    return convert


@cache
def difference_kernel(dtype: str) -> Kernel:
    """Compares values of `dtype` with float32 ones. A NaN counts as not the nearest, and spoils the sums."""
    kind = DENSE_KINDS[dtype]

    @kernel(dtype)
    def difference(found: Array, wanted: Array) -> tuple[float, float, float, float, float]:
        not_nearest = squared_error = squared_size = 0.0
        worst, largest = floats(0.0), floats(0.0)
        for start in range(0, len(found), _RUN):
            misses, errors, sizes = floats(0.0), floats(0.0), floats(0.0)
            for index in range(start, min(start + _RUN, len(found)), LANES):
                value = load_dense(address_of(found), index, kind)
                exact = load_floats(address_of(wanted) + 4 * index)
                nearest = exact if kind == FLOAT32 else widen(narrow(exact, kind), kind)
                misses = misses + select(value != nearest, floats(1.0), 0.0)
                error = value - exact
                errors, sizes = multiply_add(error, error, errors), multiply_add(exact, exact, sizes)
                worst, largest = larger(absolute(error), worst), larger(absolute(exact), largest)
            not_nearest += lane_sum(misses)
            squared_error += lane_sum(errors)
            squared_size += lane_sum(sizes)
        return not_nearest, squared_error, squared_size, lane_max(worst), lane_max(largest)

    return difference
