import hashlib
import json
import random
import shutil

import numpy as np
import pytest

import weighbridge
from tests.support.fixtures import fixture
from tests.support.sidecars import ABSENT, FUSED, POLAR, QJL, TURBOKV, add_weights, edit, read, sidecar_folder
from weighbridge.formats.turboquant.manifest import TARGETS
from weighbridge.ir.findings import WeighbridgeError
from weighbridge.ir.scheme import Fidelity
from weighbridge.verifiers.sidecars import is_sidecar_input

E, W = "error", "warning"
PINS, SOURCES = "kernel_manifest.codebook_hash", "kernel_manifest.codebook_hash_source"
UNKNOWN = "sha256:" + "0" * 64


def found(path, **options):
    report = weighbridge.audit(path, **options)
    findings = {(each.code, each.severity) for each in report.findings if each.severity != "info"}
    assert report.passed == all(severity != E for _, severity in findings)
    return findings


def statuses(path, **options):
    return {check.name: check.status for check in weighbridge.audit(path, **options).checks}


@pytest.mark.parametrize(
    ("name", "warnings"),
    [
        ("era0-no-manifest", {"manifest-absent"}),
        ("era1-labels", {"manifest-labels"}),
        ("era2-table-hashes", set()),
        ("era3-file-hashes", set()),
        ("polarquant", {"sidecar-method"}),
        ("hybrid", {"runtime-raises"}),
    ],
)
def test_well_formed_fixtures_have_no_error(name, warnings):
    folder = fixture(f"turboquant/sidecars/{name}")
    for path in (folder, *(file for file in folder.iterdir() if file.name != "config.json")):
        assert found(path) == {(code, W) for code in warnings}


def test_the_stand_in_is_refused(cli):
    code, output, _ = cli("audit", fixture("turboquant/sidecars/stand-in"))
    assert code == 1 and "sidecar-stand-in" in output


def test_checks_that_cannot_run_are_skipped(tmp_path):
    folder = sidecar_folder(tmp_path, keep=[FUSED])

    def skipped():
        return {
            name.removeprefix("sidecar-") for name, status in statuses(folder).items() if status == "skipped"
        }

    assert skipped() == {"pins", "tensors"}
    add_weights(folder)
    assert skipped() == {"pins"}
    (folder / "model.safetensors").unlink()
    (folder / "config.json").write_text('{"model_type": "other"}')
    assert skipped() == {"pins", "config", "tensors", "runtime"}
    (folder / "config.json").unlink()
    assert skipped() == {"pins", "config", "tensors", "runtime"}


