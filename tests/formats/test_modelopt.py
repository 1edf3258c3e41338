import json
from dataclasses import replace
from fnmatch import fnmatch

import pytest
import torch

import weighbridge
from tests.support.adapters import (
    K_PROJ,
    assert_decodes_as_expected,
    assert_same_bytes,
    assert_same_weights,
    checkpoint_of,
    edit_json,
    edit_settings,
    edit_tensors,
    fault_code,
    note_codes,
    objection,
    open_headers,
    remove_section,
    stored_tensors,
    write,
)
from tests.support.fixtures import find, fixture, writable_copy
from tests.support.weights import random_weight
from weighbridge.formats.modelopt.adapter import ADAPTER
from weighbridge.formats.modelopt.algorithms import WRITTEN
from weighbridge.ir.checkpoint import KVCache
from weighbridge.ir.scheme import FP8_DYNAMIC, FP8_STATIC, TransformKind, integer
from weighbridge.ir.tensor import constant
from weighbridge.ir.weight import Factor, StaticScale

NAME = "nvfp4/modelopt-nvfp4"
FIXTURES = [path.parent for path in find("nvfp4/modelopt-*/config.json")]
NVFP4 = WRITTEN["W4A16_NVFP4"]


@pytest.fixture
def folder(tmp_path):
    return writable_copy(NAME, tmp_path)


def settings_of(folder):
    """Both files' settings, without the exclusions, which can be spelt in many ways."""
    section = json.loads((folder / "config.json").read_text())["quantization_config"]
    own = json.loads((folder / "hf_quant_config.json").read_text())["quantization"]
    return section | {"ignore": None}, own | {"exclude_modules": None}


@pytest.mark.parametrize("path", FIXTURES, ids=lambda path: path.name)
def test_fixture_decodes_as_modelopt_does(path, monkeypatch):
    checkpoint = weighbridge.open(path)
    assert_decodes_as_expected(path, checkpoint, exactly="awq" not in path.name)
    assert note_codes(checkpoint) <= {"scales-folded"}
    assert open_headers(path, monkeypatch).weights.keys() == checkpoint.weights.keys()


@pytest.mark.parametrize("path", FIXTURES, ids=lambda path: path.name)
def test_trip_through_another_format_returns_the_same_bytes(path, tmp_path):
    weighbridge.convert(path, tmp_path / "other", to="nvfp4" if "awq" in path.name else "compressed-tensors")
    weighbridge.convert(tmp_path / "other", tmp_path / "back", to="modelopt")
    assert_same_bytes(stored_tensors(tmp_path / "back"), stored_tensors(path))
    assert settings_of(tmp_path / "back") == settings_of(path)


def test_kv_scales_belong_to_the_attention_module_even_where_it_is_dense():
    cache = weighbridge.open(fixture(NAME)).kv_cache
    assert cache.scheme == FP8_STATIC
    assert set(cache.tensors) == {f"model.layers.{n}.self_attn.{side}_scale" for n in (0, 1) for side in "kv"}
    assert ADAPTER.kv_objection(cache) is None
    assert ADAPTER.kv_objection(KVCache(FP8_STATIC, {"attention.k_scale": constant("F32", (4,), 1)}))


@pytest.mark.parametrize("algorithm", WRITTEN)
def test_every_algorithm_returns(algorithm, tmp_path):
    scheme = WRITTEN[algorithm]
    if algorithm == "NVFP4_AWQ":
        scheme = replace(scheme, input_transform=TransformKind("diagonal", 1))
    weight = random_weight(scheme, (200, 256), name=K_PROJ)
    if scheme.activations and scheme.activations.static:
        weight = replace(weight, input_scale=StaticScale(Factor.of(0.25)))
    write("modelopt", checkpoint_of(weight), tmp_path / "out")
    result = weighbridge.open(tmp_path / "out")
    assert [section["quant_algo"] for section in settings_of(tmp_path / "out")] == [algorithm] * 2
    assert result.weights[K_PROJ].scheme == scheme
    assert_same_weights(result, checkpoint_of(weight))


def test_exclusions_catch_no_quantized_layer_by_substring(tmp_path):
    quantized, dense = "model.layers.0.mlp.gate_proj", "model.layers.0.mlp.gate"
    tensors = {f"{dense}.weight": constant("BF16", (8, 32), 1)}
    source = checkpoint_of(random_weight(NVFP4, (8, 32), name=quantized), tensors=tensors)
    entries = write("modelopt", source, tmp_path / "out").config["quantization_config"]["ignore"]
    names = (dense, "lm_head", quantized, "model.layers.0.mlp.gate_up_proj")
    excluded = [any(entry in name or fnmatch(name, entry) for entry in entries) for name in names]
    assert excluded == [True, True, False, False]


