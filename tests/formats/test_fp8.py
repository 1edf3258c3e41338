"""Native FP8, against the fixtures' own libraries, and in the spellings that the fixtures lack."""

import json

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

import weighbridge
from scripts.tiny_models import save_tiny_model
from tests.support.adapters import (
    edit_settings,
    edit_tensors,
    fault_code,
    note_codes,
    open_headers,
)
from tests.support.checkpoints import DOWN, codes_of, dense_llama, largest_change, schemes_of, stored_bytes
from tests.support.fixtures import find, fixture, writable_copy
from tests.support.models import edit_config, save_model
from tests.support.vendor import fully_loaded

FIXTURES = [path.parent for path in find("vendor/f[pb]*/config.json") + find("vendor/mxfp4*/config.json")]
RAGGED, STATIC = "vendor/fp8-block-deepseek-v3-ragged", "vendor/fp8-autofp8-static-kv"
V4, STACKED = "vendor/fp8-deepseek-v4-published-names", "vendor/fp8-stacked-qwen3-vl-moe"
CT = "compressed-tensors"
each_fixture = pytest.mark.parametrize("path", FIXTURES, ids=lambda path: path.name)


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def rename(folder, old, new):
    def change(tensors):
        for name in [name for name in tensors if name.endswith(old)]:
            tensors[name.removesuffix(old) + new] = tensors.pop(name)

    edit_tensors(folder, change)


def runtime_errors(path, runtime, **options):
    report = weighbridge.audit(path, runtime=runtime, **options)
    return [finding for finding in report.findings if finding.severity == "error"]


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return dense_llama(tmp_path_factory.mktemp("dense"))


@each_fixture
def test_a_fixture_decodes_as_its_library_does_and_transformers_loads_the_result(path, tmp_path):
    assert weighbridge.convert(path, tmp_path / "dense", "dense", dtype="float32").passed
    found = load_file(tmp_path / "dense/model.safetensors")
    for name, wanted in load_file(path.with_name(f"{path.name}.expected.safetensors")).items():
        assert np.array_equal(found[name], wanted), name
    assert not {"quantization_config", "expert_dtype"} & config_of(tmp_path / "dense").keys()
    fully_loaded(tmp_path / "dense")


@each_fixture
def test_a_fixture_is_rewritten_with_the_same_names_and_bytes(path, tmp_path):
    source = weighbridge.open(path)
    assert weighbridge.convert(path, tmp_path / "out", source.format).fidelity == "exact"
    assert stored_bytes(tmp_path / "out") == stored_bytes(path)
    ours, theirs = (config_of(folder) for folder in (tmp_path / "out", path))
    assert ours.get("expert_dtype") == theirs.get("expert_dtype")
    for key in ("quant_method", "activation_scheme", "weight_block_size", "activation_scale_ub"):
        assert ours["quantization_config"].get(key) == theirs["quantization_config"].get(key)


@each_fixture
def test_opening_reads_no_values(path, monkeypatch):
    assert open_headers(path, monkeypatch).weights


@pytest.mark.parametrize("path", [p for p in FIXTURES if "fbgemm" not in p.name], ids=lambda path: path.name)
def test_to_compressed_tensors_and_back_every_value_is_equal(path, tmp_path):
    source = weighbridge.open(path)
    assert weighbridge.convert(path, tmp_path / "ct", CT, exact=True).passed
    assert weighbridge.convert(tmp_path / "ct", tmp_path / "back", source.format, exact=True).passed
    assert largest_change(weighbridge.open(tmp_path / "back"), source) == 0
    assert schemes_of(tmp_path / "back") == schemes_of(path)


def test_what_we_quantize_is_what_transformers_dequantizes(dense, tmp_path):
    assert weighbridge.convert(dense, tmp_path / "out", "fp8", scheme="fp8-block").passed
    model, ours = fully_loaded(tmp_path / "out"), weighbridge.open(tmp_path / "out")
    assert len(ours.weights) == 14
    for module in ours.weights:
        theirs = model.get_submodule(module).weight
        assert torch.equal(theirs, torch.tensor(ours.dequantize(module)).float().to(theirs.dtype))
    settings = config_of(tmp_path / "out")["quantization_config"]
    assert "lm_head" in settings["ignored_layers"] == settings["modules_to_not_convert"]


@pytest.mark.parametrize(
    ("scheme", "method", "scale", "stored"),
    [
        ("fp8-block", "fp8", "weight_scale_inv", ("F32", [1, 2])),
        ("fp8a16-tensor", "fp8", "weight_scale", ("F32", [])),
        ("mxfp8", "mxfp8", "weight_scale", ("U8", [128, 8])),
    ],
)
def test_each_scheme_gets_the_names_that_vllm_reads(dense, tmp_path, scheme, method, scale, stored):
    assert weighbridge.convert(dense, tmp_path / "out", "fp8", scheme=scheme).passed
    entry = stored_bytes(tmp_path / "out")[f"{DOWN}.{scale}"]
    assert (entry["dtype"], entry["shape"]) == stored
    assert config_of(tmp_path / "out")["quantization_config"]["quant_method"] == method
    assert not runtime_errors(tmp_path / "out", "vllm")


