import json
import re
from dataclasses import replace

import numpy as np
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
    open_alone,
    open_headers,
    remove_section,
    stored_tensors,
    write,
)
from tests.support.fixtures import find, writable_copy
from tests.support.weights import bit_stream, random_weight
from weighbridge.ir.scheme import FP8, WHOLE, Scheme, integer
from weighbridge.ir.tensor import InMemory, constant

FIXTURES = [path.parent for path in find("gptq-awq/gptq-*/config.json")]
W4 = Scheme(integer(4), 1, 32, "F16")


@pytest.fixture
def reordered(tmp_path):
    return writable_copy("gptq-awq/gptq-w4-g32-asym-descact", tmp_path)


def written(folder, scheme=W4):
    write("gptq", checkpoint_of(random_weight(scheme, (64, 128), name=K_PROJ)), folder / "gptq")
    return folder / "gptq"


@pytest.mark.parametrize("path", FIXTURES, ids=lambda path: path.name)
def test_fixture_decodes_as_gptqmodel_does(path, monkeypatch):
    checkpoint = weighbridge.open(path)
    assert_decodes_as_expected(path, checkpoint, exactly=True)
    assert not checkpoint.notes
    assert "quantize_config.json" not in checkpoint.side_files
    assert open_headers(path, monkeypatch).weights[K_PROJ].scheme == checkpoint.weights[K_PROJ].scheme


@pytest.mark.parametrize(
    "path", [path for path in FIXTURES if "descact" not in path.name], ids=lambda path: path.name
)
@pytest.mark.parametrize("other", ["compressed-tensors", "humming"])
def test_trip_through_another_format_returns_the_same_bytes(path, other, tmp_path):
    weighbridge.convert(path, tmp_path / "other", to=other)
    weighbridge.convert(tmp_path / "other", tmp_path / "back", to="gptq")
    assert_same_bytes(stored_tensors(tmp_path / "back"), stored_tensors(path))


def test_reordered_columns_keep_their_bytes_and_zero_points_move_to_version_2(reordered, tmp_path):
    write("gptq", weighbridge.open(reordered), tmp_path / "back")
    wanted = stored_tensors(reordered)
    wanted |= {name: words + 0x11111111 for name, words in wanted.items() if name.endswith("qzeros")}
    assert_same_bytes(stored_tensors(tmp_path / "back"), wanted)


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize("zero", [None, "int"])
@pytest.mark.parametrize(("width", "is_reordered"), [(WHOLE, False), (64, False), (32, True)])
def test_random_weights_return(bits, zero, width, is_reordered, tmp_path):
    scheme = Scheme(integer(bits), 1, width, "BF16", zero, reordered=is_reordered)
    source = checkpoint_of(random_weight(scheme, (96, 160), seed=bits, name=K_PROJ))
    write("gptq", source, tmp_path / "out")
    result = weighbridge.open(tmp_path / "out")
    assert result.weights[K_PROJ].scheme == scheme
    assert_same_weights(result, source)


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_version_1_zero_points_of_0_borrow_from_their_neighbour(bits, tmp_path):
    zeros = np.random.default_rng(bits).integers(0, 3, (64, 4))
    weight = random_weight(replace(W4, element=integer(bits), zero="int"), (64, 128), name=K_PROJ)
    source = checkpoint_of(replace(weight, zeros=InMemory("U8", zeros)))
    write("gptq", source, tmp_path / "out")
    if bits == 3:
        words = bit_stream((zeros.T - 1) % 8, 3, 24).view(np.uint32)
    else:
        ones = {2: 0x55555555, 4: 0x11111111, 8: 0x01010101}[bits]
        words = bit_stream(zeros.T, bits, 8 * bits).view(np.uint32) - np.uint32(ones)
    stored = {f"{K_PROJ}.qzeros": torch.from_numpy(words.view(np.int32))}
    edit_tensors(tmp_path / "out", lambda tensors: tensors.update(stored))
    edit_settings(tmp_path / "out", checkpoint_format=None, format=None)
    assert_same_weights(weighbridge.open(tmp_path / "out"), source)


