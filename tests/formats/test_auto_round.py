import numpy as np
import pytest

import weighbridge
from tests.support.adapters import (
    assert_same_weights,
    edit_json,
    edit_tensors,
    fault_code,
    open_headers,
    relative_error,
)
from tests.support.checkpoints import codes_of
from tests.support.fixtures import fixture, writable_copy
from weighbridge.ir.scheme import NVFP4_ACTIVATIONS

MIXED, PLAIN = "vendor/auto-round-gptq-mixed", "vendor/auto-round-plain-w3-asym"
GATE, DOWN = "model.layers.0.mlp.gate_proj", "model.layers.0.mlp.down_proj"


def edited(name, tmp_path, **changes):
    folder = writable_copy(name, tmp_path)
    for file in ("config.json", "quantization_config.json"):
        edit_json(folder / file, **changes)
    return folder


def conflicts(checkpoint):
    return {(note.tensor, note.severity) for note in checkpoint.notes if note.code == "config-conflict"}


def test_each_module_has_its_own_bits_in_the_headers_alone(monkeypatch):
    weights = open_headers(fixture(MIXED), monkeypatch).weights
    assert [str(weights[module].scheme) for module in (GATE, DOWN)] == ["int2-g32", "int8-g64"]


def test_two_exports_of_one_model_agree():
    """One is NVFP4, and the other has a last group of 32 or 64 columns after groups of 96."""
    floats, integers = (
        weighbridge.open(fixture(f"variants/auto-round-{n}")) for n in ("nvfp4", "short-group")
    )
    assert floats.weights[DOWN].scheme.activations == NVFP4_ACTIVATIONS
    for module in floats.weights:
        assert relative_error(floats.dequantize(module), integers.dequantize(module)) < 0.15


def test_the_tensors_decide_where_extra_config_is_lost(tmp_path):
    checkpoint = weighbridge.open(edited(MIXED, tmp_path, extra_config=None))
    assert_same_weights(checkpoint, weighbridge.open(fixture(MIXED)))
    assert {(GATE, "error"), (DOWN, "error"), ("model.layers.0.self_attn.o_proj", "warning")} <= conflicts(
        checkpoint
    )


def test_a_routers_pattern_that_also_matches_a_gate_is_only_a_warning(tmp_path):
    checkpoint = weighbridge.open(edited(PLAIN, tmp_path, extra_config={r".*mlp\.gate.*": {"bits": 16}}))
    assert_same_weights(checkpoint, weighbridge.open(fixture(PLAIN)))
    assert conflicts(checkpoint) == {(GATE, "warning")}


@pytest.mark.parametrize("packing", [None, "auto", "auto_round:gptq", "auto_round:auto_gptq:exllamav2"])
def test_other_names_of_the_usual_packing(tmp_path, packing):
    folder = edited(MIXED, tmp_path, packing_format=packing)
    assert_same_weights(weighbridge.open(folder), weighbridge.open(fixture(MIXED)))


def test_symmetric_zero_points_show_a_wrong_packing(tmp_path):
    assert fault_code(edited(MIXED, tmp_path, packing_format="auto_round")) == "gptq-version-mismatch"


def test_one_is_added_to_each_field_without_a_carry(tmp_path):
    folder = edited(MIXED, tmp_path, sym=False)
    edit_tensors(folder, lambda tensors: tensors[f"{GATE}.qzeros"][0, :1].fill_(0b0111))
    checkpoint = weighbridge.open(folder)
    np.testing.assert_array_equal(checkpoint.weights[GATE].zeros.read_floats()[:3, 0], [4, 2, 1])
    assert "zero-point-wrapped" in {note.code for note in checkpoint.notes}


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"packing_format": "mlx"}, "mlx"),
        ({"packing_format": "auto_round:fp8_static"}, "fp8_static"),
        ({"packing_format": "auto_round:llm_compressor_nvfp4_e5m3"}, "e5m3"),
        ({"rotation_config": {"hadamard_type": "random"}}, "rotation_config"),
        ({"extra_config": {GATE: {"rotation_config": {"block_size": 32}}}}, "rotation_config"),
        ({"act_bits": 8}, "act_bits"),
        ({"data_type": "mx_int"}, "mx_int"),
    ],
)
def test_what_is_not_read_is_refused_by_name(tmp_path, changes, named):
    with pytest.raises(weighbridge.UnsupportedError, match=named):
        weighbridge.audit(edited(PLAIN, tmp_path, **changes))


def test_vllm_does_not_read_the_plain_packing():
    assert weighbridge.audit(fixture("vendor/auto-round-awq-asym"), runtime="vllm").passed
    assert not weighbridge.audit(fixture(PLAIN), runtime="vllm").passed


def test_awqs_packing_cannot_deny_its_zero_points(tmp_path):
    assert fault_code(edited("vendor/auto-round-awq-asym", tmp_path, sym=True)) == "zero-point-invalid"


def test_transformers_quantizes_only_the_blocks_that_the_config_names(tmp_path):
    assert weighbridge.audit(fixture(PLAIN), runtime="transformers").passed
    folder = edited(PLAIN, tmp_path, block_name_to_quantize="model.blocks")
    assert codes_of(weighbridge.audit(folder, runtime="transformers")) == {"quantized-layer-ignored"}