def test_mxfp8_under_transformers_names_is_what_transformers_dequantizes(dense, tmp_path):
    weighbridge.convert(dense, tmp_path / "out", "fp8", scheme="mxfp8")
    assert runtime_errors(tmp_path / "out", "transformers")
    rename(tmp_path / "out", "weight_scale", "weight_scale_inv")
    theirs = fully_loaded(tmp_path / "out").get_submodule(DOWN).weight
    assert np.array_equal(theirs.double().detach(), weighbridge.open(tmp_path / "out").dequantize(DOWN))
    assert runtime_errors(tmp_path / "out", "vllm")


def test_a_scale_for_each_row_is_refused_with_the_ways_that_work(dense, tmp_path):
    with pytest.raises(weighbridge.RefusedError, match=r"fp8-block.*compressed-tensors"):
        weighbridge.convert(dense, tmp_path / "out", "fp8", scheme="fp8")


def test_other_formats_lose_the_cap_of_fbgemm_only_with_consent(tmp_path):
    with pytest.raises(weighbridge.RefusedError, match="activation_scale_ub"):
        weighbridge.convert(fixture("vendor/fbgemm-fp8"), tmp_path / "out", CT)


def test_without_a_block_size_the_scales_shape_decides_and_vllm_is_told(dense, tmp_path):
    weighbridge.convert(dense, tmp_path / "out", "fp8", scheme="fp8-block")
    before = schemes_of(tmp_path / "out")
    edit_settings(tmp_path / "out", weight_block_size=None)
    assert schemes_of(tmp_path / "out") == before
    assert "weight_block_size" in [finding.tensor for finding in runtime_errors(tmp_path / "out", "vllm")]


@pytest.mark.parametrize(
    ("settings", "code"),
    [
        ({"weight_block_size": [64, 64]}, "tensor-shape"),
        ({"weight_block_size": [128]}, "config-invalid"),
        ({"weight_block_size": [0, 128]}, "config-invalid"),
        ({"activation_scheme": "static"}, "tensor-missing"),
        ({"activation_scheme": "sometimes"}, "config-invalid"),
    ],
)
def test_a_config_that_does_not_fit_is_named(tmp_path, settings, code):
    folder = writable_copy(RAGGED, tmp_path)
    edit_settings(folder, **settings)
    assert fault_code(folder) == code


@pytest.mark.parametrize(
    ("change", "code"),
    [
        (lambda t: t.pop(f"{DOWN}.weight_scale"), "tensor-missing"),
        (lambda t: t.pop(f"{DOWN}.weight"), "tensor-missing"),
        (lambda t: t.update({f"{DOWN}.weight": t[f"{DOWN}.weight"].bfloat16()}), "tensor-dtype"),
        (lambda t: t.update({f"{DOWN}.weight_scale_inv": torch.ones(())}), "tensor-duplicated"),
        (lambda t: t.update({"model.layers.0.self_attn.kv_scale": torch.ones(())}), "tensor-duplicated"),
    ],
)
def test_a_damaged_module_is_named(tmp_path, change, code):
    folder = writable_copy(STATIC, tmp_path)
    edit_tensors(folder, change)
    assert fault_code(folder) == code


def test_other_names_of_scales_read_alike(tmp_path):
    folder = writable_copy(STATIC, tmp_path)
    for old, new in (
        ("weight_scale", "qscale_weight"),
        ("input_scale", "qscale_act"),
        ("k_scale", "k_proj.output_scale"),
        ("v_scale", "v_proj.v_scale"),
    ):
        rename(folder, old, new)
    assert weighbridge.verify(folder, fixture(STATIC), checks="weights").fidelity == "exact"


def test_exponents_stored_as_bytes_or_floats_read_alike(tmp_path):
    for name, cast in (("bytes", lambda s: s.view(torch.uint8)), ("floats", lambda s: s.float())):
        (tmp_path / name).mkdir()
        folder = writable_copy(V4, tmp_path / name)
        scale = "layers.0.attn.wq_a.scale"
        edit_tensors(folder, lambda t, cast=cast, scale=scale: t.update({scale: cast(t[scale])}))
        assert largest_change(weighbridge.open(folder), weighbridge.open(fixture(V4))) == 0


