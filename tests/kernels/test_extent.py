import numpy as np
import pytest

from weighbridge.ir.dtypes import ITEM_BYTES, NUMPY, to_float
from weighbridge.kernels.extent import FLOAT_DTYPES, Extent, extent


@pytest.mark.parametrize("dtype", sorted(FLOAT_DTYPES))
def test_the_extent_of_random_bits_is_that_of_their_numbers(dtype):
    rng = np.random.default_rng(0)
    for length in rng.integers(2, 9, 300):
        values = rng.integers(0, 256, length * ITEM_BYTES[dtype], np.uint8).view(NUMPY[dtype])
        numbers = to_float(values, dtype, np.float64)
        found = extent((values[:1], values[1:], values[:0]), dtype)
        assert found.is_finite == np.isfinite(numbers).all()
        if found.is_finite:
            assert found == Extent(np.abs(numbers).min(), np.abs(numbers).max(), (numbers < 0).any())


@pytest.mark.parametrize("dtype", ["BF16", "F16", "F32", "F64", "F8_E5M2"])
@pytest.mark.parametrize("value", [np.inf, -np.inf, np.nan, -np.nan])
def test_one_value_that_is_not_finite_shows(dtype, value):
    values = np.array([1, -2, value, -0.0], NUMPY[dtype])
    np.testing.assert_equal(extent([values], dtype, with_smallest=False).largest, abs(value))
