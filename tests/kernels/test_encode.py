import ml_dtypes
import numpy as np
import pytest

from weighbridge.ir.reference import levels
from weighbridge.ir.scheme import FP4, FP6, FP8, Scheme, integer
from weighbridge.kernels.encode import CellParameters, choose_parameters, encode_cells, to_cells

SCHEMES = [
    Scheme(integer(2), 1, 32, "BF16", zero="int"),
    Scheme(integer(4), 1, 32, "BF16"),
    Scheme(FP4, 1, 16, "F8_E4M3"),
    Scheme(FP4, 1, 32, "F8_E8M0"),
    Scheme(FP6, 1, 32, "F8_E8M0"),
    Scheme(FP8, 1, 32, "F32"),
]


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_each_code_is_the_nearest_and_the_search_never_hurts(scheme):
    cells = np.random.default_rng(0).standard_t(4, (200, scheme.cell_columns)).astype(np.float32)
    cells[0] = 0
    parameters = choose_parameters(cells, scheme)
    codes, errors = encode_cells(cells, scheme.element, parameters)
    zeros = (
        parameters.zeros
        if scheme.zero
        else np.full(200, scheme.element.midpoint * (scheme.element.kind == "int"))
    )
    grid = (levels(scheme.element) - zeros[:, None]) * parameters.steps[:, None]
    chosen = np.abs(np.take_along_axis(grid, codes.astype(int), 1) - cells)
    np.testing.assert_allclose(
        chosen, np.nanmin(np.abs(grid[:, None, :] - cells[:, :, None]), axis=2), atol=1e-5
    )
    np.testing.assert_allclose(errors, np.square(chosen).sum(1), rtol=1e-3, atol=1e-9)
    plain = encode_cells(cells, scheme.element, choose_parameters(cells, scheme, search=False))[1]
    assert (errors <= plain).all()
    assert (parameters.steps > 0).all()


def test_fp4_ties_go_to_the_even_code():
    values = np.array([[0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, -100]], np.float32)
    codes, _ = encode_cells(values, FP4, CellParameters(np.ones(1), np.ones(1)))
    assert levels(FP4)[codes[0]].tolist() == [0, 1, 1, 2, 2, 4, 4, -6]


def test_partial_blocks_are_padded_with_zeros():
    values = np.arange(35.0).reshape(5, 7)
    cells = to_cells(values, 2, 4)
    assert cells[1].tolist() == [4, 5, 6, 0, 11, 12, 13, 0]


def test_e4m3_scales_round_as_the_dtype_does():
    steps = np.arange(1, 0x7F, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32)
    ties = (steps[1:] + steps[:-1]) / 2
    values = np.concatenate([steps, ties, np.nextafter(ties, 0), np.nextafter(ties, 1000)])
    # Two-level integers with a zero point take a cell's whole range as their scale.
    scales = choose_parameters(
        values[:, None], Scheme(integer(1), 1, 1, "F8_E4M3", "int"), search=False
    ).scales
    assert scales.tobytes() == values.astype(ml_dtypes.float8_e4m3fn).tobytes()
