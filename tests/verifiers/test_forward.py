import re
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

import weighbridge
from tests.support.fixtures import base_of, checkpoints, fixture
from tests.support.kernels import (
    BOTH_SIDES,
    INT4,
    NVFP4,
    ROTORQUANT,
    SCHEMES,
    TRITON_DEVICE,
    checkpoint_of,
    codes_of,
    run_check,
)
from weighbridge.inference import linear
from weighbridge.ir.findings import WeighbridgeError
from weighbridge.ir.reference import decode_stored, unpack_reference
from weighbridge.ir.scheme import FP8, Scheme, TransformKind, integer
from weighbridge.ir.tensor import InMemory
from weighbridge.ir.transform import Transform
from weighbridge.kernels.forward import CpuKernel
from weighbridge.kernels.packed import pack_weight
from weighbridge.verifiers.forward import backends, on_cpu, on_gpu
from weighbridge.verifiers.forward import check as forward_check
from weighbridge.verifiers.forward.reference import with_numba

FIRST = "model.layers.0.proj"
ON_GPU = pytest.param("triton", marks=pytest.mark.gpu)
EIGHT_BITS = Scheme(integer(8), 1, 32, "BF16")


def break_kernels(monkeypatch, damage):
    """The checkpoint stays sound. Only what the kernels compute from is changed."""

    def faulty(weight):
        packed = pack_weight(weight)
        damage(packed)
        return packed

    for module in (on_cpu, linear):
        monkeypatch.setattr(module, "pack_weight", faulty)


@pytest.mark.parametrize("backend", ["cpu", ON_GPU])
@pytest.mark.parametrize("path", checkpoints(), ids=lambda path: f"{path.parent.name}/{path.name}")
def test_every_clean_fixture_passes(path, backend):
    checkpoint = weighbridge.open(path, base=base_of(path))
    outcome = run_check(checkpoint, backend)
    assert (outcome.check.status, codes_of(outcome)) == ("passed", set())
    assert {layer.module for layer in outcome.check.layers} == set(checkpoint.weights)


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
@pytest.mark.parametrize(
    ("backend", "dtype"),
    [("cpu", "BF16"), *(pytest.param("triton", dtype, marks=pytest.mark.gpu) for dtype in ("BF16", "F16"))],
)
def test_a_sound_kernel_stays_well_inside_the_tolerance(scheme, backend, dtype):
    check = run_check(checkpoint_of([scheme], (72, 768), dtype, bias=True), backend).check
    assert (check.status, check.backend, check.figures["weights_read_back"]) == ("passed", backend, 72 * 768)
    assert check.figures["relative_error"] < check.figures["tolerance"] / 2
    assert check.figures["max_error"] < check.figures["max_tolerance"] / 2


@pytest.mark.parametrize(("scheme", "dtype"), [(BOTH_SIDES, "BF16"), (ROTORQUANT, "F16")], ids=str)
def test_the_triton_backend_passes_and_says_where_it_ran(scheme, dtype):
    check = run_check(checkpoint_of([scheme], (16, 32), dtype, bias=True), "triton").check
    assert (check.status, check.backend) == ("passed", "triton")
    assert ("interpreter" in check.device) == (TRITON_DEVICE == "cpu")


def test_an_ill_conditioned_transform_raises_no_false_alarm():
    checkpoint = checkpoint_of([replace(NVFP4, input_transform=TransformKind("shared", 16))], (8, 16))
    weight = checkpoint.weights[FIRST]
    # Q all but cancels the direction that the transform magnifies.
    direction = np.linalg.svd(decode_stored(weight, 0, 8))[2][-1]
    blocks = InMemory("F32", (np.eye(16) + 1000 * np.outer(direction, direction))[None])
    checkpoint.weights[FIRST] = replace(
        weight, input_transform=Transform(weight.input_transform.kind, blocks)
    )
    assert run_check(checkpoint).check.status == "passed"


