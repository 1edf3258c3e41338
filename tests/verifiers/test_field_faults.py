"""Each kind of fault that has been seen in published checkpoints, planted in a sound one."""

import json

import ml_dtypes
import numpy as np
import pytest

import weighbridge
from tests.support.fixtures import fixture, writable_copy
from tests.support.planting import codes_of, edited_json, edited_tensors, only, remove
from weighbridge.verifiers.audit.audit import audit

SHARDED = "compressed-tensors/w4a16-g128-sharded"
ASYMMETRIC = "compressed-tensors/w4a16-asym-g32"
NVFP4 = "compressed-tensors/nvfp4-w4a4"
MOE = "compressed-tensors/moe-w4a16"
MODELOPT = "nvfp4/modelopt-nvfp4"
GPTQ = "gptq-awq/gptq-w4-g32-asym-descact"
AWQ = "gptq-awq/awq-gemm-w4-g128"
INDEX = "model.safetensors.index.json"
DOWN = "model.layers.1.mlp.down_proj"
BF16 = ml_dtypes.bfloat16


@pytest.fixture
def copy(tmp_path):
    def make(name, place="copy"):
        (tmp_path / place).mkdir(exist_ok=True)
        return writable_copy(name, tmp_path / place)

    return make


def assert_fatal_only_to(folder, code, runtime):
    assert code in codes_of(report := audit(folder), "warning")
    assert report.passed
    assert code in codes_of(audit(folder, runtime=runtime))


def test_lfs_pointer_and_truncated_shard_hide_nothing_else(copy):
    folder = copy(SHARDED)
    pointer, short, poisoned = sorted(folder.glob("*.safetensors"))
    pointer.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 1\n")
    short.write_bytes(short.read_bytes()[:-1])
    with edited_tensors(folder, poisoned.name) as tensors:
        tensors[next(name for name in tensors if name.endswith("scale"))][0] = np.nan
    report = audit(folder)
    assert (only(report, "lfs-pointer").file, only(report, "file-truncated").file) == (
        pointer.name,
        short.name,
    )
    assert only(report, "scale-not-finite").file == poisoned.name
    assert not codes_of(report) & {"layer-missing", "module-missing"}


def test_shard_absent(copy):
    folder = copy(SHARDED)
    shard = sorted(folder.glob("*.safetensors"))[1]
    shard.unlink()
    assert only(audit(folder), "shard-missing").file == shard.name


def test_index_out_of_step_in_both_directions(copy):
    folder = copy(SHARDED)
    with edited_json(folder, INDEX) as index:
        index["weight_map"]["model.ghost.weight"] = index["weight_map"].pop("model.norm.weight")
    places = {finding.tensor for finding in audit(folder).findings if finding.code == "index-mismatch"}
    assert places == {"model.ghost.weight", "model.norm.weight"}


def test_tensors_dropped_on_save(copy):
    original, saved = copy(ASYMMETRIC, "original"), copy(ASYMMETRIC)
    with edited_tensors(original) as tensors:
        tensors["mtp.fc.weight"] = np.ones((4, 4), BF16)
    report = audit(saved, against=original)
    assert (codes_of(report), only(report, "tensor-lost").tensor) == ({"tensor-lost"}, "mtp.fc.weight")
    with edited_json(saved) as config:
        config["num_nextn_predict_layers"] = 1
    # Servers need these layers only for speculative decoding, and many releases never held them.
    report = audit(saved, runtime="vllm")
    assert report.passed and "layer-missing" in codes_of(report, "warning")


def test_tensor_names_rewritten_on_save(copy):
    folder = copy(ASYMMETRIC)
    with edited_tensors(folder) as tensors:
        for name, values in remove(tensors, "model.").items():
            tensors[name.replace("model.", "model.language_model.language_model.")] = values
    assert codes_of(audit(folder)) == {"tensor-name-malformed"}
    renamed = only(audit(folder, against=fixture(ASYMMETRIC)), "tensor-renamed")
    assert renamed.tensor.endswith(renamed.expected.removeprefix("model."))
    assert renamed.count == 20


def test_side_files_lost(copy):
    original, saved = copy(ASYMMETRIC, "original"), copy(ASYMMETRIC)
    for name in ("chat_template.jinja", "unheard_of.yaml", "pytorch_model.bin", "recipe.yaml"):
        (original / name).write_text("x")
    lost = {f.file: f.severity for f in audit(saved, against=original).findings if f.code == "side-file-lost"}
    assert lost == {"chat_template.jinja": "error", "unheard_of.yaml": "warning"}