def test_settings_only_in_the_companion_file(folder):
    remove_section(folder)
    checkpoint = weighbridge.open(folder)
    assert_same_weights(checkpoint, weighbridge.open(fixture(NAME)))
    assert checkpoint.kv_cache is not None


@pytest.mark.parametrize(
    ("ignore", "code"),
    [(["lm_head"], "dense-layer-not-ignored"), (["lm_head", "model.layers.1"], "quantized-layer-ignored")],
)
def test_exclusions_are_checked_against_the_tensors(folder, ignore, code):
    edit_json(folder / "config.json", ignore=ignore)
    assert note_codes(weighbridge.open(folder)) == {code}


@pytest.mark.parametrize("algorithm", ["IQ2_XS", "FP8_PB_REAL"])
def test_other_algorithms_are_refused_by_name(folder, algorithm):
    edit_settings(folder, quant_algo=algorithm)
    with pytest.raises(weighbridge.UnsupportedError, match=algorithm):
        weighbridge.open(folder)


def test_the_scale_of_a_stack_without_its_codes_is_a_fault(folder):
    name = "model.layers.0.mlp.experts.down_proj_weight_scale"
    edit_tensors(folder, lambda tensors: tensors.update({name: torch.ones(4)}))
    assert fault_code(folder) == "tensor-unexpected"


@pytest.mark.parametrize("name", [f"{K_PROJ}.k_bias", f"{K_PROJ}.input_quantizer._pre_quant_scale"])
def test_tensors_that_change_the_meaning_are_refused_by_name(folder, name):
    edit_tensors(folder, lambda tensors: tensors.update({name: torch.ones(4)}))
    with pytest.raises(weighbridge.UnsupportedError, match=name):
        weighbridge.open(folder)


@pytest.mark.parametrize("part", ["weight", "weight_scale", "weight_scale_2", "input_scale"])
def test_missing_tensor_is_never_guessed(folder, part):
    edit_tensors(folder, lambda tensors: tensors.pop(f"{K_PROJ}.{part}"))
    assert fault_code(folder) == "tensor-missing"


def test_input_factors_without_their_algorithm(folder):
    edit_tensors(folder, lambda tensors: tensors.update({f"{K_PROJ}.pre_quant_scale": torch.ones(128)}))
    assert fault_code(folder) == "tensor-unexpected"


def test_the_two_configs_disagree(folder):
    edit_json(folder / "hf_quant_config.json", quant_algo="FP8")
    assert fault_code(folder) == "config-conflict"


def test_objections():
    assert "holds NVFP4" in objection("modelopt", replace(NVFP4, element=integer(4)))
    assert "global scale" in objection("modelopt", replace(NVFP4, global_scale=None))
    assert "hadamard" in objection("modelopt", replace(NVFP4, input_transform=TransformKind("hadamard", 16)))
    assert "F32" in objection("modelopt", replace(WRITTEN["FP8"], scale_dtype="BF16"))
    assert ADAPTER.activation_objection(replace(WRITTEN["FP8"], activations=FP8_DYNAMIC))
    assert ADAPTER.implied_activations(WRITTEN["FP8"]) == FP8_STATIC
    assert ADAPTER.implied_activations(NVFP4) is None


@pytest.mark.parametrize("stored", [False, True])
def test_nvfp4_whose_groups_have_no_activations_is_weight_only(folder, stored):
    edit_json(folder / "config.json", config_groups={"group_0": {"weights": {"num_bits": 4}}})
    if not stored:
        edit_tensors(folder, lambda tensors: tensors.pop(f"{K_PROJ}.input_scale"))
    assert {weight.scheme for weight in weighbridge.open(folder).weights.values()} == {NVFP4}


def test_a_quantized_vision_tower_gets_a_warning(tmp_path):
    tower = "vision_tower.encoder.layers.0.mlp.fc1"
    write("modelopt", checkpoint_of(random_weight(NVFP4, (8, 32), name=tower)), tmp_path / "out")
    findings = weighbridge.audit(tmp_path / "out", runtime="vllm").findings
    assert ("loader-limit", tower) in [(finding.code, finding.tensor) for finding in findings]
