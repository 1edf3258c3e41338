"""Weights in files beside the shards, and files that only look like them."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import weighbridge
from tests.support.checkpoints import codes_of, contents, dense_llama
from tests.support.planting import edited_json

SIDE_FILES = [
    "2_Dense/model.safetensors",
    "mtp.safetensors",
    "value_head_weights.pt",
    "reward_model_head.bin",
]


def head(seed=0):
    weight = torch.randn(32, 128, generator=torch.Generator().manual_seed(seed))
    return {"linear.weight": weight, "linear.bias": weight[0, :32].clone()}


def save(tensors, path):
    path.parent.mkdir(exist_ok=True)
    (save_file if path.suffix == ".safetensors" else torch.save)(tensors, path)


@pytest.fixture
def source(tmp_path):
    return dense_llama(tmp_path / "source", layers=1)


@pytest.fixture(params=SIDE_FILES)
def side(request, tmp_path, source):
    """A side file of a conversion's output."""
    save(head(), source / request.param)
    assert weighbridge.convert(source, tmp_path / "out", "dense").passed
    return tmp_path / "out" / request.param


def verified(tmp_path, **options):
    return weighbridge.verify(tmp_path / "out", tmp_path / "source", checks="weights", **options)


def test_a_side_file_is_carried_and_passes_the_gate(tmp_path, source, side):
    assert side.read_bytes() == (source / side.relative_to(tmp_path / "out")).read_bytes()
    report = weighbridge.verify(tmp_path / "out", source, report=tmp_path / "report.json")
    assert report.fidelity == "exact" and weighbridge.gate(report, tmp_path / "out").passed


def test_one_changed_value_fails_and_is_named(tmp_path, side):
    tensors = head()
    tensors["linear.weight"][3, 5] += 0.01
    save(tensors, side)
    report = verified(tmp_path)
    (finding,) = [finding for finding in report.findings if finding.severity == "error"]
    assert (finding.code, finding.tensor) == ("weight-differs", "linear")
    assert tmp_path / "out" / finding.file == side and report.fidelity is None


def test_a_narrower_dtype_is_rounded(tmp_path, side):
    save({name: tensor.bfloat16() for name, tensor in head().items()}, side)
    assert verified(tmp_path).fidelity == "rounded"


@pytest.mark.parametrize("whole_file", [False, True])
def test_what_is_lost_fails_the_audit_and_the_weights(tmp_path, source, side, whole_file):
    side.unlink() if whole_file else save({"linear.weight": head()["linear.weight"]}, side)
    assert codes_of(verified(tmp_path)) == {"tensor-lost"}
    assert codes_of(weighbridge.audit(tmp_path / "out", against=source)) == {"tensor-lost"}


def test_damage_is_found_without_a_reference(tmp_path, side):
    save(head() | {"linear.bias": torch.full((32,), torch.nan)}, side)
    assert codes_of(weighbridge.audit(tmp_path / "out")) == {"value-not-finite"}
    side.write_bytes(side.read_bytes()[:-200])
    assert codes_of(weighbridge.audit(tmp_path / "out")) == {"file-truncated"}


def test_weights_that_the_reference_lacks_fail(tmp_path, source):
    shutil.copytree(source, tmp_path / "out")
    save(head(), tmp_path / "out" / SIDE_FILES[0])
    assert codes_of(verified(tmp_path)) == {"tensor-added"}


@pytest.mark.parametrize("seed", [0, 1])
def test_a_side_file_is_followed_into_another_container(tmp_path, source, seed):
    shutil.copytree(source, tmp_path / "out")
    save(head(), source / "2_Dense" / "pytorch_model.bin")
    save(head(seed), tmp_path / "out" / "2_Dense" / "model.safetensors")
    assert verified(tmp_path).passed == (seed == 0)


@pytest.mark.parametrize("seed", [0, 1])
def test_a_quantized_side_model_is_judged_against_its_dense_original(tmp_path, source, seed):
    shutil.copytree(source, tmp_path / "out")
    dense_llama(source / "draft", layers=1)
    draft = dense_llama(tmp_path / "draft", layers=1, seed=seed)
    weighbridge.convert(draft, tmp_path / "out" / "draft", "compressed-tensors", scheme="w4a16-g64")
    assert verified(tmp_path).fidelity == ("lossy" if seed == 0 else None)


def test_only_what_is_known_to_repeat_the_model_is_left_out(tmp_path, source):
    whole = load_file(source / "model.safetensors")
    save(whole, source / "weights.pt")
    save(whole | head(), source / "model_with_value_head.pt")
    save({"lm_head.weight": whole["lm_head.weight"]} | head(), source / "mtp.safetensors")
    unread = ["speaker_model.onnx", "head.h5", "model_vocabulary.bin"]
    for name in (*unread, "model.onnx", "tf_model.h5", "pytorch_model-00001-of-00002.bin", "q4.gguf"):
        (source / name).write_text("opaque")
    assert weighbridge.convert(source, tmp_path / "out", "dense").passed
    carried = contents(tmp_path / "out").keys() - {"config.json", "model.safetensors", "weighbridge.json"}
    assert carried == {*unread, "model_with_value_head.pt", "mtp.safetensors"}
    (tmp_path / "out" / "model_vocabulary.bin").write_text("other")
    assert codes_of(verified(tmp_path)) == {"weight-differs"}


def test_training_leftovers_are_named_and_not_published(tmp_path, source):
    dense_llama(source / "checkpoint-500", layers=1, seed=1)
    for name in (
        "optimizer.pt",
        "scheduler.pt",
        "rng_state_0.pth",
        "training_args.bin",
        "trainer_state.json",
    ):
        (source / name).write_text("state")
    audit = weighbridge.audit(source)
    assert audit.passed and sum(f.count for f in audit.findings if f.code == "training-leftover") == 7
    assert weighbridge.convert(source, tmp_path / "out", "dense").passed
    written = contents(tmp_path / "out")
    assert written.keys() == {"config.json", "model.safetensors", "weighbridge.json"}
    assert len(json.loads(written["weighbridge.json"])["left_out"]) == 7
    assert not weighbridge.verify(tmp_path / "out", source).findings


@pytest.mark.parametrize("to", ["dense", "awq", "humming"])
@pytest.mark.parametrize("stale", ["hf_quant_config.json", "quantize_config.json", "Quant_Config.json"])
def test_another_formats_config_file_is_not_carried(tmp_path, source, stale, to):
    weighbridge.convert(source, tmp_path / "w4", "compressed-tensors", scheme="w4a16-g64")
    (tmp_path / "w4" / stale).write_text('{"bits": 8, "quantization": {"quant_algo": "FP8"}}')
    report = weighbridge.convert(tmp_path / "w4", tmp_path / "out", to)
    assert report.passed and stale in {f.tensor for f in report.findings if f.code == "left-out"}
    assert stale not in contents(tmp_path / "out") and weighbridge.open(tmp_path / "out").format == to


def test_what_the_first_release_dropped_or_carried_is_named_and_still_passes(tmp_path, source):
    out = tmp_path / "out"
    weighbridge.convert(source, out, "dense", dtype="float32")
    save(head(), source / "value_head_weights.pt")
    with edited_json(out, "weighbridge.json") as provenance:
        provenance["left_out"]["value_head_weights.pt"] = "the weights again, for another runtime"
    for folder in (source, out):
        dense_llama(folder / "checkpoint-500", layers=1)
    report = weighbridge.verify(out, source, report=tmp_path / "report.json")
    assert codes_of(report, "warning") == {"tensor-lost", "training-leftover"}
    assert weighbridge.gate(report, out).passed
