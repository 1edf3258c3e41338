"""The audit for transformers: its dry load, and a seeded sample of the sweep in tests/conformance."""

import json
import random
import resource

import pytest
import torch
import transformers

import weighbridge
from scripts.tiny_models import save_tiny_model
from tests.support import fixtures
from tests.support.edits import Edit
from tests.support.meta_models import needs_the_recorded_release
from tests.support.models import edit_config
from tests.support.transformers_trials import (
    CT,
    SCHEMES,
    architecture_trials,
    assert_agreement,
    config_edits,
    convert,
    edited_trial,
    real_run,
    trial,
)
from weighbridge.ir.checkpoint import Checkpoint, Origin
from weighbridge.ir.tensor import constant
from weighbridge.runtimes.stored import Stored
from weighbridge.runtimes.transformers import RUNTIME
from weighbridge.storage.containers.stored import StoredTensor
from weighbridge.storage.source import Source

STATUS = ("quantization_config", "quantization_status")
GROUP = ("quantization_config", "config_groups", "group_0")


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_tiny_model("llama", tmp_path_factory.mktemp("llama"), num_hidden_layers=1)


@pytest.fixture(scope="module")
def fp8(llama, tmp_path_factory):
    path = tmp_path_factory.mktemp("fp8") / "model"
    assert convert(llama, path, CT, "fp8")
    return path


def errors(path, **options):
    report = weighbridge.audit(path, **{"runtime": "transformers"} | options)
    return {finding.code: finding for finding in report.findings if finding.severity == "error"}


@needs_the_recorded_release
@pytest.mark.parametrize("model_type", ["falcon", "mamba2", "olmo_hybrid", "ctrl", "llava"])
def test_an_architecture_is_judged_as_the_real_load_ends(model_type, tmp_path):
    trials = architecture_trials(save_tiny_model(model_type, tmp_path / "source"), tmp_path)
    assert trials
    for each in trials.values():
        assert_agreement(each)


@pytest.mark.parametrize("scheme", random.Random(0).sample([s for s in SCHEMES if "a16" in s], 3))
def test_experts_in_a_scheme_are_judged_as_the_real_load_ends(scheme, tmp_path):
    source = save_tiny_model("mixtral", tmp_path / "source", num_hidden_layers=1, num_local_experts=2)
    assert convert(source, tmp_path / "out", CT, scheme)
    assert_agreement(trial(tmp_path / "out"))


def test_no_edit_of_the_config_passes_that_breaks_the_load(fp8):
    wanted, _ = real_run(fp8)
    for edit in random.Random(0).sample(list(config_edits(fp8)), 5):
        assert_agreement(edited_trial(fp8, edit, wanted), may_alarm=True)


@pytest.mark.parametrize(
    "edit",
    [
        Edit("config.json", STATUS, "frozen"),
        Edit("config.json", STATUS),
        Edit("config.json", (*GROUP, "format"), "dense"),
        Edit("config.json", (*GROUP, "targets"), ["LlamaMLP"]),
        Edit("config.json", ("quantization_config", "quant_method"), "compressed_tensors"),
    ],
    ids=str,
)
def test_a_config_that_loads_to_garbage_is_an_error_even_without_a_runtime(fp8, tmp_path, edit):
    edit.apply(folder := fixtures.writable_copy(fp8, tmp_path))
    assert "config-misread-by-loader" in errors(folder, runtime=None)
    assert weighbridge.convert(folder, tmp_path / "mended", runtime="transformers").fidelity == "exact"


def test_missing_unused_and_misshapen_tensors_are_named(llama, tmp_path):
    folder = fixtures.writable_copy(llama, tmp_path)
    edit_config(folder, attention_bias=True, intermediate_size=64)
    found = errors(folder)
    assert found["loader-keys-missing"].tensor.endswith("k_proj.bias")
    assert (found["loader-keys-misshapen"].expected, found["loader-keys-misshapen"].found) == (
        "[128, 64]",
        "[128, 256]",
    )
    edit_config(folder, attention_bias=False, intermediate_size=256, model_type="olmo", architectures=None)
    unused = [
        f
        for f in weighbridge.audit(folder, runtime="transformers").findings
        if f.code == "loader-keys-unused"
    ]
    assert "layernorm" in unused[0].tensor


def test_a_load_that_fails_only_at_the_first_forward_pass_is_found(llama, tmp_path):
    assert convert(llama, tmp_path / "out", CT, "nvfp4a16", dtype="float16")
    assert "first forward pass" in errors(tmp_path / "out")["loader-failed"].message


def test_the_dry_load_reads_no_values(fp8, monkeypatch):
    monkeypatch.delattr(StoredTensor, "read_rows")
    report = weighbridge.audit(fp8, runtime="transformers", headers_only=True)
    assert (
        report.passed
        and f"dry load in transformers {transformers.__version__}" in report.check("audit").summary
    )


@pytest.mark.parametrize("is_tied", [False, True])
def test_a_model_larger_than_memory_is_loaded_and_run(tmp_path, is_tied):
    sizes = {"hidden_size": 2**15, "intermediate_size": 2**20, "vocab_size": 2**20, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(**sizes, dtype="bfloat16", tie_word_embeddings=is_tied)
    with torch.device("meta"):
        state = transformers.LlamaForCausalLM(config).state_dict()
    tensors = {name: constant("BF16", tuple(value.shape), 0) for name, value in state.items()}
    lost = "model.layers.1.mlp.up_proj.weight"
    del tensors[lost]
    origin, settings = Origin("huge", tmp_path), json.loads(config.to_json_string())
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    stored = Stored(Source(origin, settings, tensors), Checkpoint("dense", origin, settings, {}, tensors))
    assert [(each.code, each.tensor) for each in RUNTIME.dry_load(stored).findings] == [
        ("loader-keys-missing", lost)
    ]
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 500_000


@pytest.mark.parametrize(("to", "model_type"), [("gptq", "llama"), (CT, "not_in_transformers")])
def test_where_it_cannot_be_tried_the_report_says_so(llama, tmp_path, to, model_type):
    assert convert(llama, tmp_path / "out", to, "w4a16-g32")
    edit_config(tmp_path / "out", model_type=model_type)
    report = weighbridge.audit(tmp_path / "out", runtime="transformers")
    assert "written rules only" in report.check("audit").summary
    assert "loader-untried" in {finding.code for finding in report.findings}


@pytest.mark.parametrize(
    ("model_type", "to", "scheme"), [("llama", "fp8", "fp8-block"), ("gpt_oss", "mxfp4", "mxfp4a16")]
)
def test_formats_with_hub_kernels_are_tried_without_them(model_type, to, scheme, tmp_path):
    source = save_tiny_model(model_type, tmp_path / "source", num_key_value_heads=4)
    assert convert(source, tmp_path / "out", to, scheme)
    report = weighbridge.audit(tmp_path / "out", runtime="transformers")
    assert report.passed and "dry load in" in report.check("audit").summary
