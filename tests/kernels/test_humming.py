"""What `convert` writes, loaded by Humming's own loader and run by its kernel."""

import json
import os
import re
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

import weighbridge
from tests.support.fixtures import base_of, checkpoints, fixture, humming_objection
from tests.support.kernels import INT4, NVFP4, checkpoint_of, codes_of, relative_error, run_check, save_as
from weighbridge.ir.scheme import (
    FP4,
    FP6,
    FP8,
    FP8_DYNAMIC,
    FP8_E5M2,
    FP8_STATIC,
    INT8_DYNAMIC,
    Activations,
    Scheme,
    TransformKind,
    integer,
)

pytestmark = pytest.mark.gpu

# A local folder with some of the model's layers serves where the Hub is out of reach.
REAL_MODEL = os.environ.get("WEIGHBRIDGE_REAL_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
FP8_CHANNEL = Scheme(FP8, 1, 0, "BF16")


def rotated(scheme, size):
    return replace(scheme, input_transform=TransformKind("hadamard", size))


SCHEMES = [
    *(Scheme(integer(bits), 1, 128, "BF16") for bits in (2, 3, 4, 8)),
    *(Scheme(integer(bits), 1, 64, "BF16", zero="int") for bits in (2, 3, 4, 8)),
    NVFP4,
    Scheme(FP4, 1, 32, "F8_E8M0"),
    FP8_CHANNEL,
    Scheme(FP8, 0, 0, "F32"),
    Scheme(FP8, 128, 128, "F32"),
    Scheme(integer(8), 1, 0, "BF16", activations=INT8_DYNAMIC),
    Scheme(integer(4), 1, 128, "BF16", activations=INT8_DYNAMIC),
    Scheme(integer(4), 1, 128, "BF16", zero="int", activations=INT8_DYNAMIC),
    Scheme(integer(4), 1, 128, "BF16", activations=FP8_DYNAMIC),
    Scheme(FP8, 128, 128, "F32", activations=FP8_DYNAMIC),
    Scheme(FP8, 1, 128, "BF16", activations=FP8_DYNAMIC),
    replace(FP8_CHANNEL, activations=FP8_DYNAMIC),
    Scheme(FP8, 0, 0, "F32", activations=FP8_STATIC),
    Scheme(FP8, 128, 128, "F32", activations=Activations(FP8, "group", 128)),
]
# Only Humming's own format holds these as they are.
NATIVE_SCHEMES = [
    replace(INT4, zero="float"),
    Scheme(FP6, 1, 32, "BF16"),
    Scheme(FP8_E5M2, 1, 128, "BF16"),
    replace(NVFP4, global_scale="row"),
    rotated(INT4, 64),
    rotated(INT4, 512),
    rotated(NVFP4, 16),
    rotated(replace(FP8_CHANNEL, activations=FP8_DYNAMIC), 128),
]


@pytest.fixture(autouse=True)
def _needs_humming():
    pytest.importorskip("humming.layer")


def assert_humming_runs(source, folder, **options):
    """The check holds Humming against our reader. The product below holds it against the source."""
    from weighbridge.kernels.humming import HummingKernel

    weighbridge.convert(source, folder, to="humming", **options)
    outcome = run_check(folder, "humming")
    assert outcome.check.status == "passed", outcome.findings
    original = weighbridge.open(source, base=options.get("base"))
    for name, weight in weighbridge.open(folder).weights.items():
        kernel = HummingKernel(folder, name).start([16])
        inputs = torch.randn(16, weight.shape[1], generator=torch.Generator().manual_seed(0)).to(kernel.dtype)
        if weight.input_scale:
            inputs *= 64 * weight.input_scale.scale.multipliers()[0]
        wanted = inputs.double().numpy() @ original.dequantize(name).T
        if f"{name}.bias" in original.tensors:
            wanted += original.effective_tensor(f"{name}.bias").read_floats()
        assert relative_error(kernel(inputs.cuda()), wanted) < (0.04 if weight.scheme.activations else 0.008)
    return outcome.check


@pytest.mark.parametrize("dtype", ["BF16", "F16"])
@pytest.mark.parametrize("scheme", SCHEMES + NATIVE_SCHEMES, ids=str)
def test_each_scheme(tmp_path, scheme, dtype):
    source_format = "compressed-tensors" if scheme in SCHEMES else "humming"
    if scheme.scale_dtype == "BF16":
        scheme = replace(scheme, scale_dtype=dtype)
    checkpoint = checkpoint_of([scheme], (384, 1024), dtype, bias=True)
    for name, weight in checkpoint.weights.items():
        if scheme.global_scale == "tensor" and source_format == "compressed-tensors":
            checkpoint.weights[name] = replace(
                weight, global_scale=weight.global_scale.oriented(divides=True)
            )
    check = assert_humming_runs(save_as(source_format, checkpoint, tmp_path / "source"), tmp_path / "humming")
    assert check.layers[0].scheme == str(scheme)


def test_mixed_widths(tmp_path):
    checkpoint = checkpoint_of([SCHEMES[index] for index in (2, 0, 2, 5, 3)], (384, 1024))
    check = assert_humming_runs(
        save_as("compressed-tensors", checkpoint, tmp_path / "source"), tmp_path / "humming"
    )
    assert [layer.scheme[:4] for layer in check.layers] == ["int4", "int2", "int4", "int3", "int8"]


@pytest.mark.parametrize(
    "path",
    [path for path in checkpoints() if not humming_objection(path)],
    ids=lambda path: f"{path.parent.name}/{path.name}",
)
def test_every_fixture_that_converts(tmp_path, path):
    assert_humming_runs(path, tmp_path / "humming", base=base_of(path))


@pytest.mark.network
def test_real_layers(tmp_path):
    weighbridge.convert(REAL_MODEL, tmp_path / "w4", to="compressed-tensors", scheme="w4a16-g64")
    check = assert_humming_runs(tmp_path / "w4", tmp_path / "humming")
    assert len(check.layers) >= 7
    assert {layer.scheme for layer in check.layers} == {"int4-g64"}


def test_a_config_that_humming_cannot_load_fails_the_check():
    outcome = run_check(fixture("humming/legacy_checkpoint/humming"), "humming", layers=re.compile("q_proj"))
    assert (outcome.check.status, codes_of(outcome)) == ("failed", {"forward-kernel-error"})


def test_one_flipped_bit_in_what_humming_loads_is_always_found(tmp_path):
    checkpoint = checkpoint_of([SCHEMES[2]], (384, 1024))
    folder = save_as("humming", checkpoint, tmp_path / "humming")
    checkpoint = replace(checkpoint, format="humming", origin=replace(checkpoint.origin, root=folder))
    sound = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    torch.manual_seed(0)
    for trial in range(200):
        tensors = {name: tensor.clone() for name, tensor in sound.items()}
        # Even trials flip any bit of a code, and odd ones the lowest bit of a scale.
        part, dtype = (("weight", torch.uint8), ("weight_scale", torch.int16))[trial % 2]
        values = tensors[f"model.layers.0.proj.{part}"].view(dtype).view(-1)
        values[torch.randint(len(values), ())] ^= 1 if trial % 2 else 1 << trial // 2 % 8
        save_file(tensors, folder / "model.safetensors")
        assert "forward-wrong-weights" in codes_of(run_check(checkpoint, "humming"))


def test_an_overflow_inside_humming_is_found(tmp_path):
    # Humming rounds a row's sum to float16 before it applies the row's scale.
    checkpoint = checkpoint_of([Scheme(FP8_E5M2, 1, 0, "F16")], (384, 1024), "F16")
    (finding,) = run_check(save_as("humming", checkpoint, tmp_path / "humming"), "humming").findings
    assert (finding.code, "overflows" in finding.fix) == ("forward-not-finite", True)


def test_a_rotation_that_humming_is_not_told_of_is_found(tmp_path):
    folder = save_as("humming", checkpoint_of([rotated(SCHEMES[2], 64)], (384, 1024)), tmp_path / "humming")
    checkpoint, config = weighbridge.open(folder), json.loads((folder / "config.json").read_text())
    del config["quantization_config"]["hadamard_block_size"]
    (folder / "config.json").write_text(json.dumps(config))
    assert codes_of(run_check(checkpoint, "humming")) == {"forward-mismatch"}