@pytest.mark.parametrize(
    ("backend", "shape", "trials"),
    [
        ("cpu", (24, 512), 60),
        ("triton", (8, 32), 1),
        pytest.param("triton", (128, 1024), 60, marks=pytest.mark.gpu),
    ],
)
@pytest.mark.parametrize("scheme", [INT4, EIGHT_BITS, Scheme(FP8, 1, 0, "BF16"), ROTORQUANT], ids=str)
def test_one_flipped_bit_in_a_kernel_is_always_found_and_placed(monkeypatch, scheme, backend, shape, trials):
    if trials == 1 and scheme != EIGHT_BITS:
        pytest.skip("the interpreter takes only the scheme with the finest steps")
    checkpoint, rng, bits = checkpoint_of([scheme], shape), np.random.default_rng(0), scheme.element.bits
    codes = unpack_reference(checkpoint.weights[FIRST].codes, 0, shape[0])
    for _ in range(trials):
        row, column, bit = (int(rng.integers(limit)) for limit in (*shape, bits))
        if scheme.element == FP8 and {0, 0x7F} & {
            codes[row, column] & 0x7F,
            (codes[row, column] ^ 1 << bit) & 0x7F,
        }:
            continue  # the sign of a zero is no fault, and a NaN spoils its whole row

        def flip(packed, row=row, position=column * bits + bit):
            packed.arrays["codes"][row * packed.geometry.row_bytes + position // 8] ^= 1 << position % 8

        break_kernels(monkeypatch, flip)
        outcome = run_check(checkpoint, backend)
        (finding,) = (finding for finding in outcome.findings if finding.code == "forward-wrong-weights")
        assert (outcome.check.status, outcome.check.figures["wrong_weights"]) == ("failed", 1)
        assert (finding.tensor, finding.expected.split(" at ")[1]) == (FIRST, f"row {row}, column {column}")


def nudge(name):
    def damage(packed):
        packed.arrays[name][3] += 1

    return damage


def transpose(name):
    return lambda packed: packed.arrays.update({name: packed.arrays[name].swapaxes(1, 2).copy()})


FAULTS = {
    "scale-step": (INT4, nudge("scales")),
    "zero-point": (replace(INT4, zero="int"), nudge("zeros")),
    "group-index": (replace(INT4, reordered=True), lambda packed: packed.arrays["cell_of_run"][:160].sort()),
    "global-scale": (NVFP4, lambda packed: np.reciprocal(packed.arrays["factors"], packed.arrays["factors"])),
    "transposed-rotor": (ROTORQUANT, transpose("input_blocks")),
    "transposed-output": (BOTH_SIDES, transpose("output_blocks")),
    "dropped-transform": (BOTH_SIDES, lambda packed: packed.arrays.pop("input_blocks")),
    "dropped-residual": (ROTORQUANT, lambda packed: packed.arrays.pop("residual_left")),
}


@pytest.mark.parametrize("backend", ["cpu", ON_GPU])
@pytest.mark.parametrize("fault", FAULTS)
def test_forward_alone_catches_a_faulty_kernel(monkeypatch, fault, backend):
    scheme, damage = FAULTS[fault]
    break_kernels(monkeypatch, damage)
    outcome = run_check(checkpoint_of([scheme]), backend)
    assert outcome.check.status == outcome.check.layers[0].status == "failed"
    assert {finding.tensor for finding in outcome.findings} == {FIRST}


@pytest.mark.parametrize("batch", on_cpu.CpuCandidate.batches)
def test_a_fault_at_one_batch_size_is_named(monkeypatch, batch):
    sound = CpuKernel.multiply
    monkeypatch.setattr(
        CpuKernel, "multiply", lambda self, inputs: sound(self, inputs) * (1 + 1e-4 * (len(inputs) == batch))
    )
    (finding,) = run_check(checkpoint_of([INT4])).findings
    assert (finding.code, finding.found.split("batch size ")[1]) == ("forward-mismatch", str(batch))


def test_a_weight_that_only_the_decode_kernel_gets_wrong_is_found(monkeypatch):
    launch = pytest.importorskip("weighbridge.kernels.triton.launch")
    sound = launch.multiply

    def faulty(packed, inputs, bias=None, tiling=None):
        outputs = sound(packed, inputs, bias, tiling)
        outputs[:, 5] += 0.002 * inputs[:, 20] * ((tiling.batch if tiling else len(inputs)) <= 16)
        return outputs

    monkeypatch.setattr(launch, "multiply", faulty)
    (finding,) = run_check(checkpoint_of([INT4], (8, 32)), "triton").findings
    assert finding.expected.endswith("row 5, column 20")


def test_a_nan_scale_fails_and_leaves_a_valid_report():
    checkpoint = checkpoint_of([INT4, INT4])
    checkpoint.weights[FIRST].scales.values[2, 1] = np.nan
    outcome = run_check(checkpoint)
    assert [layer.status for layer in outcome.check.layers] == ["failed", "passed"]
    assert "forward-not-finite" in codes_of(outcome)
    assert outcome.check.figures["relative_error"] is None


def test_damage_that_stops_a_kernel_is_a_finding():
    checkpoint = checkpoint_of([replace(INT4, reordered=True), INT4], bias=True)
    checkpoint.weights[FIRST].group_index.values[0] = 99
    checkpoint.tensors["model.layers.1.proj.bias"] = InMemory("F32", [1.0])
    assert codes_of(run_check(checkpoint)) == {"group-index-invalid", "tensor-shape"}


def test_layers_narrows_the_check_but_never_to_nothing():
    checkpoint = checkpoint_of([INT4, INT4], bias=True)
    check = run_check(checkpoint, layers=re.compile(r"\.1\.")).check
    assert ([layer.module for layer in check.layers], check.layers_total) == (["model.layers.1.proj"], 2)
    assert run_check(checkpoint, layers=re.compile("bias")).check.status == "skipped"
    assert run_check(checkpoint_of([])).check.status == "skipped"
    with pytest.raises(WeighbridgeError, match="--layers matches no module"):
        run_check(checkpoint, layers=re.compile("nothing"))


def test_a_backend_that_is_missing_is_an_error_and_no_fallback(monkeypatch):
    checkpoint = replace(checkpoint_of([INT4]), format="humming")
    with pytest.raises(WeighbridgeError, match="must be one of auto, cpu, triton, humming"):
        run_check(checkpoint, "cuda")
    with pytest.raises(WeighbridgeError, match="loads Humming checkpoints"):
        run_check(checkpoint_of([INT4]), "humming")
    monkeypatch.setattr(backends, "_gpu_name", lambda: None)
    with pytest.raises(WeighbridgeError, match="needs a CUDA device"):
        run_check(checkpoint, "humming")
    monkeypatch.setattr(backends, "_gpu_name", lambda: "a GPU")
    for module in ("weighbridge.kernels.humming", "weighbridge.kernels.triton.launch"):
        monkeypatch.setitem(sys.modules, module, None)
    for backend in ("humming", "triton"):
        with pytest.raises(WeighbridgeError, match=r"weighbridge\[gpu\]"):
            run_check(checkpoint, backend)
    outcome = run_check(checkpoint, "auto")
    assert (outcome.check.backend, outcome.findings[0].code) == ("cpu", "forward-backend-passed-over")


@pytest.mark.parametrize("backend", ["cpu", ON_GPU])
def test_a_fault_far_into_a_large_layer_is_placed(monkeypatch, backend):
    monkeypatch.setattr(with_numba, "_BAND_WEIGHTS", 1 << 19)
    monkeypatch.setattr(on_gpu, "_BAND_WEIGHTS", 1 << 19)

    def flip(packed):
        packed.arrays["codes"][900 * packed.geometry.row_bytes + 7] ^= 16

    break_kernels(monkeypatch, flip)
    outcome = run_check(checkpoint_of([INT4], (1100, 1024)), backend)
    assert outcome.check.figures["wrong_weights"] == 1
    assert outcome.findings[-1].expected.endswith("row 900, column 15")


@pytest.fixture
def tried_on_a_gpu(monkeypatch):
    """The layers that reach the GPU, in order. The CPU's kernel stands in for Triton's."""
    tried = []

    def candidate(weight, bias, dtype, device):
        tried.append(weight)
        return on_cpu.CpuCandidate(weight, bias)

    monkeypatch.setattr(forward_check, "has_gpu_driver", lambda: True)
    monkeypatch.setattr(
        forward_check, "choose_backend", lambda *_: backends.Backend("triton", "cuda", "a GPU")
    )
    monkeypatch.setattr(on_gpu, "TritonCandidate", candidate)
    return tried


def test_each_kind_of_layer_is_compiled_ahead_and_every_layer_is_still_checked(tried_on_a_gpu):
    path = fixture("compressed-tensors/w4a16-asym-g32")
    weights = weighbridge.open(path).weights
    shapes = sorted({weight.shape for weight in weights.values()})
    layers = weighbridge.verify(path, workers=1).check("forward").layers
    ahead, checked = tried_on_a_gpu[: len(shapes)], tried_on_a_gpu[len(shapes) :]
    assert sorted(weight.shape for weight in ahead) == shapes
    assert sorted(weight.shape for weight in checked[: len(shapes)]) == shapes
    assert sorted(weight.name for weight in checked) == sorted(weights)
    assert [layer.module for layer in layers] == sorted(weights)


def test_an_error_while_compiling_ahead_comes_from_the_check(monkeypatch, tried_on_a_gpu):
    def fail(candidate):
        raise WeighbridgeError("no compiler")

    monkeypatch.setattr(forward_check, "measure", fail)
    with pytest.raises(WeighbridgeError, match="no compiler"):
        weighbridge.verify(fixture("compressed-tensors/w4a16-asym-g32"))


def test_a_full_gpu_is_an_error_and_no_fault_of_the_checkpoint(monkeypatch, tried_on_a_gpu):
    def fail(candidate):
        raise torch.cuda.OutOfMemoryError

    monkeypatch.setattr(forward_check, "measure", fail)
    with pytest.raises(WeighbridgeError, match=r"out of GPU memory\. Pass --workers 1"):
        run_check(checkpoint_of([INT4]), "triton")


def test_the_cpu_backend_does_not_import_torch():
    script = (
        "import sys, weighbridge\n"
        "report = weighbridge.verify(sys.argv[1], checks=['forward'], backend='cpu')\n"
        "assert report.check('forward').status == 'passed' and 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, fixture("compressed-tensors/w4a16-asym-g32")], check=True)
