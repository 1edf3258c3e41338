"""Kernels on flat dense arrays, whose length is a multiple of eight. 16-bit floats arrive as uint16."""

from functools import cache

import numpy as np

from weighbridge.ir.dtypes import Array
from weighbridge.kernels.cpu.jit import Kernel, helper, kernel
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


# How many values are not the nearest, the squared error and size, and the largest error and size.
Sums = tuple[float, float, float, float, float]
NO_SUMS: Sums = (0.0, 0.0, 0.0, 0.0, 0.0)


@helper
def add_differences(sums: Sums, found: int, kind: int, wanted: int, count: int) -> Sums:
    """Compares values of `kind` with float32 ones. A NaN counts as not the nearest, and spoils the sums."""
    not_nearest, squared_error, squared_size = sums[:3]
    worst, largest = floats(sums[3]), floats(sums[4])
    for start in range(0, count, _RUN):
        misses, errors, sizes = floats(0.0), floats(0.0), floats(0.0)
        for index in range(start, min(start + _RUN, count), LANES):
            value, exact = load_dense(found, index, kind), load_floats(wanted + 4 * index)
            nearest = exact if kind == FLOAT32 else widen(narrow(exact, kind), kind)
            misses = misses + select(value != nearest, floats(1.0), 0.0)
            error = value - exact
            errors, sizes = multiply_add(error, error, errors), multiply_add(exact, exact, sizes)
            worst, largest = larger(absolute(error), worst), larger(absolute(exact), largest)
        not_nearest += lane_sum(misses)
        squared_error += lane_sum(errors)
        squared_size += lane_sum(sizes)
    return (
        not_nearest,
        squared_error,
        squared_size,
        np.float64(lane_max(worst)),
        np.float64(lane_max(largest)),
    )


@cache
def difference_kernel(dtype: str) -> Kernel:
    kind = DENSE_KINDS[dtype]

    @kernel(dtype)
    def difference(found: Array, wanted: Array) -> Sums:
        sums: Sums = add_differences(NO_SUMS, address_of(found), kind, address_of(wanted), len(found))
        return sums

    return difference