def test_mixed_schemes_become_dynamic_rules_that_also_match_fused_names(tmp_path):
    schemes = {1: replace(W4, element=integer(8), cell_columns=WHOLE), 10: W4, 11: W4}
    weights = [
        random_weight(scheme, (32, 64), name=f"model.layers.{layer}.mlp.{leaf}")
        for layer, scheme in schemes.items()
        for leaf in ("gate_proj", "up_proj")
    ]
    dense = {"model.layers.2.mlp.up_proj.weight": constant("BF16", (32, 64), 1)}
    source = checkpoint_of(*weights, tensors=dense)
    output = write("gptq", source, tmp_path / "out")
    rules = output.config["quantization_config"]["dynamic"]

    def rule(layer):
        name = f"model.layers.{layer}.mlp.gate_up_proj"
        return next(((key[0], rules[key].get("bits")) for key in rules if re.match(key[2:], name)), None)

    assert [rule(1), rule(2), rule(10)] == [("+", 8), ("-", None), None]
    assert "`dynamic`" in str(weighbridge.audit(tmp_path / "out", runtime="transformers").findings)
    assert_same_weights(weighbridge.open(tmp_path / "out"), source)


def test_transformers_accepts_the_config(tmp_path):
    from transformers import GPTQConfig

    section = json.loads((written(tmp_path, replace(W4, zero="int")) / "config.json").read_text())
    config = GPTQConfig.from_dict(section["quantization_config"])
    assert (config.bits, config.group_size, config.sym, config.format) == (4, 32, False, "gptq_v2")


def test_settings_only_in_the_companion_file(reordered):
    wanted = weighbridge.open(reordered)
    remove_section(reordered)
    assert_same_weights(weighbridge.open(reordered), wanted)


def test_wrong_version_label_on_symmetric_weights(tmp_path):
    folder = written(tmp_path)
    edit_settings(folder, checkpoint_format="gptq_v2", format="gptq_v2")
    assert fault_code(folder) == "gptq-version-mismatch"


def test_the_two_configs_disagree_on_the_version(reordered):
    edit_json(reordered / "config.json", checkpoint_format="gptq_v2", format="gptq_v2")
    assert fault_code(reordered) == "config-conflict"


@pytest.mark.parametrize(
    ("changes", "code"),
    [
        ({"sym": True}, "zero-point-invalid"),
        ({"bits": 8}, "tensor-shape"),
        ({"group_size": 64}, "tensor-shape"),
        ({"group_size": 0}, "config-invalid"),
        ({"bits": None}, "config-invalid"),
        ({"dynamic": {"+:(": {"bits": 4}}}, "config-invalid"),
        ({"dynamic": {".*k_proj": {"bits": 2}}}, "tensor-shape"),
    ],
)
def test_config_contradicts_the_tensors(reordered, changes, code):
    edit_settings(reordered, **changes)
    assert fault_code(reordered) == code


@pytest.mark.parametrize(
    ("changes", "code"),
    [
        ({"desc_act": False}, "gptq-order-undeclared"),
        ({"dynamic": {"-:.*k_proj": {}}}, "quantized-layer-ignored"),
    ],
)
def test_config_that_loaders_would_misread(reordered, changes, code):
    edit_settings(reordered, **changes)
    assert note_codes(weighbridge.open(reordered)) == {code}


@pytest.mark.parametrize(
    "changes", [{"checkpoint_format": "marlin", "format": None}, {"bits": 5}, {"pack_dtype": "int16"}]
)
def test_other_layouts_are_refused_by_name(reordered, changes):
    edit_settings(reordered, **changes)
    with pytest.raises(weighbridge.UnsupportedError, match=str(next(iter(changes.values())))):
        weighbridge.open(reordered)


def test_missing_g_idx_is_assumed_only_without_desc_act(reordered, tmp_path):
    for folder in (reordered, plain := written(tmp_path)):
        edit_tensors(folder, lambda tensors: tensors.pop(f"{K_PROJ}.g_idx"))
    assert weighbridge.open(plain).weights[K_PROJ].scheme == W4
    assert fault_code(reordered) == "tensor-missing"


def test_damage_is_collected_and_the_other_modules_are_read(reordered):
    edit_tensors(reordered, lambda tensors: tensors[f"{K_PROJ}.g_idx"].fill_(4))
    checkpoint = open_alone(reordered, faults := [])
    assert [fault.code for fault in faults] == ["group-index-invalid"]
    assert len(checkpoint.weights) == 13


@pytest.mark.parametrize(
    ("changes", "site", "reason"),
    [
        ({"element": integer(5)}, {}, "2, 3, 4 or 8"),
        ({"element": FP8}, {}, "integers"),
        ({"element": integer(3)}, {"rows": 48}, "48 rows"),
        ({"cell_rows": 64}, {}, "each group or row"),
        ({"zero": "float"}, {}, "whole zero points"),
        ({"global_scale": "tensor"}, {}, "global scale"),
        ({"scale_dtype": "F32"}, {}, "float16"),
        ({"scale_dtype": "BF16"}, {"dtype": "F16"}, "float16"),
    ],
)
def test_objections(changes, site, reason):
    assert reason in objection("gptq", replace(W4, **changes), **site)
