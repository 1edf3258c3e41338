"""`--device` as users meet it."""

import shutil
import sys

import pytest

import weighbridge
from tests.conftest import HAS_GPU
from tests.support.checkpoints import DOWN, contents, dense_llama
from tests.support.planting import edited_tensors, only
from weighbridge.kernels.gpu import device

# The interpreter is slow.
ONE_LAYER = {"include": "down_proj"}


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return dense_llama(tmp_path_factory.mktemp("dense"), layers=1, hidden=16, inner=64)


@pytest.fixture(scope="module")
def w4(dense, tmp_path_factory):
    path = tmp_path_factory.mktemp("w4") / "model"
    weighbridge.convert(dense, path, "compressed-tensors", scheme="w4a16-g32", device="cpu", **ONE_LAYER)
    return path


def account(report):
    return only(report, "device-used").message.split(": ", 1)[1]


def convert_on_both(source, folder, to, **options):
    on_gpu, on_cpu = (
        weighbridge.convert(source, folder / name, to, device=name, **options) for name in ("cuda", "cpu")
    )
    assert on_gpu.passed and on_cpu.passed
    assert contents(folder / "cuda") == contents(folder / "cpu")
    assert "device-used" not in {finding.code for finding in on_cpu.findings}
    return on_gpu


@pytest.mark.parametrize("scheme", ["w4a16-g32-asym", "fp8", "nvfp4a16"])
def test_the_gpu_writes_the_files_of_the_cpu(gpu, dense, tmp_path, scheme):
    report = convert_on_both(dense, tmp_path, "compressed-tensors", scheme=scheme, **ONE_LAYER)
    assert account(report).startswith("1 rounded, 1 compared with the original. On the CPU: all copying")


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", ["w4a16-g128", "w8a8", "fp8-block", "fp8a16-tensor", "nvfp4a16", "mxfp4"])
def test_so_it_does_for_layers_of_several_bands(gpu, tmp_path, scheme):
    dense = dense_llama(tmp_path / "dense", layers=1, hidden=1152, inner=16384)
    report = convert_on_both(dense, tmp_path, "compressed-tensors", scheme=scheme)
    assert account(report).startswith("7 rounded, 7 compared")
    assert account(convert_on_both(tmp_path / "cpu", tmp_path / "back", "dense")).startswith("7 dequantized.")


def test_the_gpu_dequantizes_to_the_files_of_the_cpu(gpu, w4, tmp_path):
    assert account(convert_on_both(w4, tmp_path, "dense")).startswith("1 dequantized.")


def test_the_report_says_when_the_gpu_had_nothing_to_do(gpu, w4, tmp_path):
    assert account(convert_on_both(w4, tmp_path, "gptq")).startswith("none. On the CPU: all copying")


def test_the_report_says_which_rounding_the_cpu_did(gpu, dense, w4, tmp_path):
    report = convert_on_both(dense, tmp_path, "compressed-tensors", like=w4)
    assert "On the CPU: 1 rounded" in account(report)


def test_a_wrong_scale_fails_on_the_gpu_as_on_the_cpu(gpu, dense, w4, tmp_path):
    sound = weighbridge.verify(w4, dense, checks="weights", device="cuda")
    assert sound.passed and account(sound).startswith("1 compared with the original.")
    faulty = shutil.copytree(w4, tmp_path / "faulty")
    with edited_tensors(faulty) as tensors:
        tensors[f"{DOWN}.weight_scale"][5, 1] *= 3
    on_gpu, on_cpu = (weighbridge.verify(faulty, dense, checks="weights", device=d) for d in ("cuda", "cpu"))
    assert only(on_gpu, "error-unexplained") == only(on_cpu, "error-unexplained")
    assert not on_gpu.passed and "On the CPU: 1 compared with the original" in account(on_gpu)


@pytest.mark.skipif(HAS_GPU, reason="there is a GPU")
def test_without_a_gpu_nothing_is_done(cli, dense, w4, tmp_path):
    for command in (["convert", w4, tmp_path / "out", "--to", "dense"], ["verify", w4, "--against", dense]):
        code, _, error = cli(*command, "--device", "cuda")
        assert code == 2 and "--device cuda" in error and "Pass --device cpu" in error
    assert not any(tmp_path.iterdir())


def test_without_triton_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(weighbridge.WeighbridgeError, match=r"weighbridge\[gpu\]"):
        device.load_compiler()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"device": "tpu"}, "one of auto, cpu, cuda"),
        ({"device": "cuda:1"}, "CUDA_VISIBLE_DEVICES"),
        ({"device": "cuda", "cluster": "local"}, "exclude each other"),
    ],
)
def test_a_device_that_cannot_be_is_refused(w4, tmp_path, options, words):
    with pytest.raises(weighbridge.WeighbridgeError, match=words):
        weighbridge.convert(w4, tmp_path / "out", "dense", **options)