def test_a_dense_layer_must_be_listed_only_if_its_kind_is_quantized_elsewhere(dense, tmp_path):
    weighbridge.convert(dense, tmp_path / "out", "fp8", scheme="fp8-block", exclude=DOWN)
    for entry in (DOWN, r"model.layers.0.mlp.d.*", "0.mlp.down_proj"):
        edit_settings(tmp_path / "out", ignored_layers=None, modules_to_not_convert=[entry])
        assert not note_codes(weighbridge.open(tmp_path / "out"))
    edit_settings(tmp_path / "out", modules_to_not_convert=None)
    assert "dense-layer-not-ignored" in codes_of(weighbridge.audit(tmp_path / "out"))


def test_a_dequantized_model_that_kept_its_fp8_config_fails_the_audit_and_converts(tmp_path):
    folder = dense_llama(tmp_path / "stale")
    edit_config(folder, quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]})
    assert "dense-layer-not-ignored" in codes_of(weighbridge.audit(folder))
    assert weighbridge.convert(folder, tmp_path / "out", "dense").passed


def test_scales_stored_as_their_reciprocals_are_noticed(tmp_path):
    folder = writable_copy(RAGGED, tmp_path)
    edit_tensors(folder, lambda t: t.update({name: 1 / s for name, s in t.items() if name.endswith("_inv")}))
    assert "magnitude-implausible" in {finding.code for finding in weighbridge.audit(folder).findings}


