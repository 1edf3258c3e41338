import json
import pickle
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

import weighbridge
from tests.support.checkpoints import dense_llama, save_weights
from tests.support.fixtures import base_of, checkpoints, find, fixture, writable_copy
from tests.support.planting import codes_of, edited_json, edited_tensors, only, remove, save_tensors
from tests.support.weights import random_weight
from weighbridge.execution.runner import Threads
from weighbridge.formats.registry import read_checkpoint
from weighbridge.ir.findings import WeighbridgeError
from weighbridge.ir.scheme import Scheme, integer
from weighbridge.storage.source import open_source
from weighbridge.verifiers.audit.audit import audit, audit_checks
from weighbridge.verifiers.job import Job

LEGACY = "humming/legacy_checkpoint/humming"
W4 = "compressed-tensors/w4a16-asym-g32"
SYMMETRIC = "humming/legacy_checkpoint/source"
MOE = "compressed-tensors/moe-w4a16"
FP8 = "compressed-tensors/fp8-static-kv"
DOWN = "model.layers.1.mlp.down_proj"
CLEAN = [path for path in checkpoints() if path.name != "humming"]


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    """A package names its base by a Hub id, which no test may follow."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


@pytest.mark.parametrize("path", CLEAN, ids=lambda path: path.name)
def test_no_clean_fixture_gets_an_error(path):
    bases = find(f"{path.parent.name}/base")
    for headers_only in (False, True):
        assert not codes_of(audit(path, base=base_of(path), headers_only=headers_only))
        for base in bases:
            assert not codes_of(audit(path, base=base_of(path), against=base, headers_only=headers_only))


@pytest.mark.parametrize(
    "to",
    [
        "compressed-tensors",
        "humming",
        "gptq",
        "awq",
        "modelopt",
        "nvfp4",
        "rotorquant",
        "turboquant",
        "dense",
    ],
)
@pytest.mark.parametrize("name", [SYMMETRIC, MOE])
def test_nothing_that_we_write_gets_an_error(tmp_path, name, to):
    output = tmp_path / ("out.pt" if to == "rotorquant" else "out")
    model_id = "acme/base" if to == "rotorquant" else None
    weighbridge.convert(fixture(name), output, to=to, allow_lossy=True, model_id=model_id, verify=False)
    base = fixture(name) if model_id else None
    assert not codes_of(audit(output, against=fixture(name), base=base))


def test_a_package_whose_base_is_out_of_reach_is_still_audited(tmp_path):
    package = tmp_path / "model.pt"
    weighbridge.convert(
        fixture(W4), package, to="rotorquant", allow_lossy=True, model_id="acme/base", verify=False
    )
    report = audit(package)
    assert (report.passed, "acme/base" in only(report, "base-unreachable").found) == (True, True)


def test_the_legacy_humming_config_is_unloadable_and_the_named_command_repairs_it(cli, tmp_path):
    code, out, _ = cli("audit", fixture(LEGACY))
    assert code == 1
    assert "cannot run on Humming 0.1.14 or later" in out
    command = only(audit(fixture(LEGACY)), "humming-legacy-config").fix.split("`")[1].split()
    places = {"SRC": fixture(LEGACY), "DST": tmp_path / "repaired"}
    assert cli(*(places.get(word, word) for word in command[1:]))[0] == 0
    for runtime in ("humming", "vllm", "sglang"):
        assert cli("audit", places["DST"], "--runtime", runtime)[0] == 0


@pytest.mark.parametrize(
    ("name", "prefix", "code", "place"),
    [
        (W4, "model.layers.1.", "layer-missing", "model.layers.1"),
        (W4, DOWN, "module-missing", DOWN),
        (W4, "model.layers.0.input_layernorm", "module-missing", "model.layers.0.input_layernorm"),
        (W4, "lm_head", "module-missing", "lm_head"),
        (W4, "model.embed_tokens", "module-missing", "model.embed_tokens"),
        (W4, "model.norm", "module-missing", "model.norm"),
        (MOE, "model.layers.1.mlp.experts.3.", "expert-missing", "model.layers.1.mlp.experts.3"),
        (MOE, "model.layers.1.mlp.experts.", "module-missing", "model.layers.1.mlp.experts"),
        (MOE, "model.layers.1.mlp.gate.", "module-missing", "model.layers.1.mlp.gate"),
        (MOE, "model.layers.0.mlp.experts.0.up", "module-missing", "model.layers.0.mlp.experts.0.up_proj"),
    ],
)
def test_a_missing_part_of_the_model(tmp_path, name, prefix, code, place):
    folder = writable_copy(name, tmp_path)
    with edited_tensors(folder) as tensors:
        remove(tensors, prefix)
    report = audit(folder, headers_only=True)
    assert (codes_of(report), only(report, code).tensor) == ({code}, place)


def test_an_unknown_architecture_is_held_against_its_own_layers(tmp_path):
    folder = writable_copy(W4, tmp_path)
    with edited_tensors(folder) as tensors, edited_json(folder) as config:
        remove(tensors, DOWN)
        config["model_type"] = "novel"
    assert (only(audit(folder), "module-missing").tensor, audit(folder).passed) == (DOWN, True)


@pytest.mark.parametrize(
    ("name", "setting", "code"),
    [
        (W4, {"num_hidden_layers": 1}, "layer-unexpected"),
        (W4, {"num_hidden_layers": 10**15}, "layer-missing"),
        (W4, {"vocab_size": 65}, "shape-mismatch"),
        (W4, {"num_key_value_heads": 1}, "shape-mismatch"),
        (W4, {"intermediate_size": 512}, "shape-mismatch"),
        (MOE, {"moe_intermediate_size": 32}, "shape-mismatch"),
        (MOE, {"num_local_experts": 3}, "layer-unexpected"),
        (MOE, {"num_local_experts": 10**15}, "expert-missing"),
    ],
)
def test_a_config_that_describes_another_model(tmp_path, name, setting, code):
    folder = writable_copy(name, tmp_path)
    with edited_json(folder) as config:
        config |= setting
    assert code in codes_of(audit(folder))


@pytest.mark.parametrize(
    ("name", "tensor", "where", "value", "code", "severity"),
    [
        (W4, "model.embed_tokens.weight", (-1, -1), np.nan, "value-not-finite", "error"),
        (W4, "model.norm.weight", 5, -np.inf, "value-not-finite", "error"),
        (FP8, f"{DOWN}.weight", (77, 3), np.nan, "value-not-finite", "error"),
        (FP8, "model.layers.0.self_attn.k_scale", 0, 0, "scale-not-positive", "error"),
        (FP8, f"{DOWN}.weight_scale", 0, 0, "scale-zero", "error"),
        (W4, f"{DOWN}.weight_scale", (3, 1), 1e-40, "scale-zero", "warning"),
        (W4, f"{DOWN}.weight_scale", (3, 1), 1e9, "magnitude-implausible", "warning"),
        (SYMMETRIC, f"{DOWN}.weight_packed", ..., 0, "tensor-blank", "error"),
        (W4, "lm_head.weight", ..., 0, "tensor-blank", "warning"),
        ("compressed-tensors/nvfp4-w4a4", f"{DOWN}.weight_scale", (0, 0), -1, "scale-negative", "warning"),
        ("gptq-awq/gptq-w4-g32-asym-descact", f"{DOWN}.g_idx", 9, 99, "group-index-invalid", "error"),
        ("gptq-awq/gptq-w4-g32-asym-descact", f"{DOWN}.g_idx", slice(40), 0, "group-index-invalid", "error"),
    ],
)
def test_a_bad_value(tmp_path, name, tensor, where, value, code, severity):
    folder = writable_copy(name, tmp_path)
    with edited_tensors(folder) as tensors:
        tensors[tensor][where] = value
    report = audit(folder)
    assert (only(report, code).severity, report.passed) == (severity, severity != "error")
    assert audit(folder, headers_only=True).passed


def test_no_place_in_a_large_tensor_escapes_the_scan(tmp_path):
    rng = np.random.default_rng(0)
    stack = np.ones((2, 2100, 4096), ml_dtypes.bfloat16)
    for position in (0, rng.integers(stack.size), stack.size - 1):
        stack.reshape(-1)[position] = np.nan
        save_tensors(tmp_path / "one.safetensors", {"experts.up_proj": stack, "mask": np.full(3, -np.inf)})
        stack.reshape(-1)[position] = 1
        assert only(audit(tmp_path / "one.safetensors"), "value-not-finite").count == 1


def test_a_hole_in_a_download_is_found(tmp_path):
    rng = np.random.default_rng(0)
    config = json.loads((fixture(SYMMETRIC) / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": config["quantization_config"]}))
    packed = rng.integers(1, 2**31, (3000, 512), np.int32)
    packed[1300:2324] = 0
    parts = {"packed": packed, "scale": rng.random((3000, 32), np.float32), "shape": np.array([3000, 4096])}
    save_tensors(tmp_path / "model.safetensors", {f"up.weight_{part}": data for part, data in parts.items()})
    assert codes_of(audit(tmp_path)) == {"tensor-blank"}


@pytest.mark.parametrize("config", ["{", '{"quantization_config": {"quant_method": "gptq", "bits": "four"}}'])
def test_a_damaged_config_hides_no_damaged_value_or_file(tmp_path, config):
    folder = writable_copy(W4, tmp_path)
    (folder / "config.json").write_text(config)
    (folder / "tokenizer.json").write_text("version https://git-lfs.github.com/spec/v1\n")
    with edited_tensors(folder) as tensors:
        tensors[f"{DOWN}.weight_scale"][0] = np.inf
    own = "json-invalid" if config == "{" else "config-invalid"
    assert codes_of(audit(folder)) == {own, "lfs-pointer", "scale-not-finite"}


def test_files_that_loaders_trip_over(tmp_path):
    folder = writable_copy(W4, tmp_path)
    with edited_json(folder) as config:
        config["auto_map"] = {"AutoModel": "modeling_x.Model", "AutoConfig": "org/name--config.Config"}
    (folder / "config.json").write_text((folder / "config.json").read_text(), encoding="utf-8-sig")
    assert codes_of(audit(folder), "warning") == {"config-unreadable-by-loader", "code-file-missing"}
    (folder / "tokenizer.json").write_text('{"model": "' + "x" * (2 << 20))
    (folder / "tokenizer.model").symlink_to("nowhere")
    assert codes_of(audit(folder)) == {"json-invalid", "file-missing"}
    (folder / "config.json").unlink()
    assert "config-missing" in codes_of(audit(folder))


def test_what_changed_since_the_reference(tmp_path):
    folder = writable_copy(W4, tmp_path)
    with edited_tensors(folder) as tensors, edited_json(folder) as config:
        tensors["model.norm.weight"][7] = 3
        tensors["lm_head.weight"] = tensors["lm_head.weight"].astype(np.float32)
        tensors["extra"] = np.ones(1)
        config["rms_norm_eps"] = 0.1
    report = audit(folder, against=fixture(W4))
    places = {finding.code: (finding.tensor, finding.count) for finding in report.findings}
    assert places["tensor-changed"] == ("model.norm.weight", 1)
    assert (places["tensor-added"], places["config-changed"]) == (("extra", 1), ("rms_norm_eps", 1))
    assert (report.passed, report.reference.format) == (True, "compressed-tensors")


def test_targets_that_loaders_rank_differently(tmp_path):
    folder = writable_copy(W4, tmp_path)
    with edited_json(folder) as config:
        groups = config["quantization_config"]["config_groups"]
        wide = {"targets": ["re:model.*down_proj"], "weights": {"num_bits": 8, "strategy": "channel"}}
        config["quantization_config"]["config_groups"] = {
            "a": wide,
            "b": groups["group_0"] | {"targets": ["re:.*proj"]},
        }
    assert codes_of(audit(folder, runtime="vllm")) == {"targets-overlap"}
    assert audit(folder, runtime="transformers").passed


@pytest.mark.parametrize(
    ("name", "runtime", "code", "release"),
    [
        (
            "compressed-tensors/transform-hadamard-w4a16",
            "transformers",
            "transform-ignored-by-loader",
            "5.27.1",
        ),
        ("compressed-tensors/w3a16-padded", "vllm", "layout-outdated", "vLLM 0.35.0"),
        ("compressed-tensors/w3a16-padded", "sglang", "loader-limit", "SGLang 1.0.1"),
        ("nvfp4/modelopt-nvfp4", "transformers", "format-unsupported", "5.27.1"),
        ("gptq-awq/gptq-w4-g32-asym-descact", "vllm", "loader-limit", "vLLM 0.35.0"),
    ],
)
def test_a_runtime_adds_what_it_needs_and_names_its_release(name, runtime, code, release):
    finding = only(audit(fixture(name), runtime=runtime), code)
    assert finding.severity == "error"
    assert release in finding.message


@pytest.mark.parametrize(
    ("name", "scheme", "refused_by"),
    [
        (MOE, "w4a16-g32", set()),
        (MOE, "nvfp4a16", {"transformers"}),
        (MOE, "fp8a16", {"vllm"}),
        (W4, "fp8a16", set()),
    ],
)
def test_loaders_run_fewer_schemes_in_experts(tmp_path, name, scheme, refused_by):
    weighbridge.convert(fixture(name), tmp_path / "out", "compressed-tensors", scheme=scheme, verify=False)
    for runtime in ("transformers", "vllm"):
        expected = {"loader-limit"} if runtime in refused_by else set()
        assert codes_of(audit(tmp_path / "out", runtime=runtime)) == expected


@pytest.mark.parametrize("setting", [{"desc_act": True}, {"sym": False}])
def test_vllm_refuses_gptq_settings_that_change_nothing(tmp_path, setting):
    weighbridge.convert(fixture(SYMMETRIC), tmp_path / "out", "gptq", allow_lossy=True)
    assert audit(tmp_path / "out", runtime="vllm").passed
    with edited_json(tmp_path / "out") as config:
        config["quantization_config"] |= setting
    for headers_only in (False, True):
        assert codes_of(audit(tmp_path / "out", runtime="vllm", headers_only=headers_only)) == {
            "loader-limit"
        }
    assert audit(tmp_path / "out", runtime="transformers").passed


def test_a_draft_model_has_only_some_parts_of_its_type(tmp_path):
    folder = writable_copy(MOE, tmp_path)
    with edited_json(folder) as config:
        config |= {"architectures": ["LlamaForCausalLMEagle3"], "num_hidden_layers": 3}
    assert not codes_of(audit(folder))


def test_ten_thousand_alike_fold_into_one(tmp_path):
    save_tensors(tmp_path / "x.safetensors", {f"{n}.bias": np.full(1, np.nan) for n in range(10_000)})
    (finding,) = audit(tmp_path / "x.safetensors").findings
    assert (finding.count, len(finding.examples)) == (10_000, 8)


def test_random_damage_is_never_a_crash(tmp_path):
    rng = np.random.default_rng(0)
    folder = writable_copy(MOE, tmp_path)
    config = json.loads((folder / "config.json").read_text())
    junk = [None, -1, 0, 1.5, "x", [], {}, True, [[]], 10**30]
    for key in config.keys() - {"quantization_config"} | {"text_config", "auto_map", "layer_types"}:
        (folder / "config.json").write_text(json.dumps(config | {key: junk[rng.integers(len(junk))]}))
        assert audit(folder, against=fixture(MOE), tensor_parallel=2, headers_only=True).check("audit")


def test_tasks_can_be_sent_to_other_processes():
    class Pickling(Threads):
        def map(self, function, tasks):
            return super().map(*pickle.loads(pickle.dumps((function, list(tasks)))))

    source = open_source(fixture(FP8), faults=[])
    assert audit_checks(Job(source, read_checkpoint(source), runner=Pickling()))[0].check.status == "passed"


def test_sidecars_are_audited_alone_and_beside_a_model(tmp_path):
    folder = writable_copy(W4, tmp_path)
    (folder / "turboquant.json").write_text('{"method": "turboquant"}')
    for path in (folder, folder / "turboquant.json"):
        assert "sidecar-field-missing" in codes_of(audit(path))


def test_exit_codes(cli, tmp_path):
    assert cli("audit", fixture(W4))[0] == 0
    assert cli("audit", tmp_path)[0] == 1
    for arguments in (
        [tmp_path / "absent"],
        [fixture(W4), "--runtime", "no-such-runtime"],
        [fixture(W4), "--report", "x.pdf"],
    ):
        code, out, err = cli("audit", *arguments)
        assert (code, out, err[:6]) == (2, "", "error:")
    with pytest.raises(WeighbridgeError, match="at least 1"):
        audit(fixture(W4), tensor_parallel=0)


def test_an_audit_loads_neither_torch_nor_numba():
    script = "import sys, weighbridge as w; assert w.audit(sys.argv[1]).passed; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script, fixture(FP8)], text=True).split()
    assert not {"torch", "numba", "huggingface_hub"} & set(loaded)


@pytest.mark.parametrize(("to", "key"), [("gptq", "desc_act"), ("gptq", "sym"), ("awq", "zero_point")])
def test_vllm_needs_keys_that_other_readers_have_defaults_for(tmp_path, to, key):
    weighbridge.convert(dense_llama(tmp_path / "dense", layers=1), tmp_path / "out", to, scheme="w4a16-g64")
    with edited_json(tmp_path / "out") as config:
        del config["quantization_config"][key]
    assert audit(tmp_path / "out").passed
    assert only(audit(tmp_path / "out", runtime="vllm"), "loader-limit").tensor == key


def test_transformers_cannot_load_gptq_with_dynamic_rules(tmp_path):
    weights = [
        random_weight(
            Scheme(integer(bits), 1, 64, "F16"), (64, 128), name=f"model.layers.{bits}.mlp.down_proj"
        )
        for bits in (4, 8)
    ]
    folder = save_weights(tmp_path / "mixed", "gptq", weights)
    assert "loader-limit" in codes_of(audit(folder, runtime="transformers"))
    assert "loader-limit" not in codes_of(audit(folder, runtime="vllm"))