@pytest.mark.parametrize(
    ("file", "changes", "code", "severity"),
    [
        (FUSED, {"n_kv_heads": ABSENT}, "sidecar-field-missing", E),
        (FUSED, {"recipe.bits": ABSENT}, "sidecar-field-missing", E),
        (FUSED, {"head_dim": "128"}, "sidecar-field-type", E),
        (FUSED, {"head_dim": 128.0}, "sidecar-field-type", E),
        (FUSED, {"calibration_samples": False}, "sidecar-field-type", E),
        (FUSED, {"recipe.compress_v": 1}, "sidecar-field-type", E),
        (TURBOKV, {"skip_layers": [True]}, "sidecar-field-type", E),
        (FUSED, {"recipe.compress_v": "all"}, "sidecar-field-value", E),
        (FUSED, {"recipe.bits": 5}, "sidecar-field-value", E),
        (TURBOKV, {"nbits": 3}, "sidecar-field-value", E),
        (TURBOKV, {"residual_length": -1}, "sidecar-field-value", E),
        (TURBOKV, {"base_seed": 2**64}, "sidecar-field-value", E),
        (FUSED, {"method": "turboquant"}, "sidecar-method", E),
        (FUSED, {"publishEligible": False}, "sidecar-stand-in", E),
        (FUSED, {"recipe.seed": 1}, "sidecar-field-unknown", W),
        (FUSED, {"recipe.library": "fused-turboquant 0.2.0"}, "sidecar-library", W),
        (TURBOKV, {"library": "turbokv v9"}, "sidecar-library", W),
        (FUSED, {"recipe.bits": 2}, "sidecar-two-bits", W),
        (TURBOKV, {"nbits": 2, "cache_type_k": "turbo2_0"}, "sidecar-two-bits", W),
        (FUSED, {"recipe.verify": False}, "sidecar-unverified", W),
        (FUSED, {"source_model": "/models/llama"}, "sidecar-local-path", W),
        (TURBOKV, {"calibration_file": "C:\\data\\val.jsonl"}, "sidecar-local-path", W),
        (FUSED, {"recipe.head_dim": 64}, "sidecar-head-dim", E),
        (FUSED, {"eligible_layers": 0}, "sidecar-layer-count sidecar-geometry", E),
        (FUSED, {"eligible_layers": 5}, "sidecar-layer-count sidecar-geometry", E),
        (TURBOKV, {"skip_layers": [4]}, "sidecar-skip-layers", E),
        (TURBOKV, {"skip_layers": [-1]}, "sidecar-skip-layers", E),
        (TURBOKV, {"skip_layers": [1, 1]}, "sidecar-skip-layers", E),
        (TURBOKV, {"skip_layers": [0, 1, 2, 3]}, "sidecar-skip-layers", E),
        (TURBOKV, {"trellis": ABSENT}, "sidecar-trellis", E),
        (TURBOKV, {"context_length": 65536}, "sidecar-trellis", E),
        (TURBOKV, {"trellis": True}, "sidecar-trellis", E),
        (TURBOKV, {"calibration_samples": 128}, "sidecar-calibration", E),
        (FUSED, {"head_dim": 64}, "sidecar-geometry", E),
        (FUSED, {"n_q_heads": 8}, "sidecar-geometry", E),
        (FUSED, {"n_kv_heads": 4}, "sidecar-geometry", E),
        (FUSED, {"eligible_layers": 3}, "sidecar-geometry", E),
        (TURBOKV, {"num_hidden_layers": 5}, "sidecar-geometry", E),
        (FUSED, {"architecture": "MistralForCausalLM"}, "sidecar-architecture", W),
        (QJL, {"value_bits": 3}, "sidecar-field-value", E),
        (QJL, {"outlier_count_general": 129}, "sidecar-field-value", E),
        (QJL, {"projection_dim_per_head": 250}, "sidecar-field-value", E),
        (QJL, {"calibration": {}}, "sidecar-field-missing", E),
        (QJL, {"kv_reduction_factor_estimated": 8}, "sidecar-figures", E),
        (QJL, {"n_full_attention_layers": 3}, "sidecar-geometry", E),
        (QJL, {"kv_bytes_per_token_baseline": 4097}, "sidecar-geometry", E),
        (POLAR, {"recipe.bits": 7}, "sidecar-field-value", E),
        (POLAR, {"recipe.block_size": 100}, "sidecar-field-value", E),
        (POLAR, {"average_block_mse": 1}, "sidecar-figures", E),
        (FUSED, {"kernel_manifest": ABSENT}, "manifest-absent", W),
        (FUSED, {"kernel_manifest": None}, "sidecar-field-type", E),
        (FUSED, {PINS: ABSENT}, "sidecar-field-missing", E),
        (FUSED, {f"{PINS}.turbo4": ABSENT}, "manifest-targets", E),
        (FUSED, {"kernel_manifest.kernel_target": ["turbo4"]}, "manifest-targets", E),
        (FUSED, {f"{PINS}.turbo4": "sha256:abc"}, "manifest-pin-malformed manifest-pins-differ", E),
        (QJL, {f"{PINS}.qjl1_256": ""}, "manifest-pin-malformed", E),
        (FUSED, {"kernel_manifest.block_layout_version.turbo4": "block_turbo4_0:v2"}, "manifest-layout", E),
        (FUSED, {"kernel_manifest.per_block_tolerance.turbo4": 0.5}, "manifest-tolerance", E),
        (FUSED, {"kernel_manifest.per_block_tolerance.turbo4": True}, "sidecar-field-type", E),
        (FUSED, {"kernel_manifest.per_block_tolerance.turbo4": 0}, "sidecar-field-value", E),
        (FUSED, {"kernel_manifest.target_class": "weights"}, "manifest-target-class", E),
        (POLAR, {"kernel_manifest.target_class": "kv-cache"}, "manifest-target-class", E),
        (QJL, {"kernel_manifest.target_class": ABSENT}, "manifest-mixed-eras", E),
        (QJL, {f"{PINS}.qjl1_256": TARGETS["qjl1_256"].label}, "manifest-mixed-eras", E),
        (FUSED, {SOURCES: ABSENT, "kernel_manifest.target_class": ABSENT}, "manifest-mixed-eras", E),
        (QJL, {f"{PINS}.qjl1_256": UNKNOWN}, "manifest-pin-unknown", W),
        (FUSED, {f"{SOURCES}.turbo4": ["../kernels.c"]}, "manifest-source-path", E),
        (FUSED, {f"{SOURCES}.turbo4": ["/kernels.c"]}, "manifest-source-path", E),
        (FUSED, {f"{SOURCES}.turbo4": []}, "manifest-source-path", E),
        (FUSED, {"recipe.compress_v": "boundary", "recipe.head_dim": 128}, "", None),
        (FUSED, {"kernel_manifest.kernel_target": "turbo4, turbo3, turbo3_tcq"}, "", None),
        (POLAR, {f"{PINS}.polar_q4": TARGETS["polar_q4"].file_pins[1]}, "", None),
    ],
)
def test_a_fault_in_a_sidecar(tmp_path, file, changes, code, severity):
    folder = sidecar_folder(tmp_path, "polarquant" if file == POLAR else "era3-file-hashes", keep=[file])
    edit(folder / file, ({"method": "polarquant"} if file == POLAR else {}) | changes)
    assert found(folder) == {(each, severity) for each in code.split()}


