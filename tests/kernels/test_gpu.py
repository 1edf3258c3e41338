"""The GPU gives the CPU's bytes. Tests marked `gpu` repeat the others on millions of weights."""

import gc
import os
import re
import subprocess
import sys
import threading
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from tests.support.gpus import INTERPRETED, SIZES
from tests.support.kernels import INT4, NVFP4, SCHEMES
from tests.support.weights import random_weight
from weighbridge.converters.planning.named_schemes import parse_scheme
from weighbridge.ir.dtypes import NUMPY, as_bytes, round_to
from weighbridge.ir.findings import CheckpointError
from weighbridge.ir.scheme import CODEBOOK3, FP6, FP8, FP8_E5M2, Scheme, affine
from weighbridge.ir.tensor import InMemory
from weighbridge.ir.transform import hadamard
from weighbridge.ir.weight import Packing
from weighbridge.kernels.decode import Decoded
from weighbridge.kernels.gpu import streams
from weighbridge.kernels.gpu.device import Work
from weighbridge.kernels.quantize import Rounding, fitted_global_scale
from weighbridge.storage.containers.stored import StoredTensor

DENSE = ["BF16", "F16", "F32"]


def named(name, scale_dtype=None):
    scheme = replace(parse_scheme(name), activations=None)
    return replace(scheme, scale_dtype=scale_dtype or scheme.scale_dtype)


ROUNDED = [
    named("w4a16-g32", "BF16"),
    named("w4a16-g24-asym", "F16"),
    named("w3a16-g16-asym"),
    named("w2a16-channel", "F16"),
    named("w8a16-channel", "BF16"),
    named("w6a16-g128"),
    named("q5_1", "F16"),
    affine(4, 32, "BF16"),
    named("fp8", "BF16"),
    named("fp8-static"),
    Scheme(FP8, 8, 32, "F32"),
    Scheme(FP8_E5M2, 1, 0, "F32"),
    named("nvfp4"),
    named("mxfp4"),
    named("mxfp8"),
    Scheme(FP6, 1, 32, "F8_E8M0"),
]
DECODED = [
    *(scheme for scheme in SCHEMES if not (scheme.input_transform or scheme.output_transform)),
    NVFP4,
    affine(4, 32, "F16"),
    Scheme(CODEBOOK3, 1, 64, "F16", centered=True, global_scale="row"),
    replace(INT4, scale_dtype="F8_E5M2"),
]


def hard_values(shape, dtype, seed):
    """Ordinary rows among ties, zeros of both signs, one-sided rows, outliers, subnormals and huge values."""
    rng = np.random.default_rng(seed)
    values = rng.standard_normal(shape, np.float32) * 0.02
    least, most = (2.0**-24, 6e4) if dtype == "F16" else (2.0**-133, 1e38)

    def rows(first):
        return values[first::12]

    rows(1)[:] = rng.integers(-15, 16, rows(1).shape) / 32
    rows(2)[:] = rng.choice([0.0, -0.0], rows(2).shape)
    rows(3)[:], rows(4)[:] = np.abs(rows(3)), -np.abs(rows(4))
    rows(5)[:, ::37] *= 300
    rows(6)[:] = rng.integers(-40, 41, rows(6).shape) * least
    rows(7)[:] *= 2.0 ** rng.integers(-30, 4, rows(7).shape)
    if seed % 2:
        rows(8)[:] = rng.uniform(-most, most, rows(8).shape)
    return round_to(values, dtype)


def rounded(source, scheme, device, bits=None, **more):
    """The rounded rows from the second row of cells on."""
    rounding = Rounding("layer", source, scheme, **more)
    rounder = rounding.rounder(fitted_global_scale(scheme, max(map(abs, rounding.extremes()))))
    return (device.rounder(rounder) if device else rounder).rows(scheme.cell_rows or 1, source.shape[0], bits)


def assert_same_rows(found, wanted):
    assert (found.start, found.first_cell_row) == (wanted.start, wanted.first_cell_row)
    for part in ("scales", "zeros", "centers", "stream"):
        ours, theirs = getattr(found, part), getattr(wanted, part)
        assert (ours is None) == (theirs is None), part
        if ours is not None:
            assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), part
            np.testing.assert_array_equal(as_bytes(ours), as_bytes(theirs), part)
    assert found.saturated == wanted.saturated


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("scheme", ROUNDED, ids=str)
def test_rounding_gives_the_bytes_of_the_cpu(gpu, scheme, size):
    index = ROUNDED.index(scheme)
    shape = (21, 43) if size == "few" else (2100, 4107)
    for seed in (index,) if size == "few" else (index, index + 3):
        dtype = DENSE[seed % 3]
        source = InMemory(dtype, hard_values(shape, dtype, seed))
        assert_same_rows(rounded(source, scheme, gpu), rounded(source, scheme, None))
    assert gpu.layers(Work.ROUNDING) == (1, 0)


def test_codes_can_be_rounded_into_wider_fields(gpu):
    source = InMemory("BF16", hard_values((12, 43), "BF16", 0))
    assert_same_rows(rounded(source, ROUNDED[0], gpu, 8), rounded(source, ROUNDED[0], None, 8))


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_value_that_is_not_finite_is_refused(gpu, value):
    values = np.ones((4, 19), np.float32)
    values[3, 18] = value
    rounding = Rounding("layer", InMemory("BF16", values), named("w4a16-g8"))
    with pytest.raises(CheckpointError) as caught:
        gpu.rounder(rounding.rounder()).rows(0, 4)
    assert caught.value.finding.code == "value-not-finite"


