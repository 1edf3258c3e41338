from dataclasses import replace

import numpy as np
import pytest

from tests.support.kernels import INT4, NVFP4, SCHEMES, awkward_shape, relative_error
from tests.support.weights import random_weight
from weighbridge.ir.dtypes import round_to
from weighbridge.ir.reference import decode_reference
from weighbridge.ir.scheme import TransformKind
from weighbridge.ir.weight import Packing
from weighbridge.kernels.forward import CpuKernel
from weighbridge.kernels.packed import pack_weight


def assert_forward_is_right(weight, batches=(1, 3, 20)):
    kernel, dense = CpuKernel(pack_weight(weight)), decode_reference(weight)
    for batch in batches:
        inputs = np.random.default_rng(batch).normal(size=(batch, weight.shape[1])).astype(np.float32)
        assert relative_error(kernel.forward(inputs), inputs @ dense.T) < 2e-6


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_every_path_agrees_with_the_reference(scheme):
    assert_forward_is_right(random_weight(scheme, awkward_shape(scheme)))


def test_random_shapes_cells_and_layouts():
    rng = np.random.default_rng(0)
    for seed in range(60):
        cells = {"cell_rows": int(rng.choice([0, 1, 3])), "cell_columns": int(rng.choice([0, 5, 8, 24, 256]))}
        scheme = replace(INT4, **cells, zero=(None, "int", "float")[seed % 3])
        shape = 8 * int(rng.integers(1, 4)), int(rng.integers(1, 600))
        assert_forward_is_right(random_weight(scheme, shape, seed, list(Packing)[seed % len(Packing)]))


def test_a_global_scale_may_divide():
    weight = random_weight(NVFP4, (8, 64))
    assert_forward_is_right(replace(weight, global_scale=weight.global_scale.oriented(divides=True)))


def test_a_large_hadamard_matrix_is_applied_but_never_stored():
    weight = random_weight(replace(INT4, input_transform=TransformKind("hadamard", 1024)), (8, 2048))
    assert_forward_is_right(weight)
    assert max(array.size for array in pack_weight(weight).arrays.values()) <= 128**2


def test_weights_can_be_rounded_to_the_model_dtype():
    weight = random_weight(NVFP4, (8, 64))
    rounded = CpuKernel(pack_weight(weight), "BF16").dequantize(0, 8)
    assert np.array_equal(rounded, round_to(decode_reference(weight), "BF16").astype(np.float32))


def test_threads_change_no_bit():
    kernel = CpuKernel(pack_weight(random_weight(INT4, (1025, 2048))))
    inputs = np.random.default_rng(0).normal(size=(2, 2048)).astype(np.float32)
    assert np.array_equal(kernel.multiply(inputs, threads=4), kernel.multiply(inputs))


def test_sizes_are_checked_before_the_kernel_trusts_them():
    kernel = CpuKernel(pack_weight(random_weight(INT4, (8, 64))))
    with pytest.raises(ValueError, match="rows of 64 inputs"):
        kernel.multiply(np.zeros((1, 72), np.float32))
    with pytest.raises(ValueError, match="outside"):
        kernel.dequantize(4, 9)