@pytest.mark.parametrize(
    "spoil",
    [
        lambda text: f"[{text}]",
        lambda text: text[:-20],
        lambda text: text.replace('"nbits": 4', '"nbits": 4, "nbits": 4'),
        lambda text: text.replace("5.0", "NaN"),
        lambda text: text.replace("5.0", "1e999"),
    ],
)
def test_json_that_parsers_read_differently(tmp_path, spoil):
    file = sidecar_folder(tmp_path) / TURBOKV
    file.write_text(spoil(file.read_text()))
    assert found(file) == {("json-invalid", E)}


def test_a_sidecar_saved_as_utf16_is_read_and_a_huge_one_is_not(tmp_path):
    file = sidecar_folder(tmp_path) / TURBOKV
    text = file.read_text()
    file.write_text(text, encoding="utf-16", newline="\r\n")
    assert found(file) == set()
    file.write_text(text + " " * 2**20)
    assert found(file) == {("limit-exceeded", E)}


def test_no_value_in_any_field_raises(tmp_path):
    generator = random.Random(0)
    values = [None, True, -1, 0, 10**400, 0.5, "", "x", [], [[]], ["x"], {}, {"x": {}}, ABSENT]
    folder = sidecar_folder(tmp_path)
    shutil.copyfile(fixture(f"turboquant/sidecars/polarquant/{POLAR}"), folder / POLAR)
    config_keys = ["sliding_window", "layer_types", "text_config", "attention_multiplier", "per_layer_config"]

    def places(section, prefix=""):
        for key, value in section.items():
            yield prefix + key
            yield from places(value, f"{prefix}{key}.") if isinstance(value, dict) else ()

    verdicts = set()
    for file in sorted(folder.iterdir()):
        text = file.read_text()
        for place in [*places(json.loads(text)), *(config_keys if file.name == "config.json" else ())]:
            for value in generator.sample(values, 3):
                edit(file, {place: value})
                verdicts.add(
                    weighbridge.audit(folder / FUSED if file.name == "config.json" else file).verdict
                )
                file.write_text(text)
    assert verdicts == {"pass", "fail"}


def test_two_sidecars_of_one_folder_must_agree(tmp_path):
    folder = sidecar_folder(tmp_path)
    (folder / "config.json").unlink()
    edit(folder / TURBOKV, {"head_dim": 64})
    assert found(folder) == {("sidecars-disagree", E)}


REJECTS, RAISES, WRONG = ("runtime-rejects", E), ("runtime-raises", W), ("runtime-miscomputes", W)
UNEXAMINED = ("runtime-unexamined", W)


