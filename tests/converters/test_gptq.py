"""The arithmetic of calibration, on single matrices."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from weighbridge.converters.options import DEFAULT_DAMPING as DAMPING
from weighbridge.converters.planning.named_schemes import MXFP4, NVFP4
from weighbridge.converters.quantizing.calibration.curvature import factor_hessian
from weighbridge.converters.quantizing.calibration.gptq import round_matrix
from weighbridge.converters.quantizing.calibration.observers import Peaks
from weighbridge.converters.quantizing.calibration.wush import fit_block
from weighbridge.ir.dtypes import to_float
from weighbridge.ir.reference import levels
from weighbridge.ir.scheme import FP4, FP8, WHOLE, Scheme, TransformKind, integer
from weighbridge.ir.transform import hadamard
from weighbridge.kernels.encode import CellParameters


def layer(outputs, columns, seed=0, tokens=2000):
    """Weights, and the Hessian of correlated inputs of uneven size."""
    rng = np.random.default_rng(seed)
    inputs = rng.normal(size=(tokens, columns)) + rng.normal(size=(tokens, 12)) @ rng.normal(
        size=(12, columns)
    )
    inputs *= np.exp(rng.normal(0, 0.7, columns))
    return rng.normal(0, 0.05, (outputs, columns)).astype(np.float32), inputs.T @ inputs / tokens


def factored(hessian, scheme, transform=None):
    return factor_hessian(torch.tensor(hessian, dtype=torch.float32), scheme, transform)


def level_table(scheme, rounded):
    """Every value that each weight could take, by code: `[outputs, columns, codes]`."""
    cell = np.arange(rounded.codes.shape[1]) // (scheme.cell_columns or 10**9)
    offset = scheme.element.midpoint if scheme.element.kind == "int" else 0
    zeros = rounded.zeros[:, cell, None] if scheme.zero else offset
    return (levels(scheme.element) - zeros) * to_float(rounded.scales, scheme.scale_dtype)[:, cell, None]


def decode(scheme, rounded):
    return np.take_along_axis(level_table(scheme, rounded), rounded.codes[:, :, None].astype(int), 2)[:, :, 0]


def textbook_gptq(weights, hessian, table, order):
    """The paper's first form: round one column, update the rest by the inverse Hessian, and strike it out."""
    inverse = np.linalg.inv(hessian + DAMPING * hessian.diagonal().mean() * np.eye(len(hessian)))
    weights, result = weights.astype(np.float64), np.empty(weights.shape)
    for column in order:
        nearest = np.nanargmin(np.abs(table[:, column] - weights[:, column, None]), axis=1)
        result[:, column] = table[np.arange(len(table)), column, nearest]
        weights -= np.outer(weights[:, column] - result[:, column], inverse[column] / inverse[column, column])
        inverse -= np.outer(inverse[:, column], inverse[column] / inverse[column, column])
    return result


def output_error(weights, found, hessian):
    return np.trace((found - weights) @ hessian @ (found - weights).T)


@pytest.mark.parametrize(
    "scheme",
    [
        Scheme(integer(4), 1, 64, "BF16"),
        Scheme(integer(3), 1, 32, "F16", zero="int"),
        Scheme(integer(4), 1, WHOLE, "F32"),
        Scheme(FP8, 1, WHOLE, "F32"),
        replace(NVFP4, global_scale=None),
        MXFP4,
    ],
    ids=str,
)
def test_codes_are_those_of_the_textbook_algorithm(scheme):
    # Wider than a panel, with a partial last cell, and outputs that do not fill the kernel's lanes.
    weights, hessian = layer(37, 296)
    curvature, fixed = factored(hessian, scheme), None
    if scheme.cell_columns == WHOLE:
        scales = np.abs(weights).max(axis=1, keepdims=True) / (448 if scheme.element == FP8 else 7)
        fixed = CellParameters(scales, scales)
    rounded = round_matrix(weights, curvature, scheme, 1.0, "BF16", fixed)
    table, order = level_table(scheme, rounded), [column for column in curvature.order[::-1] if column < 296]
    found, wanted = decode(scheme, rounded), textbook_gptq(weights, hessian, table, order)
    # One near tie that falls the other way changes the rest of its row.
    assert (found == wanted).all(axis=1).mean() > 0.8
    nearest = textbook_gptq(weights, np.eye(296), table, order)
    assert output_error(weights, found, hessian) < 0.4 * output_error(weights, nearest, hessian)


