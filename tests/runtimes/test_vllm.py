"""vLLM's look-ups and kernels. The conformance tests hold the same rules against the real loader."""

from pathlib import Path

import numpy as np
import pytest

import weighbridge
from scripts.tiny_models import model_types, save_tiny_model
from tests.support.fixtures import fixture, writable_copy
from tests.support.planting import codes_of, edited_json, edited_tensors, only
from weighbridge import audit
from weighbridge.converters.planning.named_schemes import parse_scheme
from weighbridge.ir.checkpoint import Checkpoint, Origin
from weighbridge.runtimes.deployment import Deployment
from weighbridge.runtimes.registry import find_runtime
from weighbridge.runtimes.stored import Use
from weighbridge.runtimes.vllm.renames import renamed_target

CT, MOE = "compressed-tensors", "compressed-tensors/moe-w4a16"
EXPERT, QUERY, DOWN = (
    f"model.layers.0.{name}" for name in ("mlp.experts.0.up_proj", "self_attn.q_proj", "mlp.down_proj")
)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    root = tmp_path_factory.mktemp("tiny")

    def saved(name):
        if name not in model_types():
            pytest.skip(f"this transformers has no {name}")
        return root / name if (root / name).exists() else save_tiny_model(name, root / name)

    return saved


def converted(source, folder, to=CT, scheme="w4a16-g32", **options):
    weighbridge.convert(source, folder, to, scheme=scheme, verify=False, **options)
    return folder


def without_entries(folder, *parts):
    with edited_json(folder) as config:
        settings = config["quantization_config"]
        key = "ignore" if "ignore" in settings else "modules_to_not_convert"
        settings[key] = [entry for entry in settings[key] if not any(part in entry for part in parts)]
    return folder


def errors(folder, **options):
    report = audit(folder, runtime="vllm", headers_only=True, **options)
    return {(finding.code, finding.tensor) for finding in report.findings if finding.severity == "error"}


@pytest.mark.parametrize(
    ("runtime", "to", "scheme", "module", "runs_on"),
    [
        ("vllm", CT, "w8a16-channel", EXPERT, "a100 b200"),
        ("vllm", CT, "w8a16-g128-asym", EXPERT, ""),
        ("vllm", CT, "w4a8-g128", EXPERT, ""),
        ("vllm", CT, "w4a8-g128", DOWN, "a100 h100 b200"),
        ("vllm", CT, "mxfp4a16", DOWN, "a100"),
        ("vllm", CT, "mxfp8a16", DOWN, "a100 h100"),
        ("vllm", "humming", "fp8-block", QUERY, ""),
        ("vllm", "humming", "fp8-block", DOWN, "a100 h100 b200"),
        ("vllm", "modelopt", "fp8", EXPERT, ""),
        ("vllm", "gptq", "w4a16-g256", DOWN, ""),
        ("vllm", "awq", "w4a16-channel", EXPERT, ""),
        ("sglang", CT, "w8a8", EXPERT, ""),
        ("sglang", CT, "w4a8-g128", DOWN, ""),
        ("sglang", CT, "w4a16-g128", "model.embed_tokens", ""),
        ("sglang", "modelopt", "fp8-block", DOWN, ""),
        ("humming", "modelopt", "nvfp4a16", DOWN, ""),
        ("humming", "gptq", "w4a16-channel", DOWN, ""),
        ("humming", CT, "mxfp8", DOWN, ""),
    ],
)
def test_kernels_depend_on_the_place_and_the_gpu(runtime, to, scheme, module, runs_on):
    model = Checkpoint("dense", Origin("", Path()), {"model_type": "qwen3_moe", "hidden_size": 512}, {}, {})
    use = Use.of(to, parse_scheme(scheme), module, (512, 512), model, "BF16")
    gpus = ("a100", "h100", "b200")
    assert [
        gpu for gpu in gpus if not find_runtime(runtime).objection(use, Deployment.of(gpu))
    ] == runs_on.split()


def test_dense_stacked_experts_are_ignored_under_the_names_that_servers_ask_about(tiny, tmp_path):
    folder = converted(tiny("granitemoe"), tmp_path / "out", include="self_attn")
    assert not errors(folder) and audit(folder, runtime="sglang").passed
    assert {code for code, _ in errors(without_entries(folder, "experts.0.", "re:"))} == {
        "dense-layer-not-ignored"
    }


@pytest.mark.parametrize(
    ("model_type", "to"),
    [("gpt_oss", CT), ("glm4", "gptq"), ("phi3", "gptq"), ("exaone", "gptq"), ("granite_swa", "awq")],
)
def test_writers_cover_names_that_vllm_changes(tiny, tmp_path, model_type, to):
    assert not errors(converted(tiny(model_type), tmp_path / "out", to))


def test_a_dense_matrix_of_a_quantized_expert_is_still_ignored(tiny, tmp_path):
    assert audit(converted(tiny("qwen3_moe"), tmp_path / "out", exclude="down_proj")).passed


def test_only_the_last_part_of_a_fused_layer_may_end_inside_a_block():
    model = Checkpoint("dense", Origin("", Path()), {"model_type": "deepseek_v3"}, {}, {})
    for part, is_refused in (("q_a_proj", True), ("kv_a_proj_with_mqa", False)):
        use = Use.of(
            CT, parse_scheme("fp8-block"), f"model.layers.0.self_attn.{part}", (576, 512), model, "BF16"
        )
        assert bool(find_runtime("vllm").objection(use, Deployment())) == is_refused