@pytest.mark.parametrize(
    ("changes", "fused", "turbokv"),
    [
        ({"head_dim": 96}, REJECTS, None),
        ({"head_dim": 1}, REJECTS, REJECTS),
        ({"head_dim": 256}, None, ("runtime-codebook", W)),
        ({"num_key_value_heads": 3}, REJECTS, None),
        ({"model_type": "phi3"}, REJECTS, None),
        ({"sliding_window": 4096}, REJECTS, None),
        ({"model_type": "mistral"}, REJECTS, None),
        ({"model_type": "mistral", "sliding_window": None}, None, None),
        ({"model_type": "qwen2", "sliding_window": 4096}, None, None),
        ({"model_type": "qwen2", "use_sliding_window": True}, REJECTS, None),
        ({"model_type": "qwen2_moe"}, REJECTS, None),
        ({"attn_logit_softcapping": 50.0}, REJECTS, None),
        ({"model_type": "opt", "rope_parameters": ABSENT}, REJECTS, None),
        ({"model_type": "other", "rope_parameters": ABSENT, "rope_theta": 1e4}, UNEXAMINED, None),
        ({"model_type": "hunyuan_v1_dense"}, WRONG, None),
        ({"model_type": "bitnet"}, WRONG, None),
        ({"model_type": "olmo", "clip_qkv": None}, None, None),
        ({"model_type": "olmo", "clip_qkv": 8.0}, WRONG, None),
        ({"model_type": "falcon_h1", "mamba_d_state": 256}, RAISES, RAISES),
        ({"v_head_dim": 64}, REJECTS, RAISES),
        ({"v_head_dim": 128}, None, None),
        ({"kv_lora_rank": 64}, REJECTS, RAISES),
        ({"per_layer_config": {"3": {"head_dim": 512}}}, REJECTS, RAISES),
        ({"layer_types": ["conv", "full_attention"] * 2}, RAISES, RAISES),
        ({"layer_types": ["mamba"] * 4}, REJECTS, REJECTS),
        ({"model_type": "olmoe"}, RAISES, None),
        ({"model_type": "stablelm"}, RAISES, None),
        ({"model_type": "cohere"}, WRONG, None),
        ({"model_type": "granite"}, WRONG, None),
        ({"model_type": "granite", "attention_multiplier": 128**-0.5}, None, None),
        ({"no_rope_layers": [1, 1, 1, 0]}, WRONG, None),
        ({"vision_config": {}}, ("runtime-multimodal", W), ("runtime-multimodal", W)),
    ],
)
def test_what_each_library_can_run(tmp_path, changes, fused, turbokv):
    folder = sidecar_folder(tmp_path)
    edit(folder / "config.json", changes)
    for file, expected in ((FUSED, fused), (TURBOKV, turbokv)):
        assert {each for each in found(folder / file) if each[0].startswith("runtime")} == {expected} - {None}


def test_geometry_comes_from_the_text_config_and_its_defaults(tmp_path):
    config = sidecar_folder(tmp_path, keep=[FUSED]) / "config.json"
    edit(config, {"head_dim": ABSENT})
    assert found(config.parent) == set()
    edit(config, {"model_type": "gemma"})
    assert found(config.parent) == {("sidecar-geometry", E)}
    edit(config, {"text_config": read(config) | {"model_type": "qwen3", "hidden_size": 64}})
    assert found(config.parent) == {("runtime-multimodal", W)}
    edit(config, {"text_config.num_attention_heads": "4"})
    assert found(config.parent) == {("config-invalid", E)}


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, None),
        ({"model.layers.1.self_attn.k_proj": (512, 32)}, ("attention-shape", E)),
        ({"model.layers.1.self_attn.v_proj": (128, 32)}, ("attention-shape", E)),
        ({"model.layers.1.self_attn.q_proj": (1024, 32)}, ("attention-shape", E)),
        ({"model.layers.1.self_attn.o_proj": (32, 256)}, ("attention-shape", E)),
        ({"model.layers.1.self_attn.o_proj": ABSENT}, ("sidecar-geometry", E)),
        ({"model.layers.1.self_attn.k_norm": (256,)}, RAISES),
        ({"model.layers.1.self_attn.k_norm": (128,)}, None),
        ({"model.layers.1.self_attn.key_layernorm": (128,)}, WRONG),
        ({f"{tower}.layers.0.attn.{p}_proj": (8, 8) for tower in ("visual", "mtp") for p in "qkvo"}, None),
    ],
)
def test_a_fault_in_the_tensors(tmp_path, changes, expected):
    folder = add_weights(sidecar_folder(tmp_path, keep=[FUSED]), changes)
    assert found(folder / FUSED) == {expected} - {None}
    assert found(folder) >= {expected} - {None}