def test_a_huge_input_does_not_blow_up_the_weights_that_make_up_for_it():
    rng, scheme = np.random.default_rng(0), Scheme(integer(4), 1, 32, "F32")
    weights, inputs = rng.normal(size=(64, 1024)).astype(np.float32), rng.normal(size=(2000, 1024))
    inputs[0, [5, 700]] = 1e5, 300
    hessian = inputs.T @ inputs / len(inputs)
    found = decode(scheme, round_matrix(weights, factored(hessian, scheme), scheme, 1.0, "BF16"))
    assert np.abs(found - weights).max() < np.abs(weights).max()


def test_wush_gives_weights_and_inputs_the_same_even_moments():
    weights, hessian = layer(500, 16)
    transform = fit_block(weights.T, np.linalg.cholesky(hessian).T, "F32")
    moved = weights @ np.linalg.inv(transform)
    of_inputs, of_weights = transform @ hessian @ transform.T, moved.T @ moved / len(moved)
    assert np.linalg.norm(of_inputs - of_weights) < 0.05 * np.linalg.norm(of_inputs)
    assert of_inputs.diagonal() == pytest.approx(of_inputs.diagonal().mean(), rel=1e-4)


@pytest.mark.parametrize(("size", "dtype"), [(0.0, "BF16"), (1e12, "F16")])
def test_wush_falls_back_to_hadamard_where_it_has_no_usable_matrix(size, dtype):
    found = fit_block(layer(40, 16)[0].T * size, np.eye(16), dtype)
    assert np.array_equal(found, hadamard(16).matrices()[0])


def test_gptq_behind_a_fitted_transform_beats_gptq_without_one():
    weights, hessian = layer(64, 288)
    plain = Scheme(FP4, 1, 16, "F32")
    fitted = replace(plain, input_transform=TransformKind("per-block", 16))
    rounded = round_matrix(weights, factored(hessian, fitted), fitted, 1.0, "BF16")
    found = np.einsum("nbi,bij->nbj", decode(fitted, rounded).reshape(64, -1, 16), rounded.transforms)
    without = decode(plain, round_matrix(weights, factored(hessian, plain), plain, 1.0, "BF16"))
    assert output_error(weights, found.reshape(64, -1), hessian) < output_error(weights, without, hessian)


@pytest.mark.parametrize("seed", range(6))
def test_degenerate_hessians_and_weights_give_finite_scales(seed):
    weights, hessian = layer(9, 64, seed, tokens=1 + seed)
    weights[:, :16] = weights[0] = 0
    hessian[:, 20:40] = hessian[20:40] = 0
    hessian *= (0, 1e-30, 1e25)[seed % 3]
    scheme = replace(NVFP4, input_transform=TransformKind("per-block", 16) if seed < 3 else None)
    rounded = round_matrix(weights, factored(hessian, scheme), scheme, 0.001, "BF16")
    assert (to_float(rounded.scales, "F8_E4M3") > 0).all()
    assert rounded.transforms is None or np.isfinite(rounded.transforms).all()


def test_damping_grows_until_there_is_a_factor():
    hessian = np.ones((16, 16)) - 0.05 * np.eye(16)
    curvature = factored(hessian, NVFP4)
    assert curvature.damping == 8 * DAMPING and curvature.factor.isfinite().all()


@pytest.mark.parametrize("quantile", [None, 0.5, 0.999])
def test_peaks_are_quantiles_behind_the_transform(quantile):
    inputs = torch.randn(600, 64, generator=torch.Generator().manual_seed(0)) ** 3
    peaks = Peaks({"layer": hadamard(16)}, quantile)
    for batch in inputs.split(250):
        peaks("layer", batch)
    wanted = np.quantile(np.abs(inputs.numpy().reshape(-1, 16) @ hadamard(16).matrices()[0].T), quantile or 1)
    assert 0.999 * wanted < peaks.results()["layer"] < 1.02 * wanted