def test_a_dense_layer_that_would_be_cast_to_codes_is_an_error_without_a_runtime(tiny, tmp_path):
    folder = converted(tiny("granitemoe"), tmp_path / "out", scheme="fp8", include="self_attn")
    assert audit(folder).passed
    assert "dense-layer-not-ignored" in codes_of(audit(without_entries(folder, "experts.0.", "re:")))


def test_an_absent_part_of_a_fused_layer_is_ignored_too(tiny, tmp_path):
    source = converted(tiny("qwen3"), tmp_path / "dense", "dense", None)
    with edited_tensors(source) as tensors:
        del tensors["model.layers.1.self_attn.v_proj.weight"]
    folder, torn = converted(source, tmp_path / "out", include="mlp"), "fused-scheme-mismatch"
    assert torn not in dict(errors(folder))
    assert (
        dict(errors(without_entries(folder, "1.self_attn.v_proj")))[torn]
        == "model.layers.1.self_attn.qkv_proj"
    )


@pytest.mark.parametrize("to", [CT, "awq"])
def test_a_dense_tower_must_be_listed(tiny, tmp_path, to):
    folder = converted(tiny("qwen3_5"), tmp_path / "out", to, exclude="in_proj_[ab]$")
    assert not errors(folder)
    assert errors(without_entries(folder, "merger")) == {
        ("dense-layer-not-ignored", "model.visual.merger.linear_fc1")
    }


def test_whether_a_router_must_be_listed_depends_on_the_loader(tmp_path):
    folder = without_entries(writable_copy(MOE, tmp_path), "mlp.gate")
    assert {code for code, _ in errors(folder)} == {"dense-layer-not-ignored"}
    assert audit(folder, runtime="sglang").passed


def test_a_layer_that_the_loader_builds_dense_cannot_be_quantized(tiny, tmp_path):
    folder = converted(tiny("mixtral"), tmp_path / "out", include=r"\.gate$")
    assert "builds this layer dense" in only(audit(folder, runtime="vllm"), "loader-limit").message


def test_a_quantized_config_over_dense_weights(tiny, tmp_path):
    folder = converted(tiny("qwen3"), tmp_path / "dense", "dense", None)
    with edited_json(folder) as config:
        settings = {"bits": 4, "group_size": 32, "sym": True, "desc_act": False}
        config["quantization_config"] = {"quant_method": "gptq", **settings}
    assert {code for code, _ in errors(folder)} == {"dense-layer-not-ignored"}


def test_zero_points_of_a_symmetric_layer_have_no_parameter(tiny, tmp_path):
    folder = converted(tiny("qwen3"), tmp_path / "out")
    with edited_tensors(folder) as tensors:
        tensors[f"{DOWN}.weight_zero_point"] = np.zeros(tensors[f"{DOWN}.weight_scale"].shape, np.int8)
    assert ("loader-limit", f"{DOWN}.weight_zero_point") in errors(folder)
    assert audit(folder).passed and not errors(converted(folder, tmp_path / "again", scheme=None))


@pytest.mark.parametrize(
    "setting",
    [
        {"sparsity_config": {"format": "dense", "sparsity_structure": "2:4", "targets": ["Linear"]}},
        {"config_groups": {"W4A16": ["Linear"]}},
    ],
)
def test_settings_that_vllm_refuses(tiny, tmp_path, setting):
    folder = converted(tiny("qwen3"), tmp_path / "out", scheme="w4a16-g128")
    with edited_json(folder) as config:
        config["quantization_config"] |= setting
    assert {code for code, _ in errors(folder)} == {"loader-limit"}


def test_an_architecture_that_vllm_cannot_build(tmp_path):
    folder = writable_copy(MOE, tmp_path)
    with edited_json(folder) as config:
        config["architectures"] = ["JambaForCausalLM"]
    assert "cannot build this architecture" in only(audit(folder, runtime="vllm"), "loader-limit").message


@pytest.mark.parametrize("scheme", ["w8a16-channel", "fp8a16", "w4a16-g32"])
def test_convert_warns_of_just_what_the_audit_then_fails(tmp_path, scheme):
    report = weighbridge.convert(fixture(MOE), tmp_path / "out", CT, scheme=scheme, dry_run=True)
    warned = {(finding.code, finding.tensor) for finding in report.findings if "vLLM" in finding.message}
    assert warned == errors(converted(fixture(MOE), tmp_path / "out", scheme=scheme))
    assert bool(warned) == (scheme != "w4a16-g32")


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        ("Linear", "Linear"),
        ("model.visual.merger", "visual.merger"),
        (r"re:^model\.visual\.blocks\.\d+", r"re:^visual\.blocks\.\d+"),
        ("re:model.visual.*", "re:visual.*"),
        (r"re:.*model\.visual\.", r"re:.*model\.visual\."),
    ],
)
def test_targets_are_renamed_as_tensors_are(entry, expected):
    assert renamed_target(entry, [[["prefix", "model.visual.", "visual."]]]) == expected


@pytest.mark.parametrize(("width", "loads"), [(512, True), (256, False)])
def test_falcons_mlp_has_one_width_in_vllm(tmp_path, width, loads):
    source = save_tiny_model("falcon", tmp_path, ffn_hidden_size=width)
    assert weighbridge.audit(source, runtime="vllm").passed == loads