def test_chat_template_lost_from_the_tokenizer_config(copy):
    original, saved = copy(ASYMMETRIC, "original"), copy(ASYMMETRIC)
    (original / "tokenizer_config.json").write_text(json.dumps({"chat_template": "{{ messages }}"}))
    (saved / "tokenizer_config.json").write_text("{}")
    assert codes_of(audit(saved, against=original)) == {"side-file-lost"}
    (saved / "chat_template.jinja").write_text("{{ messages }}")
    assert audit(saved, against=original).passed


def test_dense_layer_that_the_config_calls_quantized(copy):
    folder = copy(ASYMMETRIC)
    with edited_tensors(folder) as tensors:
        remove(tensors, DOWN)
        tensors[f"{DOWN}.weight"] = np.ones((128, 256), BF16)
    report = audit(folder)
    assert (codes_of(report), only(report, "dense-layer-not-ignored").tensor) == (
        {"dense-layer-not-ignored"},
        DOWN,
    )
    assert report.check("audit").figures["share of BF16"] == pytest.approx(0.16, abs=0.005)


def test_stacked_experts_skipped_by_the_quantizer(copy):
    folder, bank = copy(MOE), "model.layers.1.mlp.experts"
    with edited_tensors(folder) as tensors:
        remove(tensors, bank)
        tensors[f"{bank}.gate_up_proj"] = np.ones((4, 128, 128), BF16)
        tensors[f"{bank}.down_proj"] = np.ones((4, 128, 64), BF16)
    assert_fatal_only_to(folder, "dense-layer-not-ignored", "vllm")


@pytest.mark.parametrize(
    ("entry", "reading", "fatal_to"),
    [
        ("model.layers.1.mlp", "substring", []),
        ("model.layers.*.mlp.down_proj", "glob", []),
        ("mlp.down_proj", "suffix", ["sglang"]),
    ],
)
def test_ignore_list_means_different_things(copy, entry, reading, fatal_to):
    folder = copy(ASYMMETRIC)
    with edited_json(folder) as config:
        config["quantization_config"]["ignore"].append(entry)
    assert reading in only(audit(folder), "ignore-list-ambiguous").found
    assert [
        name for name in ("transformers", "vllm", "sglang") if not audit(folder, runtime=name).passed
    ] == fatal_to


def test_exclusion_that_only_one_server_understands(copy):
    folder = copy(MODELOPT)
    for file in ("config.json", "hf_quant_config.json"):
        (folder / file).write_text((folder / file).read_text().replace("self_attn*", "self_attn"))
    assert_fatal_only_to(folder, "ignore-list-ambiguous", "sglang")
    assert audit(folder, runtime="vllm").passed


def test_quantized_tensors_with_no_metadata(copy):
    folder = copy(MODELOPT)
    (folder / "hf_quant_config.json").unlink()
    with edited_json(folder) as config:
        del config["quantization_config"]
    report = audit(folder)
    assert codes_of(report) == {"quantization-undeclared"}
    assert "ModelOpt NVFP4" in only(report, "quantization-undeclared").found


@pytest.mark.parametrize(("name", "part"), [(NVFP4, "input_global_scale"), (MODELOPT, "input_scale")])
def test_weight_only_checkpoint_labelled_w4a4(copy, name, part):
    folder = copy(name)
    with edited_tensors(folder) as tensors:
        removed = [tensors.pop(key) for key in list(tensors) if key.endswith(part)]
    report = audit(folder)
    missing = report.findings[0]
    assert codes_of(report) == {"tensor-missing"}
    assert (missing.count, missing.tensor.rpartition(".")[2]) == (len(removed), part)


def test_label_and_config_group_disagree_on_activations(copy):
    folder = copy(MODELOPT)
    with edited_json(folder) as config:
        del config["quantization_config"]["config_groups"]["group_0"]["input_activations"]
    assert codes_of(audit(folder)) == {"config-conflict"}


@pytest.mark.parametrize(
    ("name", "tensor", "code"),
    [
        (MOE, "model.layers.1.mlp.experts.3.up_proj.weight_scale", "tensor-missing"),
        (ASYMMETRIC, f"{DOWN}.weight_zero_point", "tensor-missing"),
        ("compressed-tensors/fp8-static-kv", f"{DOWN}.weight_scale", "tensor-missing"),
        ("compressed-tensors/fp8-static-kv", "model.layers.1.self_attn.v_scale", "tensor-missing"),
        (GPTQ, f"{DOWN}.qweight", "tensor-unexpected"),
    ],
)
def test_module_lacks_one_of_its_tensors(copy, name, tensor, code):
    folder = copy(name)
    with edited_tensors(folder) as tensors:
        del tensors[tensor]
    report = audit(folder)
    assert codes_of(report) == {code}
    assert only(report, code).tensor.startswith(tensor.rpartition(".")[0])


