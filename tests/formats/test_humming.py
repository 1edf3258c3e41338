"""Against matrices that Humming itself quantized, and GSQ's legacy checkpoint."""

import json
import re
from contextlib import nullcontext

import numpy as np
import pytest
from safetensors import safe_open

import weighbridge
from tests.support.checkpoints import (
    DOWN,
    W4,
    largest_change,
    save_tensors,
    save_weights,
    schemes_of,
    stored_bytes,
)
from tests.support.fixtures import base_of, checkpoints, find, fixture, humming_objection
from tests.support.weights import random_weight
from weighbridge.ir.scheme import Scheme, integer
from weighbridge.ir.tensor import InMemory
from weighbridge.kernels.decode import Decoded
from weighbridge.storage.containers.safetensors import read_header

MATRICES = find("humming/tensors/*.safetensors")
EXPERTS = "model.layers.0.mlp.experts"


def wrapped(path, folder):
    """The matrix as a checkpoint, and the expected values of its modules."""
    with safe_open(path, "numpy") as file:
        metadata, expected = file.metadata(), file.get_tensor("expected.dequant")
    module = f"{EXPERTS}.down_proj" if expected.ndim == 3 else DOWN
    tensors = {
        f"{module}.{name}": t for name, t in read_header(path).items() if not name.startswith("expected")
    }
    settings = {"quant_method": "humming", **json.loads(metadata["config"])}
    save_tensors(folder, tensors, {"dtype": metadata["model_dtype"], "quantization_config": settings})
    return (
        {f"{EXPERTS}.{e}.down_proj": values for e, values in enumerate(expected)}
        if expected.ndim == 3
        else {DOWN: expected}
    )


@pytest.mark.parametrize("path", MATRICES, ids=lambda path: path.stem)
def test_a_golden_matrix_decodes_and_is_written_back_as_it_was(tmp_path, path):
    expected = wrapped(path, tmp_path / "in")
    model = weighbridge.open(tmp_path / "in")
    for module, values in expected.items():
        np.testing.assert_array_equal(model.dequantize(module).astype(np.float32), values)
        np.testing.assert_allclose(
            Decoded(model.weights[module]).read(), values, atol=1e-6 * np.abs(values).max()
        )
    assert weighbridge.convert(
        tmp_path / "in", tmp_path / "out", "humming", exact=True, keep_bits=True
    ).passed
    if len(expected) == 1:
        assert stored_bytes(tmp_path / "out") == stored_bytes(tmp_path / "in")


@pytest.mark.parametrize("path", MATRICES, ids=lambda path: path.stem)
def test_a_golden_matrix_goes_to_compressed_tensors_unless_its_zero_points_are_fractions(tmp_path, path):
    wrapped(path, tmp_path / "in")
    if "fpzp" in path.stem:
        with pytest.raises(weighbridge.RefusedError, match="whole zero points"):
            weighbridge.convert(tmp_path / "in", tmp_path / "out", "compressed-tensors")
        return
    report = weighbridge.convert(tmp_path / "in", tmp_path / "out", "compressed-tensors")
    change = largest_change(weighbridge.open(tmp_path / "out"), weighbridge.open(tmp_path / "in"))
    assert report.passed and change <= report.check("plan").figures["bound"] + 1e-12


def test_a_legacy_checkpoint_is_repaired(tmp_path):
    legacy, source = (fixture(f"humming/legacy_checkpoint/{name}") for name in ("humming", "source"))
    assert largest_change(weighbridge.open(legacy), weighbridge.open(source)) == 0
    assert weighbridge.convert(legacy, tmp_path / "repaired", "humming", exact=True).passed
    weighbridge.convert(source, tmp_path / "direct", "humming")
    assert stored_bytes(tmp_path / "repaired") == stored_bytes(tmp_path / "direct")
    assert set(schemes_of(tmp_path / "repaired").values()) == {"int4-g128", "int2-g128"}
    assert weighbridge.open(tmp_path / "repaired").notes == []


