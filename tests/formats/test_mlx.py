"""MLX folders that mlx-lm's converter made, and what we write. tests/conformance runs them for real."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.numpy import load_file

import weighbridge
from tests.support.checkpoints import codes_of, dense_llama, largest_change
from tests.support.fixtures import find, fixture, writable_copy
from tests.support.mlx_folders import edit_config, edit_tensors
from weighbridge.ir.reference import unpack_reference

FOLDERS = [path.parent for path in find("gguf-mlx/mlx-*/config.json")]
LLAMA, MIXED, QWEN35 = (
    f"gguf-mlx/mlx-{name}" for name in ("llama-affine4", "qwen3moe-mixed", "qwen35-dense")
)
UP = "model.layers.0.mlp.up_proj"


def stored(folder):
    with safe_open(folder / "model.safetensors", "pt") as file:
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        return file.metadata(), {
            n: (t.dtype, t.shape, t.view(torch.uint8).numpy().tobytes()) for n, t in tensors.items()
        }


def errors(report):
    return {(finding.code, finding.tensor) for finding in report.findings if finding.severity == "error"}


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda path: path.name)
def test_a_fixture_decodes_to_what_mlx_makes_of_it(folder):
    model = weighbridge.open(folder)
    assert model.format == "mlx"
    for name, expected in load_file(f"{folder}.expected.safetensors").items():
        module = name.removesuffix(".weight")
        found = model.dequantize(module) if module in model.weights else model.tensors[name].read_floats()
        assert np.array_equal(found.astype(np.float32), expected), name
    report = weighbridge.audit(folder, runtime="mlx")
    assert report.passed, report.findings


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda path: path.name)
def test_writing_a_fixture_again_gives_the_tensors_of_its_converter(folder, tmp_path):
    report = weighbridge.convert(folder, tmp_path / "out", runtime="mlx")
    assert (report.passed, report.fidelity) == (True, "exact"), report.findings
    assert stored(tmp_path / "out") == stored(folder)
    assert report.serve_command.startswith("mlx_lm.server --model ")


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda path: path.name)
def test_a_fixture_goes_on_to_dense_and_runs(folder, tmp_path):
    report = weighbridge.convert(folder, tmp_path / "dense", "dense", dtype="float32")
    assert report.passed, report.findings
    assert "quantization" not in json.loads((tmp_path / "dense/config.json").read_text())
    tokens = torch.arange(3, 15)[None]
    with torch.no_grad():
        ours, dense = (
            weighbridge.load_model(path, dtype="float32", device="cpu")(tokens).logits
            for path in (folder, tmp_path / "dense")
        )
    torch.testing.assert_close(ours, dense, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("name", "original"), [(LLAMA, "llama"), ("gguf-mlx/mlx-gemma3-nvfp4", "gemma3")])
def test_a_fixture_verifies_against_its_original(name, original):
    report = weighbridge.verify(
        fixture(name), fixture(f"gguf-mlx/sources/{original}"), checks="audit,weights"
    )
    assert report.passed, report.findings


@pytest.mark.parametrize(("scheme", "fidelity"), [("w4a16-g128", "exact"), ("w3a16-g32-asym", "rounded")])
def test_integers_keep_their_codes_there_and_back(scheme, fidelity, tmp_path):
    source, there, back = (tmp_path / name for name in ("source", "there", "back"))
    weighbridge.convert(dense_llama(tmp_path / "dense"), source, "compressed-tensors", scheme=scheme)
    assert weighbridge.convert(source, there, "mlx").fidelity == fidelity
    assert weighbridge.convert(there, back, "compressed-tensors").fidelity == fidelity
    before, between, after = map(weighbridge.open, (source, there, back))
    for module, weight in before.weights.items():
        codes = (unpack_reference(w.codes, 0, w.shape[0]) for w in (weight, between.weights[module]))
        assert np.array_equal(*codes)
    assert largest_change(after, before) == 0


def test_writing_imports_neither_torch_nor_transformers(tmp_path):
    source = writable_copy(LLAMA, tmp_path)
    edit_config(
        source,
        lambda c: c.update(rope_parameters=c.pop("rope_scaling") | {"rope_theta": c.pop("rope_theta")}),
    )
    program = (
        "import sys, weighbridge; assert weighbridge.convert(*sys.argv[1:], 'mlx').passed; "
        "assert not {'torch', 'transformers'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", program, source, tmp_path / "out"], check=True)
    ours, theirs = (
        json.loads((path / "config.json").read_text()) for path in (tmp_path / "out", fixture(LLAMA))
    )
    assert ours["rope_theta"] == theirs["rope_theta"]
    assert ours["rope_scaling"].items() >= theirs["rope_scaling"].items()


def test_rope_settings_that_only_transformers_finds_are_errors(tmp_path):
    folder = writable_copy(LLAMA, tmp_path)
    edit_config(
        folder,
        lambda c: c.update(rope_parameters=c.pop("rope_scaling") | {"rope_theta": c.pop("rope_theta")}),
    )
    assert errors(weighbridge.audit(folder)) == {
        ("setting-misread-by-loader", key) for key in ("rope_theta", "rope_scaling")
    }


def test_lost_rope_scaling_and_a_zeroed_tensor_are_named(tmp_path):
    folder = writable_copy(LLAMA, tmp_path)
    edit_config(folder, lambda config: config.pop("rope_scaling"))
    edit_tensors(folder, lambda tensors: [tensors[f"{UP}.{part}"].zero_() for part in ("scales", "biases")])
    found = errors(weighbridge.verify(folder, fixture(LLAMA), checks="audit,weights"))
    assert found >= {
        ("config-changed", "rope_scaling"),
        ("scale-zero", f"{UP}.scales"),
        ("weight-differs", UP),
    }


def test_a_norm_that_is_shifted_twice_is_named(tmp_path):
    folder = writable_copy(QWEN35, tmp_path)
    edit_tensors(folder, lambda tensors: tensors["language_model.model.norm.weight"].add_(1))
    report = weighbridge.verify(folder, fixture(QWEN35), checks="weights")
    assert ("norm-shifted", "model.language_model.norm.weight") in errors(report)


def test_a_norm_that_the_sum_rounds_is_not_called_exact(tmp_path):
    dense, name = tmp_path / "dense", "model.language_model.norm.weight"
    weighbridge.convert(fixture(QWEN35), dense, "dense")
    assert weighbridge.convert(dense, tmp_path / "same", "mlx", exact=True).fidelity == "exact"
    edit_tensors(dense, lambda tensors: tensors[name].fill_(0.001), "pt")
    with pytest.raises(weighbridge.RefusedError):
        weighbridge.convert(dense, tmp_path / "out", "mlx", exact=True)
    assert weighbridge.convert(dense, tmp_path / "out", "mlx").fidelity == "rounded"
    assert weighbridge.verify(tmp_path / "out", dense, checks="weights").fidelity == "rounded"
    edit_tensors(dense, lambda tensors: tensors[name].fill_(0.006), "pt")
    assert not weighbridge.verify(tmp_path / "out", dense, checks="weights").passed


def test_a_module_that_the_config_does_not_list_goes_by_the_models_width(tmp_path):
    folder = writable_copy(MIXED, tmp_path)
    edit_config(folder, lambda config: config.update(quantization={"bits": 4, "group_size": 64}))
    assert largest_change(weighbridge.open(folder), weighbridge.open(fixture(MIXED))) == 0


@pytest.mark.parametrize(
    ("change", "code"),
    [
        (lambda config: config["quantization"].update({UP: False}), "quantized-layer-ignored"),
        (lambda config: config["quantization"].update({UP: {"bits": 8, "group_size": 32}}), "shape-mismatch"),
        (lambda config: config["quantization"].update(bits=7), "config-invalid"),
        (lambda config: config.pop("quantization"), "config-misread-by-loader"),
        (lambda config: config.pop("tie_word_embeddings"), "setting-misread-by-loader"),
    ],
)
def test_a_config_that_does_not_describe_the_tensors_fails(change, code, tmp_path):
    folder = writable_copy(LLAMA, tmp_path)
    edit_config(folder, change)
    assert code in codes_of(weighbridge.audit(folder, runtime="mlx"))


def test_a_model_without_a_kind_of_layer_that_mlx_lm_looks_for_fails(tmp_path):
    folder = writable_copy(LLAMA, tmp_path)
    edit_config(folder, lambda c: c.update(layer_types=["sliding_attention"] * c["num_hidden_layers"]))
    report = weighbridge.audit(folder, runtime="mlx")
    assert any(f.severity == "error" and "no full_attention" in f.message for f in report.findings)


def test_a_tensor_without_a_place_fails_the_audit_and_needs_consent_to_be_left_out(tmp_path):
    folder = writable_copy(LLAMA, tmp_path)
    edit_tensors(folder, lambda tensors: tensors.update({"value_head.weight": torch.ones(1, 64).bfloat16()}))
    assert ("loader-limit", "value_head.weight") in errors(weighbridge.audit(folder, runtime="mlx"))
    with pytest.raises(weighbridge.RefusedError, match="value_head"):
        weighbridge.convert(folder, tmp_path / "out", "mlx")
    assert weighbridge.convert(folder, tmp_path / "out", runtime="mlx", allow_lossy=True).passed


def test_a_model_type_without_an_entry_is_refused_by_name_both_ways(tmp_path):
    folder, dense = writable_copy(QWEN35, tmp_path), dense_llama(tmp_path / "dense")
    for each in (folder, dense):
        edit_config(each, lambda config: config.update(model_type="step3p5"))
    with pytest.raises(weighbridge.UnsupportedError, match=r"MLX folder.*step3p5"):
        weighbridge.open(folder)
    with pytest.raises(weighbridge.RefusedError, match="step3p5"):
        weighbridge.convert(dense, tmp_path / "out", "mlx")


def test_a_setting_that_the_loader_ignores_is_refused(tmp_path):
    folder = writable_copy(MIXED, tmp_path)
    edit_config(folder, lambda config: config.update(rope_scaling={"rope_type": "yarn", "factor": 4.0}))
    with pytest.raises(weighbridge.RefusedError, match="rope_scaling"):
        weighbridge.convert(folder, tmp_path / "out", "mlx")


def test_rounded_activations_are_not_dropped_silently(tmp_path):
    folder = writable_copy(LLAMA, tmp_path)
    edit_config(folder, lambda config: config.update(quantize_activations=True))
    with pytest.raises(weighbridge.RefusedError, match="quantize_activations"):
        weighbridge.convert(folder, tmp_path / "out", "mlx")


def test_a_tied_head_stays_tied_to_a_quantized_embedding(tmp_path):
    source, out = dense_llama(tmp_path / "dense"), tmp_path / "out"
    edit_config(source, lambda config: config.update(tie_word_embeddings=True))
    edit_tensors(source, lambda tensors: tensors.pop("lm_head.weight"), "pt")
    assert weighbridge.convert(
        source, out, runtime="mlx", scheme="w4a16-g64-asym", include="embed|proj"
    ).passed
    assert "model.embed_tokens" in weighbridge.open(out).weights
    assert weighbridge.open(out).config["tie_word_embeddings"]
    assert "lm_head.weight" not in stored(out)[1]


def test_like_gives_weights_that_did_not_change_their_old_codes(tmp_path):
    weighbridge.convert(fixture(MIXED), tmp_path / "dense", "dense", dtype="float32")
    report = weighbridge.convert(tmp_path / "dense", tmp_path / "out", like=fixture(MIXED))
    assert report.passed, report.findings
    assert largest_change(weighbridge.open(tmp_path / "out"), weighbridge.open(fixture(MIXED))) == 0


def test_calibration_makes_affine_codes(tmp_path):
    source, text = tmp_path / "dense", tmp_path / "text.txt"
    weighbridge.convert(fixture(LLAMA), source, "dense")
    text.write_text(" ".join(f"the {number} of a word" for number in range(300)))
    options = {"scheme": "w3a16-g32-asym", "calibration": text, "calibration_tokens": 512}
    report = weighbridge.convert(source, tmp_path / "out", "mlx", **options)
    assert report.passed, report.findings
    assert all(weight.scheme.is_affine for weight in weighbridge.open(tmp_path / "out").weights.values())
    assert weighbridge.convert(tmp_path / "out", tmp_path / "zeros", "gptq").fidelity == "rounded"
