from dataclasses import replace

import numpy as np
import pytest

from tests.kernels.plain_rounding import round_plainly
from weighbridge.ir.findings import CheckpointError
from weighbridge.ir.scheme import CODEBOOK3, FP4, FP6, FP8, FP8_E5M2, WHOLE, Scheme, affine, integer
from weighbridge.ir.tensor import InMemory
from weighbridge.kernels import encode, quantize
from weighbridge.kernels.fields import pack_fields
from weighbridge.kernels.quantize import GAUSSIAN_CODEBOOK, Rounding, fitted_global_scale

NVFP4 = Scheme(FP4, 1, 16, "F8_E4M3", global_scale="tensor")
SCHEMES = [
    *(Scheme(integer(bits), 1, 32, "BF16") for bits in range(2, 9)),
    Scheme(integer(3), 1, 20, "F16", "int"),
    Scheme(integer(4), 1, WHOLE, "F32", "int"),
    Scheme(integer(8), WHOLE, WHOLE, "BF16", "int"),
    Scheme(integer(4), 4, 32, "F16"),
    affine(4, 32, "F16"),
    affine(8, 64, "BF16"),
    Scheme(FP8, 1, WHOLE, "BF16"),
    Scheme(FP8, WHOLE, WHOLE, "F32"),
    Scheme(FP8, 12, 32, "F32"),
    Scheme(FP8_E5M2, 1, WHOLE, "F16"),
    NVFP4,
    *(Scheme(element, 1, 32, "F8_E8M0") for element in (FP4, FP6, FP8)),
]


def heavy_tailed(shape, dtype="BF16"):
    return InMemory(dtype, 0.02 * np.random.default_rng(0).standard_t(3, shape).astype(np.float32))


def rounder_of(source, scheme):
    rounding = Rounding("layer", source, scheme)
    peak = max(map(abs, rounding.extremes()))
    return rounding.rounder(fitted_global_scale(scheme, peak), GAUSSIAN_CODEBOOK)


def stored(rows):
    parts = rows.stream, rows.scales, rows.zeros, rows.centers
    return [part is not None and (part.shape, part.tobytes()) for part in parts]


@pytest.mark.parametrize(("dtype", "shape"), [("BF16", (16, 288)), ("F16", (21, 75)), ("F32", (5, 41))])
@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_the_kernel_gives_the_bytes_of_the_stated_arithmetic(scheme, dtype, shape):
    source = heavy_tailed(shape, dtype)
    values = source.values
    values[0], values[1], values[2], values[3, ::2] = 0, abs(values[1]), values[2] * 2.0**-14, -0.0
    rounder = rounder_of(source, scheme)
    codes, scales, zeros, centers = round_plainly(source.read_floats(), scheme, rounder.multiplier)
    bits = scheme.element.bits
    found = rounder.rows(0, shape[0])
    wanted = replace(found, stream=codes, scales=scales, zeros=zeros, centers=centers)
    assert stored(rounder.rows(0, shape[0], 8)) == stored(wanted)
    assert np.array_equal(found.stream, pack_fields(codes, bits, -(-shape[1] * bits // 8)))


@pytest.mark.parametrize("scheme", [*SCHEMES, Scheme(CODEBOOK3, 1, 32, "F16", centered=True)], ids=str)
def test_the_bytes_do_not_depend_on_the_tiles(scheme, monkeypatch):
    rounder = rounder_of(heavy_tailed((61, 96)), scheme)
    whole = rounder.rows(0, 61)
    assert np.array_equal(rounder.rows(12, 61).stream, whole.stream[12:])
    for module in (encode, quantize):
        monkeypatch.setattr(module, "COMPUTED_WEIGHTS", 1)
    assert stored(rounder.rows(0, 61)) == stored(whole)


@pytest.mark.parametrize("value", [np.nan, -np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("dtype", ["BF16", "F16", "F32"])
@pytest.mark.parametrize("cell", [(1, 32), (4, 32), (WHOLE, WHOLE)])
def test_a_weight_that_is_not_finite_is_refused(cell, dtype, value):
    source = heavy_tailed((9, 70), dtype)
    source.values[-1, -1] = value
    with pytest.raises(CheckpointError) as caught:
        Rounding("layer", source, Scheme(FP8, *cell, "F32")).rounder().rows(0, 9)
    assert caught.value.finding.code == "value-not-finite"


@pytest.mark.parametrize("cell", [(1, 32), (4, 32), (WHOLE, WHOLE)])
def test_a_scale_at_the_top_of_its_dtype_is_reported(cell):
    source, scheme = heavy_tailed((9, 70)), Scheme(integer(8), *cell, "F16")
    assert not rounder_of(source, scheme).rows(0, 9).saturated
    source.values[-1, -1] = 1e9
    assert rounder_of(source, scheme).rows(0, 9).saturated