def test_scale_tensor_of_the_wrong_size(copy):
    folder = copy(MODELOPT)
    with edited_tensors(folder) as tensors:
        tensors[f"{DOWN}.weight_scale"] = tensors[f"{DOWN}.weight_scale"][:, :8]
    finding = only(audit(folder, headers_only=True), "tensor-shape")
    assert (finding.expected, finding.found) == ("[128, 16]", "[128, 8]")


@pytest.mark.parametrize(
    ("name", "part", "value", "code"),
    [
        (ASYMMETRIC, "weight_scale", np.nan, "scale-not-finite"),
        (GPTQ, "scales", -np.inf, "scale-not-finite"),
        (NVFP4, "weight_scale", np.nan, "scale-not-finite"),
        (NVFP4, "weight_scale", -np.nan, "scale-not-finite"),
        (NVFP4, "input_global_scale", np.inf, "scale-not-finite"),
        (NVFP4, "weight_global_scale", 0, "scale-not-positive"),
        (MODELOPT, "weight_scale_2", -1e-4, "scale-not-positive"),
        (MODELOPT, "input_scale", 1e-42, "scale-not-positive"),
    ],
)
def test_zero_denormal_infinite_or_nan_scale(copy, name, part, value, code):
    folder = copy(name)
    with edited_tensors(folder) as tensors:
        tensors[f"{DOWN}.{part}"].reshape(-1)[-1] = value
    report = audit(folder)
    assert codes_of(report) == {code}
    assert only(report, code).tensor == f"{DOWN}.{part}"


@pytest.mark.parametrize("parts", [("q_proj", "k_proj", "v_proj"), ("to_q", "to_k", "to_v")])
def test_fused_projections_with_different_global_scales(copy, parts):
    folder = copy(NVFP4)
    with edited_json(folder) as config:
        config["model_type"] = "other"
    with edited_tensors(folder) as tensors:
        tensors["model.layers.0.mlp.up_proj.weight_global_scale"] *= 1.25
        tensors["model.layers.1.self_attn.k_proj.weight_global_scale"] *= 2
        for name in [name for name in tensors if name.split(".")[-2] in ("q_proj", "k_proj", "v_proj")]:
            old = name.split(".")[-2]
            tensors[name.replace(old, parts["qkv".index(old[0])])] = tensors.pop(name)
    assert_fatal_only_to(folder, "fused-scale-mismatch", "vllm")
    worst = only(audit(folder), "fused-scale-mismatch")
    assert (worst.found, worst.count) == ("a ratio of 2", 2)


@pytest.mark.parametrize(
    ("name", "module", "shape"),
    [
        (ASYMMETRIC, "model.layers.0.self_attn.q_proj", (128, 128)),
        (MOE, "model.layers.0.mlp.experts.2.down_proj", (128, 64)),
    ],
)
def test_fused_projections_at_different_precisions(copy, name, module, shape):
    folder = copy(name)
    with edited_tensors(folder) as tensors, edited_json(folder) as config:
        remove(tensors, module)
        tensors[f"{module}.weight"] = np.ones(shape, BF16)
        config["quantization_config"]["ignore"].append(module)
    assert_fatal_only_to(folder, "fused-scheme-mismatch", "sglang")
    # transformers fuses nothing, but it has a limit of its own on dense experts.
    errors = {f.code for f in audit(folder, runtime="transformers").findings if f.severity == "error"}
    assert "loader-limit" in errors if name == MOE else not errors


def test_a_fused_member_absent_by_design_is_no_fault(copy):
    folder = copy(ASYMMETRIC)
    with edited_tensors(folder) as tensors, edited_json(folder) as config:
        remove(tensors, "model.layers.1.self_attn.v_proj")
        config |= {"model_type": "novel", "architectures": ["NovelForCausalLM"], "attention_k_eq_v": True}
    report = audit(folder, runtime="vllm")
    assert not codes_of(report) and codes_of(report, "warning") == {"loader-untried"}


def test_groups_do_not_divide_the_tensor_parallel_slice():
    blocked = only(audit(fixture(SHARDED), runtime="vllm", tensor_parallel=2), "tensor-parallel-blocked")
    assert (blocked.tensor, blocked.count) == ("model.layers.0.self_attn.o_proj", 2)
    assert (blocked.found, blocked.severity) == ("128 columns in groups of 128", "error")
    assert "These sizes work: 1." in blocked.fix
    assert only(audit(fixture(MOE), tensor_parallel=2), "tensor-parallel-sizes").found == "1, 2"
    assert "expert parallelism" in only(audit(fixture(MOE), tensor_parallel=4), "tensor-parallel-blocked").fix