def test_rounding_without_a_gpu_kernel_is_done_by_the_cpu_and_counted_so(gpu):
    source, rotated = InMemory("BF16", hard_values((8, 64), "BF16", 0)), {"transform": hadamard(32)}
    assert_same_rows(rounded(source, INT4, gpu, **rotated), rounded(source, INT4, None, **rotated))
    assert gpu.layers(Work.ROUNDING) == (0, 1)


def assert_decoded_alike(gpu, weight, dtype):
    on_cpu, rows = Decoded(weight, dtype), (3, weight.shape[0])
    found, wanted = gpu.decoded(on_cpu).read_rows(*rows), on_cpu.read_rows(*rows)
    assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape)
    np.testing.assert_array_equal(as_bytes(found), as_bytes(wanted))


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("scheme", DECODED, ids=str)
def test_dequantizing_gives_the_bytes_of_the_cpu(gpu, scheme, size):
    shape = (19 if scheme.cell_rows > 1 else 6, 141) if size == "few" else (1100, 4107)
    assert_decoded_alike(gpu, random_weight(scheme, shape), DENSE[DECODED.index(scheme) % 3])
    assert gpu.layers(Work.DEQUANTIZING) == (1, 0)


@pytest.mark.parametrize("divides", [False, True])
@pytest.mark.parametrize("applied_last", [False, True])
def test_a_global_scale_is_applied_in_the_order_of_the_cpu(gpu, divides, applied_last):
    weight = random_weight(NVFP4, (6, 64))
    factor = replace(weight.global_scale, divides=divides, applied_last=applied_last)
    assert_decoded_alike(gpu, replace(weight, global_scale=factor), "F32")


@pytest.mark.parametrize("packing", Packing, ids=lambda packing: packing.name)
def test_every_packing_is_dequantized(gpu, packing):
    assert_decoded_alike(gpu, random_weight(INT4, (8, 64), packing=packing), "BF16")


@pytest.mark.parametrize("dtype", DENSE)
def test_subnormal_and_overflowing_products_are_those_of_the_cpu(gpu, dtype):
    weight = random_weight(replace(INT4, cell_columns=8, scale_dtype="F32"), (5, 1120))
    scales = np.broadcast_to(1.37 * 2.0 ** np.linspace(-149, 123, 140), (5, 140))
    assert_decoded_alike(gpu, replace(weight, scales=InMemory("F32", scales)), dtype)
    assert gpu.layers(Work.DEQUANTIZING) == (1, 0)


def test_nan_and_transforms_are_dequantized_by_the_cpu_and_counted_so(gpu):
    weight = random_weight(INT4, (8, 64), name="spoiled")
    assert_decoded_alike(gpu, replace(weight, scales=InMemory("BF16", np.full((8, 2), -np.nan))), "F32")
    assert_decoded_alike(gpu, random_weight(replace(INT4, input_transform=hadamard(32).kind), (8, 64)), "F32")
    assert gpu.layers(Work.DEQUANTIZING) == (0, 2)


def test_transfers_of_many_threads_arrive_whole(gpu, tmp_path, monkeypatch):
    if INTERPRETED:
        monkeypatch.setattr(streams, "_STAGING_BYTES", 1000)
    data = np.random.default_rng(0).integers(0, 256, (64, 157 if INTERPRETED else 300_001), np.uint8)
    (tmp_path / "file").write_bytes(b"lead" + data.tobytes())
    stored, results = StoredTensor("U8", data.shape, str(tmp_path / "file"), 4), {}

    def work(first):
        with gpu.stream() as stream:
            sent = [stream.upload_rows(stored, first, 64), stream.upload(data[first], "U8")]
            results[first] = stream.download(*sent, stream.upload_rows(InMemory("U8", data), 0, first + 1))

    threads = [threading.Thread(target=work, args=(first,)) for first in range(8)]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            step(thread)
    for first in range(8):
        for found, wanted in zip(results[first], (data[first:], data[first], data[: first + 1]), strict=True):
            np.testing.assert_array_equal(found, wanted)


def test_pinned_memory_is_reused_only_once_no_view_of_it_is_left(gpu):
    def fetch(value):
        with gpu.stream() as stream:
            return stream.download(stream.upload(np.full(1000, value, NUMPY["F32"]), "F32"))[0]

    view = as_bytes(fetch(1)[10:]).view(np.float32)
    address = view.ctypes.data - 40
    gc.collect()
    other = fetch(2)
    assert other.ctypes.data != address and (view == 1).all()
    del view
    assert fetch(3).ctypes.data == address


def test_the_programs_compile_without_torch_and_keep_ieee_arithmetic():
    pytest.importorskip("triton")
    command = [sys.executable, "-m", "tests.support.compiled_programs", "q5_1", "nvfp4a16"]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    ran = subprocess.run(
        command, capture_output=True, text=True, env=environment, cwd=Path(__file__).parents[2]
    )
    assert ran.returncode == 0, ran.stderr
    assert ran.stdout.count(".entry ") == 8 and "div.rn.f32" in ran.stdout
    assert not re.findall(r"\bfma\.|\.ftz\.|\.approx\.|div\.full", ran.stdout)
