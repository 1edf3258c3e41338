import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.support.fixtures import fixture
from weighbridge.kernels.kv.codebooks import converged_levels, fused_table, midpoints, turbokv_levels


def test_tables_equal_the_golden_ones():
    tables = load_file(fixture("turboquant/golden/codebooks.safetensors"))
    assert {name.split(".")[0] for name in tables} == {"converged", "fused", "turbokv"}
    for name, expected in tables.items():
        source, dim, bits = name.split(".")
        dim, bits = int(dim[1:]), int(bits[1:])
        if source == "fused":
            assert np.array_equal(fused_table(dim, bits)[0].astype(expected.dtype), expected), name
        elif source == "turbokv":
            assert np.array_equal(turbokv_levels(dim, bits).astype(expected.dtype), expected), name
        else:
            np.testing.assert_allclose(converged_levels(dim, bits), expected, atol=1e-9, err_msg=name)


@pytest.mark.parametrize("dim", [2, 3, 4, 5, 17, 61, 80, 96, 576, 4096])
def test_each_converged_level_is_the_mean_of_its_cell(dim):
    angles = np.linspace(-1, 1, 400_000) * min(np.pi / 2, 9 / dim**0.5)
    points, weights = np.sin(angles), np.cos(angles) ** (dim - 2)
    for bits in range(1, 9):
        levels = converged_levels(dim, bits)
        assert len(levels) == 2**bits and (np.diff(levels) > 0).all()
        cells = np.searchsorted(midpoints(levels), points)
        means = np.bincount(cells, weights * points) / np.bincount(cells, weights)
        np.testing.assert_allclose(levels, means, atol=3e-5 / dim**0.5)


def test_three_dimensions_have_uniform_levels():
    np.testing.assert_allclose(converged_levels(3, 8), (np.arange(256) + 0.5) / 128 - 1, atol=1e-8)


@pytest.mark.parametrize(("dim", "lost"), [(128, 0), (160, 2), (192, 2), (256, 4), (512, 8)])
def test_turbokv_loses_its_outer_levels_above_128(dim, lost):
    assert (np.abs(turbokv_levels(dim, 4)) > 6 / dim**0.5).sum() == lost