def test_groups_do_not_divide_the_layer(copy):
    folder = copy(SHARDED)
    with edited_json(folder) as config:
        config["quantization_config"]["config_groups"]["group_0"]["weights"]["group_size"] = 192
    assert_fatal_only_to(folder, "group-size-indivisible", "vllm")


def test_config_fields_newer_than_the_runtime(copy):
    folder = copy(SHARDED)
    assert not audit(folder).findings
    with edited_json(folder) as config:
        config["quantization_config"]["config_groups"]["group_0"]["weights"]["zp_dtype"] = None
    needed = only(audit(folder), "reader-version-needed")
    assert (needed.expected, needed.found) == ("compressed-tensors 0.13 or later", "zp_dtype")
    with edited_json(folder) as config:
        config["quantization_config"]["config_groups"]["group_0"]["weights"]["from_the_future"] = 1
    assert_fatal_only_to(folder, "config-key-unknown", "transformers")


def test_activation_order_is_decided_by_values(copy):
    folder = copy(GPTQ)
    assert_fatal_only_to(folder, "activation-order-unsupported", "humming")
    with pytest.raises(weighbridge.RefusedError):
        weighbridge.convert(folder, folder.parent / "out", to="humming")
    with edited_tensors(folder) as tensors:
        for name in [name for name in tensors if name.endswith("g_idx")]:
            tensors[name].sort()
    assert audit(folder, runtime="humming").passed


def relabel(folder, version):
    (folder / "quantize_config.json").unlink(missing_ok=True)
    with edited_json(folder) as config:
        config["quantization_config"] |= {"checkpoint_format": version, "format": version}


def test_symmetric_gptq_with_the_wrong_version_label(tmp_path):
    assert weighbridge.convert(fixture(SHARDED), tmp_path / "gptq", to="gptq").passed
    relabel(tmp_path / "gptq", "gptq_v2")
    assert codes_of(audit(tmp_path / "gptq")) == {"gptq-version-mismatch"}


def test_asymmetric_gptq_with_the_wrong_version_label(copy, tmp_path):
    folder = copy(GPTQ)
    assert weighbridge.convert(folder, tmp_path / "dense", to="dense").passed
    assert audit(folder, against=tmp_path / "dense").passed
    relabel(folder, "gptq_v2")
    finding = only(audit(folder, against=tmp_path / "dense"), "zero-point-off-by-one")
    assert (finding.count, finding.found) == (14, "+1.00 steps")


def test_zero_point_of_0_wraps_around(copy):
    folder = copy(GPTQ)
    with edited_tensors(folder) as tensors:
        tensors[f"{DOWN}.qzeros"][:3, 0] |= 0xF0
    assert only(audit(folder), "zero-point-wrapped").found == "3"
    assert not weighbridge.verify(folder, fixture(GPTQ), checks="weights").passed


def test_nibbles_swapped(copy):
    folder = copy(NVFP4)
    with edited_tensors(folder) as tensors:
        packed = tensors[f"{DOWN}.weight_packed"]
        packed[:] = packed >> 4 | packed << 4
    report = audit(folder, against=fixture(NVFP4))
    assert codes_of(report) == {"code-order-wrong"}
    assert "nibbles" in only(report, "code-order-wrong").found


@pytest.mark.parametrize("parts", [("qweight", "qzeros"), ("qzeros",)])
def test_awq_interleave_missed(copy, parts):
    folder = copy(AWQ)
    with edited_tensors(folder) as tensors:
        for part in parts:
            words = tensors[f"{DOWN}.{part}"].view(np.uint32)
            words[:] = sum(
                (words >> 4 * old & 15) << 4 * new for new, old in enumerate((0, 4, 1, 5, 2, 6, 3, 7))
            )
    assert not weighbridge.verify(folder, fixture(AWQ), checks="weights").passed
    if "qweight" in parts:
        assert "interleave" in only(audit(folder, against=fixture(AWQ)), "code-order-wrong").found


@pytest.mark.parametrize(("name", "part"), [(NVFP4, "weight_global_scale"), (MODELOPT, "weight_scale_2")])
def test_global_scale_inverted(copy, name, part):
    folder = copy(name)
    with edited_tensors(folder) as tensors:
        tensors[f"{DOWN}.{part}"] = np.asarray(1 / tensors[f"{DOWN}.{part}"])
    assert codes_of(audit(folder)) == {"global-scale-inverted"}
    assert "global-scale-wrong" in codes_of(audit(folder, against=fixture(name)))
