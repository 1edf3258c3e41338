"""Configs as other tools write them, untied heads, and several GPUs."""

import shlex

import pytest

import weighbridge
from scripts.tiny_models import save_tiny_model
from tests.support.planting import edited_json

CT = "compressed-tensors"
FIRST_BLOCK = r"layers\.0\."


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    root = tmp_path_factory.mktemp("tiny")
    return lambda name: root / name if (root / name).exists() else save_tiny_model(name, root / name)


def converted(source, folder, to=CT, scheme="w4a16-g32", **options):
    weighbridge.convert(source, folder, to, scheme=scheme, verify=False, **options)
    return folder


def errors(folder, runtime="vllm", **options):
    report = weighbridge.audit(folder, runtime=runtime, headers_only=True, **options)
    return {finding.code for finding in report.findings if finding.severity == "error"}


def test_a_skip_list_under_another_format_s_key_is_not_read(tiny, tmp_path):
    folder = converted(tiny("qwen3"), tmp_path, "awq", exclude=FIRST_BLOCK)
    assert not errors(folder)
    with edited_json(folder) as config:
        settings = config["quantization_config"]
        settings |= {"ignore": settings["modules_to_not_convert"], "modules_to_not_convert": ["lm_head"]}
    assert errors(folder) == {"dense-layer-not-ignored"}


def test_vllm_goes_on_from_an_empty_fp8_list(tiny, tmp_path):
    folder = converted(tiny("qwen3"), tmp_path, "fp8", "fp8a16-tensor", exclude=FIRST_BLOCK)
    with edited_json(folder) as config:
        config["quantization_config"]["ignored_layers"] = []
    assert not errors(folder)


def test_rules_that_only_the_companion_file_has_are_not_read(tiny, tmp_path):
    folder = converted(tiny("qwen3"), tmp_path, "gptq", exclude=FIRST_BLOCK)
    with edited_json(folder) as config:
        del config["quantization_config"]["dynamic"]
        config["quantization_config"]["modules_in_block_to_quantize"] = [["_proj"]]
    assert errors(folder) == {"dense-layer-not-ignored"}


@pytest.mark.parametrize(
    ("to", "scheme", "runtime"),
    [("gptq", "w4a16-g32", "vllm"), ("gptq", "w4a16-g32", "transformers"), ("modelopt", "nvfp4a16", "vllm")],
)
def test_settings_that_only_the_companion_file_has_fail_the_loader_alone(tiny, tmp_path, to, scheme, runtime):
    folder = converted(tiny("qwen3"), tmp_path / "old", to, scheme)
    with edited_json(folder) as config:
        del config["quantization_config"]
    assert errors(folder, runtime) == {"loader-limit"} and not errors(folder, None)
    assert not errors(converted(folder, tmp_path / "new", to, None), runtime)


def test_a_modelopt_section_needs_its_own_algorithm(tiny, tmp_path):
    folder = converted(tiny("qwen3"), tmp_path, "modelopt", "nvfp4a16")
    with edited_json(folder) as config:
        del config["quantization_config"]["quant_algo"]
    assert errors(folder) == {"loader-limit"}


@pytest.mark.parametrize(
    ("model", "takes_quantized", "takes_dense"),
    [("gemma2", False, False), ("cohere", False, False), ("opt", False, True), ("gemma3_text", True, True)],
)
def test_some_classes_have_no_head_of_their_own(tiny, tmp_path, model, takes_quantized, takes_dense):
    quantized = converted(tiny(model), tmp_path / "quantized", include="lm_head")
    assert (not errors(quantized)) == takes_quantized
    assert (not errors(converted(quantized, tmp_path / "untied", "dense", None))) == takes_dense
    assert not errors(tiny(model))


def test_a_refusal_gives_the_cause_that_every_format_has(tiny, tmp_path):
    source = converted(tiny("gemma2"), tmp_path / "source", include="lm_head")
    with pytest.raises(weighbridge.RefusedError, match=r"head is untied.*No other format"):
        weighbridge.convert(source, tmp_path / "out", runtime="vllm", dry_run=True)


@pytest.mark.parametrize(("scheme", "loads"), [("w4a16-g32", False), ("fp8a16-tensor", False), ("fp8", True)])
def test_a_mamba_mixer_with_one_group_is_cut_only_with_row_scales(tiny, tmp_path, scheme, loads):
    folder = converted(tiny("falcon_h1"), tmp_path, scheme=scheme)
    assert not errors(folder) and (not errors(folder, tensor_parallel=2)) == loads


def test_recurrent_heads_must_be_shared_evenly_too(tmp_path):
    folder = save_tiny_model("qwen3_next", tmp_path, linear_num_key_heads=2)
    assert not errors(folder, tensor_parallel=2)
    assert errors(folder, tensor_parallel=4) == {"tensor-parallel-blocked"}


@pytest.mark.parametrize(("model", "to", "include"), [("starcoder2", CT, "mlp"), ("gpt2", "gptq", "attn")])
def test_groups_are_not_cut_under_gpt_s_names_either(tiny, tmp_path, model, to, include):
    folder = converted(tiny(model), tmp_path, to, "w4a16-g128", include=include)
    assert errors(folder, tensor_parallel=4) == {"tensor-parallel-blocked"}


@pytest.mark.parametrize("to", ["gptq", "awq"])
def test_vllm_halves_the_groups_of_experts(tiny, tmp_path, to):
    folder = converted(tiny("mixtral"), tmp_path, to, "w4a16-g128", include="experts")
    assert not errors(folder, tensor_parallel=4)
    assert "tensor-parallel-blocked" in errors(folder, "sglang", tensor_parallel=4)


def test_mxfp4_needs_ampere(tiny, tmp_path):
    folder = converted(tiny("qwen3"), tmp_path, scheme="mxfp4a16")
    assert not errors(folder, gpu="a100") and errors(folder, gpu="t4") == {"loader-limit"}


def test_the_size_reaches_the_command_or_is_refused(tiny, tmp_path):
    options = {"scheme": "w4a16-g32", "tensor_parallel": 2, "verify": False}
    report = weighbridge.convert(tiny("qwen3"), tmp_path / "a", runtime="humming", **options)
    assert "--tensor-parallel-size" in shlex.split(report.serve_command)
    with pytest.raises(weighbridge.WeighbridgeError, match="--tensor-parallel does not apply"):
        weighbridge.convert(tiny("qwen3"), tmp_path / "b", runtime="transformers", **options)


def test_converting_for_humming_warns_of_what_its_server_refuses(tiny, tmp_path):
    report = weighbridge.convert(
        tiny("qwen3"), tmp_path, "humming", runtime="humming", scheme="fp8-block", include="mlp", dry_run=True
    )
    assert report.passed and any("in vLLM" in finding.message for finding in report.findings)