def test_gated_queries_have_twice_the_rows(tmp_path):
    gated = {f"model.layers.{layer}.self_attn.q_proj": (1024, 32) for layer in range(4)}
    folder = add_weights(sidecar_folder(tmp_path, keep=[FUSED]), gated)
    edit(folder / "config.json", {"model_type": "qwen3_5_text", "layer_types": ["full_attention"] * 4})
    assert found(folder / FUSED) == {RAISES}


@pytest.mark.parametrize(
    "changes",
    [
        {"num_attention_heads_per_layer": [4, 8, 4, 4]},
        {"per_layer_config": {"1": {"num_attention_heads": 8}}},
    ],
)
def test_a_layer_may_have_its_own_head_count(tmp_path, changes):
    wider = {"model.layers.1.self_attn.q_proj": (1024, 32), "model.layers.1.self_attn.o_proj": (32, 1024)}
    folder = add_weights(sidecar_folder(tmp_path, keep=[TURBOKV]), wider)
    assert found(folder / TURBOKV) == {("attention-shape", E)}
    edit(folder / "config.json", changes)
    assert found(folder / TURBOKV) == set()


def test_an_option_that_cannot_apply_never_looks_like_a_pass(tmp_path):
    folder = add_weights(sidecar_folder(tmp_path, keep=[FUSED]))
    weighbridge.convert(folder, tmp_path / "packed", to="compressed-tensors", scheme="w4a16-g32")
    assert statuses(tmp_path / "packed", against=folder)["sidecar-weights"] == "skipped"
    with pytest.raises(
        WeighbridgeError, match="--runtime applies to the audit or serve check, which did not run"
    ):
        statuses(folder / FUSED, runtime="vllm")
    (folder / FUSED).unlink()
    with pytest.raises(WeighbridgeError, match="sidecar-pins check, which did not run"):
        statuses(folder, kernel_source=tmp_path)


def test_packed_weights_that_no_config_declares(tmp_path):
    folder = add_weights(sidecar_folder(tmp_path, keep=[FUSED]), dtype=np.int8)
    assert ("quantization-undeclared", E) in found(folder) & found(folder / FUSED)


def test_polarquant_cannot_have_changed_more_than_there_is(tmp_path):
    folder = add_weights(sidecar_folder(tmp_path, "polarquant"))
    assert ("sidecar-geometry", E) in found(folder)
    edit(folder / POLAR, {"n_params_quantized": 4 * (1536 * 32 + 3 * 32 * 32)})
    assert found(folder) == {("sidecar-method", W)}


def test_weights_are_identical_or_cast_or_different(tmp_path):
    source = add_weights(sidecar_folder(tmp_path, keep=[FUSED]))
    weighbridge.convert(source, tmp_path / "cast", to="turboquant", dtype="bfloat16")
    shutil.copytree(source, tmp_path / "other")
    weights = tmp_path / "other" / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-2] + np.float16(7).tobytes())
    for suffix in ("", FUSED):
        for path, fidelity in ((source, Fidelity.EXACT), (tmp_path / "cast", Fidelity.ROUNDED)):
            report = weighbridge.audit(path / suffix, against=source)
            assert report.passed
            assert {layer.fidelity for layer in report.check("sidecar-weights").layers} == {fidelity}
        assert statuses(tmp_path / "other" / suffix, against=source)["sidecar-weights"] == "failed"


def test_a_lone_sidecar_is_held_against_the_references_config(tmp_path):
    reference = add_weights(sidecar_folder(tmp_path))
    lone = shutil.move(reference / FUSED, tmp_path / FUSED)
    assert (
        statuses(lone, against=reference).items()
        >= {"sidecar-config": "passed", "sidecar-weights": "skipped"}.items()
    )
    edit(lone, {"n_kv_heads": 1})
    assert found(lone) == set() and found(lone, against=reference) == {("sidecar-geometry", E)}