def test_fbgemms_llama4_stacks(tmp_path):
    folder, wanted = save_tiny_model("llama4_text", tmp_path / "model"), {}

    def quantize(tensors):
        for name in [name for name in tensors if ".experts." in name]:
            scales = tensors[name].float().abs().amax(1, keepdim=True) / 448
            tensors[name] = (tensors[name] / scales).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale"] = scales if "gate_up" in name else scales.mT.contiguous()
            wanted[name] = tensors[name].float() * scales

    edit_tensors(folder, quantize)
    edit_config(folder, quantization_config={"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0})
    weighbridge.convert(folder, tmp_path / "dense", "dense", dtype="float32")
    found = load_file(tmp_path / "dense/model.safetensors")
    assert wanted and all(np.array_equal(found[name], values) for name, values in wanted.items())
    assert weighbridge.convert(folder, tmp_path / "again", "fp8").passed
    assert stored_bytes(tmp_path / "again") == stored_bytes(folder)


def test_static_activations_are_calibrated(tmp_path):
    source, text = save_model(tmp_path / "model", tokenizer=True), tmp_path / "text.txt"
    text.write_text("The quick brown fox jumps over the lazy dog. " * 20)
    options = {"scheme": "fp8-static", "calibration": text, "method": "rtn"}
    assert weighbridge.convert(source, tmp_path / "out", "fp8", **options).passed
    assert stored_bytes(tmp_path / "out")[f"{DOWN}.input_scale"]["shape"] == []


def test_deepseek_v4_says_that_its_experts_are_fp8_since_vllm_assumes_otherwise(tmp_path):
    assert weighbridge.convert(fixture(V4), tmp_path / "out", "fp8", scheme="fp8-block").passed
    assert config_of(tmp_path / "out")["expert_dtype"] == "fp8"
    assert "mxfp4" not in schemes_of(tmp_path / "out").values()


@pytest.mark.parametrize("scales", [1, 2])
def test_stacks_with_a_scale_for_each_expert_or_member(tmp_path, scales):
    folder = save_tiny_model("mistral4", tmp_path / "model", num_hidden_layers=2)
    name, wanted = "model.layers.1.mlp.experts.gate_up_proj", {}

    def quantize(tensors):
        for stack, count in ((name, scales), (name.replace("gate_up", "down"), 1)):
            factors = (torch.rand(4, count, 1) + 1) / 1000
            rows = factors.repeat_interleave(tensors[stack].shape[1] // count, 1)
            tensors[stack] = (tensors[stack] / rows).clamp(-448, 448).to(torch.float8_e4m3fn)
            tensors |= {f"{stack}_scale_inv": factors, f"{stack}_activation_scale": torch.rand(4) + 1}
            wanted[stack] = tensors[stack].float() * rows

    edit_tensors(folder, quantize)
    settings = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
    edit_config(folder, quantization_config=settings)
    assert set(schemes_of(folder).values()) == {"fp8e4m3-tensor a:fp8e4m3-tensor-static"}
    weighbridge.convert(folder, tmp_path / "dense", "dense", dtype="float32")
    found = load_file(tmp_path / "dense/model.safetensors")
    assert all(np.array_equal(found[stack], values) for stack, values in wanted.items())
    assert weighbridge.convert(folder, tmp_path / "again", "fp8", exact=True).passed
    assert stored_bytes(tmp_path / "again")[name] == stored_bytes(folder)[name]


@pytest.mark.parametrize("name", [RAGGED, STATIC, STACKED])
def test_what_transformers_loads_wrongly_without_an_error_fails_its_audit(name):
    assert "loader-limit" in {finding.code for finding in runtime_errors(fixture(name), "transformers")}


def test_vllm_cannot_fuse_a_matrix_that_ends_inside_a_block(tmp_path):
    source = dense_llama(tmp_path / "dense", inner=192)
    with pytest.raises(weighbridge.RefusedError, match="inside a block"):
        weighbridge.convert(source, tmp_path / "out", "fp8", scheme="fp8-block", runtime="vllm")


def test_variants_that_are_not_read_are_refused_by_name(tmp_path):
    folder = writable_copy(STATIC, tmp_path)
    edit_settings(folder, moe_quant_algo="NVFP4")
    with pytest.raises(weighbridge.UnsupportedError, match="NVFP4"):
        weighbridge.open(folder)
    rename(folder, "weight_scale", "qscale_weight")
    edit_config(folder, quantization_config=None)
    with pytest.raises(weighbridge.UnsupportedError, match="Mistral's own"):
        weighbridge.open(folder)


def test_mistrals_own_config_is_not_carried_into_another_format(tmp_path):
    folder = writable_copy(STATIC, tmp_path)
    (folder / "params.json").write_text('{"dim": 64, "quantization": {"qformat_weight": "fp8_e4m3"}}')
    assert weighbridge.convert(folder, tmp_path / "out", "dense").passed
    assert not (tmp_path / "out/params.json").exists()


def test_verify_notices_a_cap_that_changed_or_was_lost(dense, tmp_path):
    original = tmp_path / "original"
    weighbridge.convert(dense, original, CT, scheme="fp8")
    weighbridge.convert(original, tmp_path / "lost", CT)
    edit_config(original, quantization_config={"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0})
    assert weighbridge.verify(tmp_path / "lost", original, checks="weights").fidelity == "lossy"
    weighbridge.convert(original, tmp_path / "changed", "fp8")
    edit_settings(tmp_path / "changed", activation_scale_ub=1.2)
    report = weighbridge.verify(tmp_path / "changed", original, checks="weights")
    assert codes_of(report) == {"activations-differ"}
    edit_settings(tmp_path / "changed", activation_scale_ub=0)
    assert fault_code(tmp_path / "changed") == "config-invalid"


def test_mimos_blocks_for_each_shard_are_refused_by_name_and_not_called_damaged(tmp_path):
    folder, scale = writable_copy(RAGGED, tmp_path), "model.layers.0.self_attn.o_proj.weight_scale_inv"
    edit_tensors(folder, lambda tensors: tensors.update({scale: tensors[scale].repeat(2, 1)}))
    assert fault_code(folder) == "tensor-shape"
    edit_config(folder, model_type="mimo_v2")
    with pytest.raises(weighbridge.UnsupportedError, match="MiMo V2"):
        weighbridge.open(folder)


def test_deepseek_v32_needs_no_skip_list_for_what_its_class_keeps_dense(tmp_path):
    base = save_tiny_model("deepseek_v32", tmp_path / "base")
    weighbridge.convert(base, tmp_path / "out", "fp8", scheme="fp8-block")
    assert not any("weights_proj" in module for module in weighbridge.open(tmp_path / "out").weights)
    edit_settings(tmp_path / "out", ignored_layers=None, modules_to_not_convert=["indexer.wk"])
    assert runtime_errors(tmp_path / "out", "transformers", gpu="h100", headers_only=True) == []


def test_steps_experts_are_stacked_as_they_are_published(tmp_path):
    base = save_tiny_model("step3p7", tmp_path / "base")
    assert weighbridge.convert(base, tmp_path / "out", "fp8", scheme="fp8-block").passed
    names = {name.partition(".moe.")[2] for name in stored_bytes(tmp_path / "out")}
    assert {"down_proj.weight", "down_proj.weight_scale_inv"} <= names
    assert not any(name.startswith("experts.") for name in names)


def test_auto_rounds_fp8_export_converts_without_consent(tmp_path):
    folder = writable_copy(RAGGED, tmp_path)
    scheme = {"bits": 8, "data_type": "fp", "sym": True, "group_size": [128, 128]}
    inputs = {f"act_{key}": value for key, value in scheme.items()} | {"act_group_size": 128}
    edit_settings(folder, **scheme, **inputs, act_dynamic=True, amp=False, autoround_version="0.16.1")
    (folder / "quantization_config.json").write_text(json.dumps(config_of(folder)["quantization_config"]))
    assert weighbridge.convert(folder, tmp_path / "out", CT).fidelity == "exact"
    assert not (tmp_path / "out/quantization_config.json").exists()
