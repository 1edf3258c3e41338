"""`--like`: from a fine-tuned dense model back to the format, schemes and codes of its original."""

import numpy as np
import pytest
import torch

import weighbridge
from tests.support.adapters import edit_settings, edit_tensors, relative_error, stored_tensors
from tests.support.checkpoints import (
    DOWN,
    QKV,
    codes_of,
    dense_llama,
    largest_change,
    schemes_of,
    stored_bytes,
)
from tests.support.fixtures import base_of, fixture
from tests.support.vendor import fully_loaded

CT = "compressed-tensors"
ORIGINALS = [
    "compressed-tensors/nvfp4-w4a4",
    "compressed-tensors/transform-hadamard-w4a16",
    "gptq-awq/gptq-w4-g32-asym-descact",
    "humming/legacy_checkpoint/humming",
    "nvfp4/wush-nvfp4-identity.pt",
    "rotorquant/mlp-only.pt",
    "vendor/fp8-deepseek-v4-published-names",
    "vendor/fp8-stacked-qwen3-vl-moe-transposed",
    "vendor/mxfp4-gpt-oss",
]


def tune(folder, names, noise=0.05, gain=1.0):
    def change(tensors):
        for name in names:
            values = tensors[name].float()
            steps = torch.randn(values.shape, generator=torch.Generator().manual_seed(0))
            tensors[name] = (gain * values + noise * values.std() * steps).to(tensors[name].dtype)

    edit_tensors(folder, change)


def original_and_dense(folder, to=CT, **options):
    weighbridge.convert(dense_llama(folder / "base"), folder / "original", to, **options)
    weighbridge.convert(folder / "original", folder / "dense", "dense")
    return folder / "original", folder / "dense"


@pytest.mark.parametrize("name", ORIGINALS)
def test_an_original_comes_back_and_follows_a_change(name, tmp_path):
    path, dense = fixture(name), tmp_path / "dense"
    base = base_of(path)
    original = weighbridge.open(path, base=base)
    weighbridge.convert(path, dense, "dense", base=base, base_biases=False)
    suffix, options = "" if path.is_dir() else ".pt", {"like": path, "allow_lossy": path.is_file()}
    report = weighbridge.convert(dense, tmp_path / f"back{suffix}", **options)
    assert report.passed and "left-dense" not in codes_of(report, "warning")
    back = weighbridge.open(tmp_path / f"back{suffix}", base=dense if suffix else None)
    assert (back.format, back.weights.keys()) == (original.format, original.weights.keys())
    assert largest_change(back, original) == 0

    tune(dense, [name for name, t in stored_tensors(dense).items() if t.ndim > 1 and "layers." in name])
    assert weighbridge.convert(dense, tmp_path / f"tuned{suffix}", **options).passed
    tuned = weighbridge.open(tmp_path / f"tuned{suffix}", base=dense if suffix else None)
    assert tuned.weights.keys() == original.weights.keys()
    for module, weight in tuned.weights.items():
        old = original.weights[module].scheme
        assert (weight.scheme.element, weight.scheme.activations) == (old.element, old.activations)
        assert weight.scales.shape == original.weights[module].scales.shape
        assert relative_error(tuned.dequantize(module), original.dequantize(module)) < 0.15