def test_the_config_follows_the_rules_of_hummings_loaders(tmp_path):
    narrow = Scheme(integer(2), 1, 64, "BF16")
    weights = [
        random_weight(narrow if layer == 1 else W4, (64, 128), name=f"model.layers.{layer}.mlp.{part}_proj")
        for layer in (0, 1, 10)
        for part in ("gate", "up")
    ]
    router = {"model.layers.0.mlp.gate.weight": InMemory("BF16", np.ones((4, 128)))}
    weighbridge.convert(
        save_weights(tmp_path / "in", "compressed-tensors", weights, router), tmp_path / "out", "humming"
    )
    config = json.loads((tmp_path / "out" / "config.json").read_text())
    settings = config["quantization_config"]
    assert config["torch_dtype"] == "bfloat16" and settings["weight_dtype"] == "uint4"
    for section in (settings, *settings["dynamic"].values()):
        assert not section.keys() & {"dtype", "group_size", "scale_dtype", "config_groups"}

    def matched(patterns, prefix):
        names = [f"model.layers.{n}.mlp.{leaf}" for n in (0, 1, 10) for leaf in ("gate_proj", "gate_up_proj")]
        names += ["model.layers.0.mlp.gate", "lm_head"]
        assert all(pattern.startswith(prefix) for pattern in patterns)
        return {name for name in names if any(re.match(pattern[len(prefix) :], name) for pattern in patterns)}

    assert matched(settings["dynamic"], "+:") == {
        "model.layers.1.mlp.gate_proj",
        "model.layers.1.mlp.gate_up_proj",
    }
    assert matched(settings["ignore"], "re:") == {"model.layers.0.mlp.gate", "lm_head"}


@pytest.mark.parametrize(
    ("model_type", "stored", "served"),
    [
        ("qwen2_5_vl", "model.layers.{}.mlp.up_proj", "language_model.model.layers.{}.mlp.gate_up_proj"),
        ("internlm2", "model.layers.{}.feed_forward.w1", "model.layers.{}.feed_forward.gate_up_proj"),
    ],
)
def test_a_rule_matches_the_name_that_vllm_gives_the_layer(tmp_path, model_type, stored, served):
    weights = [
        random_weight(W4, (64, 128), name=stored.format(layer), code_range=(6, 10) if layer == 1 else None)
        for layer in range(3)
    ]
    path = save_weights(tmp_path / "in", "compressed-tensors", weights) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"model_type": model_type}))
    weighbridge.convert(path.parent, tmp_path / "out", "humming")
    rules = json.loads((tmp_path / "out" / "config.json").read_text())["quantization_config"]["dynamic"]
    assert [n for n in range(3) if any(re.match(rule[2:], served.format(n)) for rule in rules)] == [1]


def test_a_short_group_size_key_is_named_as_legacy(tmp_path):
    path = save_weights(tmp_path, "humming", [random_weight(W4, (64, 128), name=DOWN)]) / "config.json"
    config = json.loads(path.read_text())
    settings = config["quantization_config"]
    settings["group_size"] = settings.pop("weight_scale_group_size")
    path.write_text(json.dumps(config))
    assert [note.code for note in weighbridge.open(tmp_path).notes] == ["humming-legacy-config"]


def test_rules_for_experts_are_folded(tmp_path):
    weights = [
        random_weight(
            W4,
            (8, 64),
            name=f"model.layers.{layer}.mlp.experts.{expert}.up_proj",
            code_range=(6, 10) if layer % 3 else None,
        )
        for layer in range(6)
        for expert in range(40)
    ]
    weighbridge.convert(
        save_weights(tmp_path / "in", "compressed-tensors", weights), tmp_path / "out", "humming"
    )
    assert (tmp_path / "out" / "config.json").stat().st_size < 2000
    assert set(schemes_of(tmp_path / "out").values()) == {"int2-g64", "int4-g64"}


@pytest.mark.parametrize("path", checkpoints(), ids=lambda path: f"{path.parent.name}/{path.name}")
def test_a_fixture_is_refused_only_for_its_known_reason(tmp_path, path):
    reason = humming_objection(path)
    with pytest.raises(weighbridge.RefusedError, match=reason) if reason else nullcontext():
        assert weighbridge.convert(path, tmp_path / "out", "humming", base=base_of(path), dry_run=True)
