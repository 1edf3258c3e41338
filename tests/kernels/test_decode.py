import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from tests.support.weights import random_weight
from weighbridge.ir.dtypes import NUMPY, round_to, to_float
from weighbridge.ir.findings import CheckpointError
from weighbridge.ir.reference import decode_reference, levels
from weighbridge.ir.scheme import CODEBOOK3, FP4, FP6, FP8, FP8_E5M2, Element, Scheme, TransformKind, integer
from weighbridge.ir.tensor import InMemory
from weighbridge.kernels.decode import Decoded, decodes_exactly
from weighbridge.kernels.dense import convert, difference

INT4 = Scheme(integer(4), 1, 32, "BF16")
ROTOR = TransformKind("rotor", 3, (1, 1.0))
SCHEMES = [
    *(Scheme(integer(bits), 1, 32, "F16", zero="int") for bits in range(1, 9)),
    replace(INT4, zero="float"),
    replace(INT4, reordered=True, zero="int"),
    replace(INT4, cell_columns=12),
    replace(INT4, cell_columns=0),
    replace(INT4, input_transform=TransformKind("hadamard", 32), output_transform=TransformKind("shared", 8)),
    replace(INT4, input_transform=TransformKind("diagonal", 1)),
    Scheme(FP4, 1, 16, "F8_E4M3", global_scale="tensor", input_transform=TransformKind("per-block", 16)),
    Scheme(FP4, 1, 16, "F8_E4M3", global_scale="row"),
    Scheme(FP6, 1, 32, "F8_E8M0"),
    Scheme(FP8, 16, 64, "F32"),
    Scheme(FP8_E5M2, 0, 0, "F32"),
    Scheme(Element("float", 4, 0), 1, 32, "BF16"),
    Scheme(CODEBOOK3, 1, 64, "F16", centered=True, input_transform=ROTOR, residual_rank=2),
    *(Scheme(Element("codebook", bits), 1, 32, "F32") for bits in (2, 4, 8)),
]


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_the_fused_kernel_agrees_with_the_reference(scheme):
    for columns in (160, 160 if scheme.input_transform else 77):
        weight = random_weight(scheme, (40, columns))
        expected = decode_reference(weight)
        tolerance = 0 if decodes_exactly(weight) else 1e-6 * np.abs(expected).max()
        np.testing.assert_allclose(Decoded(weight).read(), expected, rtol=0, atol=tolerance)
        tiles = np.concatenate(list(Decoded(weight).tiles(5, 37)))
        np.testing.assert_allclose(tiles, decode_reference(weight, 5, 37), rtol=0, atol=tolerance)


@pytest.mark.parametrize("dtype", ["BF16", "F16"])
def test_sixteen_bit_output_is_the_nearest_value(dtype):
    weight = random_weight(INT4, (64, 256))
    assert np.array_equal(Decoded(weight, dtype).read(), round_to(decode_reference(weight), dtype))


@pytest.mark.parametrize("dtype", ["BF16", "F16"])
def test_native_casts_match_numpy_on_every_kind_of_value(dtype):
    every = np.arange(2**16, dtype=np.uint16).view(NUMPY[dtype])
    np.testing.assert_array_equal(convert(every, dtype, "F32"), to_float(every, dtype))
    rng = np.random.default_rng(0)
    patterns = rng.integers(0, 2**32, 2**18, dtype=np.uint32)
    values = np.concatenate([patterns, patterns & 0xFFFF8000, patterns & 0xFFFFF000]).view(np.float32)
    np.testing.assert_array_equal(
        to_float(convert(values, "F32", dtype), dtype), to_float(round_to(values, dtype), dtype)
    )


def test_float16_has_the_same_bits_on_a_processor_that_cannot_convert_it():
    script = """
import zlib, numpy as np
from weighbridge.kernels.cpu.halves import HAS_HALVES
from weighbridge.kernels.dense import convert
bits = np.random.default_rng(0).integers(0, 2**32, 2**18, dtype=np.uint32)
floats = np.concatenate([bits, bits & 0xFFFFF000]).view(np.float32)
every = np.arange(2**16, dtype=np.uint16).view(np.float16)
print(HAS_HALVES, zlib.crc32(convert(floats, "F32", "F16")), zlib.crc32(convert(every, "F16", "F32")))
"""
    here, plain = (
        subprocess.check_output([sys.executable, "-c", script], env=os.environ | cpu, text=True).split()
        for cpu in ({}, {"NUMBA_CPU_NAME": "generic"})
    )
    assert plain == ["False", *here[1:]]


def test_minifloat_levels_match_ml_dtypes():
    import ml_dtypes

    for element, dtype in (
        (FP4, ml_dtypes.float4_e2m1fn),
        (FP6, ml_dtypes.float6_e2m3fn),
        (FP8, ml_dtypes.float8_e4m3fn),
    ):
        np.testing.assert_array_equal(
            levels(element), np.arange(2**element.bits, dtype=np.uint8).view(dtype).astype(float)
        )


@pytest.mark.parametrize("size", [100, 2**16])
def test_a_difference_counts_what_is_not_the_nearest_value(size):
    wanted = np.random.default_rng(0).normal(size=size).astype(np.float32)
    found = round_to(wanted, "BF16")
    clean = difference(found, "BF16", wanted)
    assert clean.not_nearest == 0
    assert clean.relative_error == pytest.approx(
        np.linalg.norm(found.astype(float) - wanted) / np.linalg.norm(wanted), 1e-4
    )
    found.view(np.uint16)[7] += 1
    found[9] = np.nan
    spoiled = difference(found, "BF16", wanted)
    assert (spoiled.not_nearest, spoiled.relative_error) == (2, np.inf)


def test_a_group_index_outside_the_scales_never_reaches_the_kernel():
    weight = random_weight(replace(INT4, reordered=True), (8, 64))
    with pytest.raises(CheckpointError, match="g_idx points outside"):
        Decoded(replace(weight, group_index=InMemory("I32", np.full(64, 2)))).read()
