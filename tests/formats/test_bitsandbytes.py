import json

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

import weighbridge
from tests.support.adapters import edit_settings, edit_tensors, fault_code, note_codes
from tests.support.checkpoints import codes_of
from tests.support.fixtures import fixture, writable_copy
from weighbridge.ir.reference import decode_reference
from weighbridge.ir.scheme import INT8_DYNAMIC
from weighbridge.kernels.decode import Decoded

NF4, INT8, ODD = "vendor/bnb-nf4-double-skip", "vendor/bnb-int8", "variants/bnb-odd-shapes"
DOWN = "model.layers.0.mlp.down_proj"
STATE = f"{DOWN}.weight.quant_state.bitsandbytes__nf4"


@pytest.fixture
def folder(tmp_path):
    return writable_copy(NF4, tmp_path)


def edit_state(folder, **changes):
    def change(tensors):
        state = json.loads(bytes(tensors[STATE].tolist())) | changes
        tensors[STATE] = torch.tensor(list(json.dumps(state).encode()), dtype=torch.uint8)

    edit_tensors(folder, change)


def test_blocks_and_bytes_that_cross_rows_decode_from_any_row():
    weights = weighbridge.open(fixture(ODD)).weights
    for name, wanted in load_file(fixture(f"{ODD}.expected.safetensors")).items():
        weight = weights[name.removesuffix(".weight")]
        np.testing.assert_array_equal(Decoded(weight).read(), wanted, name)
        np.testing.assert_array_equal(decode_reference(weight, 3, 5).astype(np.float32), wanted[3:5], name)


def test_four_bits_get_new_codes_only_with_consent(tmp_path):
    with pytest.raises(weighbridge.RefusedError, match="codebooks"):
        weighbridge.convert(fixture(NF4), tmp_path / "out", "compressed-tensors")
    assert weighbridge.convert(
        fixture(NF4), tmp_path / "out", "compressed-tensors", scheme="w4a16-g32"
    ).passed


def test_int8_keeps_its_codes_and_rounds_its_scales(tmp_path):
    report = weighbridge.convert(fixture(INT8), tmp_path / "out", "compressed-tensors")
    assert report.fidelity == "rounded" and report.check("plan").figures["bound"] < 1e-7
    assert note_codes(weighbridge.open(fixture(INT8))) == {"outlier-rule-dropped"}


def test_int8_without_outliers_rounds_every_activation(tmp_path):
    folder = writable_copy(INT8, tmp_path)
    edit_settings(folder, llm_int8_threshold=0.0)
    assert weighbridge.open(folder).weights[DOWN].scheme.activations == INT8_DYNAMIC


def test_an_early_config_names_no_method(folder):
    edit_settings(folder, quant_method=None)
    assert weighbridge.open(folder).format == "bitsandbytes"


@pytest.mark.parametrize(
    "part", ["", ".absmax", ".quant_map", ".nested_absmax", ".quant_state.bitsandbytes__nf4"]
)
def test_a_missing_tensor_is_never_guessed(folder, part):
    edit_tensors(folder, lambda tensors: tensors.pop(f"{DOWN}.weight{part}"))
    assert fault_code(folder) == "tensor-missing"


@pytest.mark.parametrize(
    ("changes", "code"),
    [
        ({"shape": [64, 64]}, "tensor-shape"),
        ({"blocksize": 128}, "tensor-shape"),
        ({"blocksize": 0}, "config-invalid"),
        ({"nested_offset": None}, "config-invalid"),
        ({"quant_type": "fp4"}, "config-invalid"),
    ],
)
def test_a_record_that_does_not_fit_its_tensors(folder, changes, code):
    edit_state(folder, **changes)
    assert fault_code(folder) == code


def test_levels_that_the_kernels_would_ignore(folder):
    edit_tensors(folder, lambda tensors: tensors[f"{DOWN}.weight.quant_map"].mul_(2))
    assert fault_code(folder) == "codebook-invalid"


def test_a_config_of_the_other_width(folder):
    edit_settings(folder, load_in_4bit=False, load_in_8bit=True)
    assert not weighbridge.audit(folder).passed


def test_stacked_parameters_and_gpu_tilings_are_refused_by_name(folder, tmp_path):
    edit_state(folder, shape=[2, 32, 320])
    with pytest.raises(weighbridge.UnsupportedError, match="3 axes"):
        weighbridge.open(folder)
    tiled = writable_copy(INT8, tmp_path)
    edit_tensors(tiled, lambda tensors: tensors[f"{DOWN}.weight_format"].fill_(2))
    with pytest.raises(weighbridge.UnsupportedError, match="weight_format 2"):
        weighbridge.open(tiled)


@pytest.mark.parametrize("name", [NF4, INT8, "vendor/auto-round-gptq-mixed"])
def test_a_merged_model_that_kept_its_config_fails_the_audit_and_converts(name, tmp_path):
    weighbridge.convert(fixture(name), tmp_path / "merged", "dense")
    (tmp_path / "merged/config.json").write_bytes((fixture(name) / "config.json").read_bytes())
    report = weighbridge.audit(tmp_path / "merged")
    assert codes_of(report) == {"dense-layer-not-ignored"}
    assert "--to dense" in next(finding.fix for finding in report.findings if finding.severity == "error")
    assert weighbridge.convert(tmp_path / "merged", tmp_path / "out", "dense").passed


@pytest.mark.parametrize(
    ("skipped", "code"),
    [(None, "dense-layer-not-ignored"), (["lm_head", "o_proj", "down_proj"], "quantized-layer-ignored")],
)
def test_a_skip_list_that_makes_transformers_build_another_model(folder, skipped, code):
    assert weighbridge.audit(folder, runtime="transformers").passed
    edit_settings(folder, llm_int8_skip_modules=skipped)
    assert codes_of(weighbridge.audit(folder, runtime="transformers")) == {code}


def test_another_outlier_threshold_is_another_model(tmp_path):
    edit_settings(changed := writable_copy(INT8, tmp_path), llm_int8_threshold=0.01)
    assert codes_of(weighbridge.verify(changed, fixture(INT8), checks="weights")) == {"activations-differ"}


def test_unsloths_gpt_oss_is_refused_by_name(folder):
    bias = {"model.layers.0.mlp.experts.gate_up_projs.0.bias": torch.zeros(8)}
    edit_tensors(folder, lambda tensors: tensors.update(bias))
    with pytest.raises(weighbridge.UnsupportedError, match="Unsloth"):
        weighbridge.open(folder)