def sha256(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def test_file_pins_are_recomputed(tmp_path):
    folder, tree = sidecar_folder(tmp_path, keep=[FUSED]), tmp_path / "kernels"
    tree.mkdir()
    assert found(folder, kernel_source=tree) == {("pin-source-missing", E)}
    (tree / "a.c").write_bytes(b"first\r\n")
    (tree / "b.h").write_bytes(b"second")
    for target in ("turbo3", "turbo4", "turbo3_tcq"):
        edit(
            folder / FUSED,
            {f"{SOURCES}.{target}": ["b.h", "a.c"], f"{PINS}.{target}": sha256(b"secondfirst\r\n")},
        )
    assert found(folder) == {("manifest-pin-unknown", W)}
    assert found(folder, kernel_source=tree) == set()
    assert statuses(folder, kernel_source=tree)["sidecar-pins"] == "passed"
    (tree / "a.c").write_bytes(b"changed")
    assert ("pin-mismatch", E) in found(folder, kernel_source=tree)
    with pytest.raises(WeighbridgeError, match="kernel-source"):
        found(folder, kernel_source=tree / "a.c")


def test_table_pins_cover_one_array_whatever_its_spacing(tmp_path):
    folder, tree = sidecar_folder(tmp_path, "era2-table-hashes", keep=[FUSED]), tmp_path / "kernels" / "moved"
    tree.mkdir(parents=True)
    arrays = {
        "turbo3": "static const float TBQ3_CODEBOOK[8] = { -1.0f, 1.0f, };",
        "turbo4": "const float TBQ4_CODEBOOK[16] = { 2.0f };",
        "turbo3_tcq": "const float ELIZA_TURBO3_TCQ_CODEBOOK[512] = { 3.0f };",
    }
    edit(folder / FUSED, {f"{PINS}.{target}": sha256(text.encode()) for target, text in arrays.items()})
    source = "int other;\n" + "\n".join(arrays.values()).replace(" ", "\n\t ")
    for name in ("tbq_block_ref.c", "turbo_kernels.c"):
        (tree / name).write_text(source)
    assert found(folder, kernel_source=tree.parent) == set()
    (tree / "tbq_block_ref.c").write_text(source.replace("2.0f", "2.5f"))
    assert ("pin-mismatch", E) in found(folder, kernel_source=tree.parent)


def test_a_bundle(tmp_path):
    bundle, model = tmp_path / "bundle", sidecar_folder(tmp_path, keep=[FUSED])
    (bundle / "quantization").mkdir(parents=True)
    sidecar = shutil.move(model / FUSED, bundle / "quantization" / FUSED)
    shutil.move(add_weights(model), bundle / "text")
    assert found(bundle) == set() and statuses(bundle)["sidecar-tensors"] == "passed"
    manifest = read(sidecar)["kernel_manifest"]
    release = {
        "method": "turboquant",
        "status": "release-sidecar",
        "contexts": ["32k"],
        "kernel_manifest": manifest,
    }
    (bundle / TURBOKV).write_text(json.dumps(release))
    assert found(bundle) == set()
    edit(bundle / TURBOKV, {"kernel_manifest.kernel_target": manifest["kernel_target"][::-1]})
    edit(sidecar, {"n_q_heads": 2})
    assert found(bundle) == {("manifest-targets", E), ("sidecar-geometry", E)}


def test_what_counts_as_a_sidecar_input(tmp_path):
    folder = sidecar_folder(tmp_path)
    renamed = shutil.copyfile(folder / FUSED, tmp_path / "copy.json")
    assert found(renamed) == {("sidecar-name", W)}
    assert is_sidecar_input(folder) and not is_sidecar_input(folder / "config.json")
    assert not any(map(is_sidecar_input, (add_weights(folder), tmp_path, "some-org/some-model")))


def test_polarquant_weights_are_not_expected_to_equal_their_source(tmp_path):
    folder = add_weights(sidecar_folder(tmp_path, "polarquant"))
    assert statuses(folder, against=folder)["sidecar-weights"] == "skipped"


def test_headers_only_reads_no_weights_beside_a_lone_sidecar(tmp_path):
    folder = add_weights(sidecar_folder(tmp_path, keep=[FUSED]))
    assert statuses(folder / FUSED, against=folder)["sidecar-weights"] == "passed"
    assert statuses(folder / FUSED, against=folder, headers_only=True)["sidecar-weights"] == "skipped"
