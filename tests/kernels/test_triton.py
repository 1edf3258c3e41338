"""On a GPU these run the compiled kernels, and elsewhere Triton's interpreter."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.support.kernels import INT4, NVFP4, SCHEMES, TRITON_DEVICE, awkward_shape, relative_error
from tests.support.weights import pack, random_weight
from weighbridge.ir.reference import decode_stored
from weighbridge.ir.scheme import CODEBOOK4, FP6, FP8, FP8_E5M2, Scheme
from weighbridge.ir.tensor import InMemory
from weighbridge.kernels.packed import pack_weight

launch = pytest.importorskip("weighbridge.kernels.triton.launch")
DTYPES = [torch.bfloat16, torch.float16, torch.float32]


def load(weight):
    exact = torch.tensor(decode_stored(weight, 0, weight.shape[0])[:, : weight.used_columns])
    return pack_weight(weight).moved(lambda array: torch.from_numpy(array).to(TRITON_DEVICE)), exact


def assert_product_is_right(weight, dtype, tokens, tiling=None):
    packed, exact = load(weight)
    generator = torch.Generator().manual_seed(tokens)
    inputs, bias = (
        torch.randn(size, generator=generator).to(dtype) for size in ((tokens, exact.shape[1]), (len(exact),))
    )
    found = launch.multiply(packed, inputs.to(TRITON_DEVICE), bias.to(TRITON_DEVICE), tiling)
    assert found.dtype == dtype
    assert relative_error(found, inputs.double() @ exact.T + bias) < torch.finfo(dtype).eps / 2 + 2e-6


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_both_kernels_agree_with_the_reference(scheme, dtype):
    if TRITON_DEVICE == "cpu" and DTYPES[SCHEMES.index(scheme) % 3] != dtype and scheme != SCHEMES[3]:
        pytest.skip("the interpreter takes each scheme in one dtype")
    weight = random_weight(scheme, awkward_shape(scheme))
    packed, exact = load(weight)
    tolerance = {"rtol": torch.finfo(dtype).eps / 2 + 3e-7, "atol": 3e-8}
    torch.testing.assert_close(launch.dequantize(packed, dtype).cpu().double(), exact, **tolerance)
    assert_product_is_right(weight, dtype, 3)


@pytest.mark.parametrize("tokens", [1, 17, 130])
def test_each_batch_size_has_a_tiling_that_works(tokens):
    assert_product_is_right(random_weight(INT4, (70, 256)), torch.bfloat16, tokens)


def test_a_product_split_along_its_rows_adds_the_bias_once():
    weight = random_weight(replace(INT4, cell_columns=128), (24, 500))
    assert_product_is_right(weight, torch.float16, 5, launch.Tiling(16, 64, 128, parts=2))


@pytest.mark.parametrize("element", [FP6, FP8, FP8_E5M2], ids=str)
def test_every_minifloat_code_has_its_value(element):
    codes = pack(np.arange(256)[None] % 2**element.bits, element.bits)
    weight = random_weight(Scheme(element, 0, 0, "F32"), (1, 256))
    packed, exact = load(replace(weight, codes=codes, scales=InMemory("F32", [[1]])))
    np.testing.assert_array_equal(launch.dequantize(packed, torch.float32).cpu(), exact)


def test_chosen_rows_under_a_global_scale_that_divides():
    weight = random_weight(NVFP4, (40, 64))
    packed, exact = load(replace(weight, global_scale=weight.global_scale.oriented(divides=True)))
    rows = torch.tensor([39, 0, 7])
    assert (
        relative_error(launch.dequantize(packed, torch.float32, rows.to(TRITON_DEVICE)), exact[rows]) < 2e-7
    )


def test_inputs_of_the_wrong_width_never_reach_the_kernel():
    packed, _ = load(random_weight(INT4, (8, 64)))
    with pytest.raises(ValueError, match="do not fit 8 x 64"):
        launch.multiply(packed, torch.zeros(1, 32, device=TRITON_DEVICE))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize("tokens", [1, 16, 48, 300])
def test_a_layer_of_real_size(tokens, dtype):
    assert_product_is_right(random_weight(replace(INT4, cell_columns=128), (1024, 4096)), dtype, tokens)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize("tokens", [1, 300])
def test_a_codebook_layer_of_real_size(tokens, dtype):
    assert_product_is_right(random_weight(Scheme(CODEBOOK4, 1, 64, "F32"), (1024, 4096)), dtype, tokens)