@pytest.mark.parametrize("name", ["mxfp4-gpt-oss", "fp8-block-deepseek-v3-ragged", "fp8-autofp8-static-kv"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_an_unchanged_model_gets_the_originals_bytes(cli, tmp_path, name, dtype):
    original = fixture(f"vendor/{name}")
    weighbridge.convert(original, tmp_path / "bf16", "dense")
    weighbridge.convert(tmp_path / "bf16", tmp_path / "dense", "dense", dtype=dtype)
    assert cli("convert", tmp_path / "dense", tmp_path / "out", "--like", original, "--dtype", "bf16")[0] == 0
    ours, theirs = stored_bytes(tmp_path / "out"), stored_bytes(original)
    assert ours.keys() == theirs.keys()
    assert all(ours[key] == entry for key, entry in theirs.items() if "proj" in key)


@pytest.mark.parametrize(
    ("to", "scheme"),
    [
        (CT, "w4a16-g32-asym"),
        (CT, "nvfp4a16"),
        (CT, "mxfp4a16"),
        ("fp8", "fp8-block"),
        ("fp8", "fp8a16-tensor"),
    ],
)
def test_one_changed_weight_changes_one_code(tmp_path, to, scheme):
    original, dense = original_and_dense(tmp_path, to, scheme=scheme)
    before = weighbridge.open(original).dequantize(DOWN)
    row, column = np.argwhere(before != 0)[0]
    edit_tensors(dense, lambda tensors: tensors[f"{DOWN}.weight"][row, column].zero_())
    report = weighbridge.convert(dense, tmp_path / "out", like=original)
    assert report.passed and report.fidelity == "lossy"
    after = weighbridge.open(tmp_path / "out").dequantize(DOWN)
    assert np.argwhere(after != before).tolist() == [[row, column]]
    ours, theirs = stored_bytes(tmp_path / "out"), stored_bytes(original)
    assert {name for name in theirs if ours[name] != theirs[name]} <= {
        f"{DOWN}.weight",
        f"{DOWN}.weight_packed",
    }


@pytest.mark.parametrize(
    ("to", "scheme"), [(CT, "nvfp4a16"), ("fp8", "fp8a16-tensor"), ("gptq", "w4a16-g64")]
)
def test_weights_that_outgrow_their_scales_are_not_clipped(tmp_path, to, scheme):
    original, dense = original_and_dense(tmp_path, to, scheme=scheme)
    tune(dense, [f"{QKV[0]}.weight"], gain=3)
    assert weighbridge.convert(dense, tmp_path / "out", like=original).passed
    out, before = weighbridge.open(tmp_path / "out"), weighbridge.open(original)
    assert relative_error(out.dequantize(QKV[0]), weighbridge.open(dense).dequantize(QKV[0])) < 0.1
    assert np.allclose(out.dequantize(QKV[1]), before.dequantize(QKV[1]), rtol=1e-6, atol=0)
    assert "fused-scale-mismatch" not in codes_of(weighbridge.audit(tmp_path / "out", runtime="vllm"))


def test_scales_that_are_powers_of_two_stay_so(tmp_path):
    original, dense = original_and_dense(tmp_path, "fp8", scheme="fp8-block")
    edit_tensors(
        original, lambda t: t.update({n: s.log2().ceil().exp2() for n, s in t.items() if "inv" in n})
    )
    edit_settings(original, scale_fmt="ue8m0")
    tune(dense, [name for name in stored_tensors(dense) if "_proj" in name], gain=5)
    assert weighbridge.convert(dense, tmp_path / "out", like=original).passed
    exponents = stored_tensors(tmp_path / "out")[f"{DOWN}.weight_scale_inv"].log2()
    assert torch.equal(exponents, exponents.round())
    assert '"ue8m0"' in (tmp_path / "out/config.json").read_text()


def test_the_choice_of_layers_carries_into_another_format(tmp_path):
    original, _ = original_and_dense(tmp_path, scheme="w4a16-g64", exclude=r"layers\.0\.mlp")
    other = dense_llama(tmp_path / "other", seed=1)
    assert weighbridge.convert(other, tmp_path / "out", "gptq", like=original).passed
    assert schemes_of(tmp_path / "out") == schemes_of(original)
    assert weighbridge.verify(tmp_path / "out", other, checks="weights", allow_lossy=True).passed


def test_a_format_that_is_only_read_needs_another_to_be_named(tmp_path):
    original = fixture("vendor/auto-round-gptq-mixed")
    weighbridge.convert(original, tmp_path / "dense", "dense")
    with pytest.raises(weighbridge.WeighbridgeError, match="--to FORMAT"):
        weighbridge.convert(tmp_path / "dense", tmp_path / "out", like=original)
    assert weighbridge.convert(tmp_path / "dense", tmp_path / "out", CT, like=original).passed
    assert largest_change(weighbridge.open(tmp_path / "out"), weighbridge.open(original)) < 2**-8


def test_a_model_that_transformers_saved_gets_the_published_names_back(tmp_path):
    original = fixture("vendor/fp8-deepseek-v4-published-names")
    weighbridge.convert(original, tmp_path / "dense", "dense")
    fully_loaded(tmp_path / "dense").to(torch.bfloat16).save_pretrained(tmp_path / "saved")
    assert stored_bytes(tmp_path / "saved").keys() != stored_bytes(tmp_path / "dense").keys()
    assert weighbridge.convert(tmp_path / "saved", tmp_path / "out", like=original).fidelity == "exact"
    assert stored_bytes(tmp_path / "out") == stored_bytes(original)
    assert weighbridge.verify(tmp_path / "out", tmp_path / "saved", checks="weights").passed


def test_a_layer_that_training_dropped_is_named(tmp_path):
    original, _ = original_and_dense(tmp_path, scheme="fp8")
    report = weighbridge.convert(dense_llama(tmp_path / "short", layers=1), tmp_path / "out", like=original)
    assert "original-layer-absent" in codes_of(report, "warning")


def test_a_layer_that_training_added_is_named(tmp_path):
    original, _ = original_and_dense(tmp_path, scheme="fp8", exclude=r"layers\.0\.mlp")
    report = weighbridge.convert(dense_llama(tmp_path / "long", layers=3), tmp_path / "out", like=original)
    (finding,) = [finding for finding in report.findings if finding.code == "left-dense"]
    assert ".layers.2." in finding.tensor and finding.count == 7


def test_what_makes_no_sense_is_refused_before_anything_is_written(tmp_path):
    original, dense = original_and_dense(tmp_path, scheme="fp8")
    wide, out = dense_llama(tmp_path / "wide", inner=384), tmp_path / "out"
    for source, options, reason in (
        (dense, {"like": dense}, "has none"),
        (original, {"like": original}, "--to dense first"),
        (dense, {"like": original, "scheme": "fp8"}, "leave out --scheme"),
        (dense, {"like": original, "to": "dense"}, "leave out --like"),
        (dense, {"like": original, "exact": True}, "not exact"),
        (wide, {"like": original}, "one shape"),
    ):
        with pytest.raises(weighbridge.WeighbridgeError, match=reason):
            weighbridge.convert(source, out, **options)
    with pytest.raises(weighbridge.WeighbridgeError):
        weighbridge.convert(dense, original, like=original, overwrite=True)
    assert not out.exists() and schemes_of(original)


def test_a_refusal_offers_only_what_can_be_done(tmp_path):
    original = fixture("vendor/bnb-nf4-double-skip")
    weighbridge.convert(original, tmp_path / "dense", "dense")
    with pytest.raises(weighbridge.RefusedError, match="name a --scheme in place of --like"):
        weighbridge.convert(tmp_path / "dense", tmp_path / "out", CT, like=original)
