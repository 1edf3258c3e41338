import json
from dataclasses import replace

import pytest
import torch

import weighbridge
from tests.support.adapters import (
    K_PROJ,
    assert_decodes_as_expected,
    assert_same_bytes,
    assert_same_weights,
    checkpoint_of,
    edit_settings,
    edit_tensors,
    fault_code,
    note_codes,
    objection,
    open_headers,
    remove_section,
    stored_tensors,
    write,
)
from tests.support.fixtures import fixture, writable_copy
from tests.support.weights import random_weight
from weighbridge.ir.scheme import WHOLE, Scheme, integer
from weighbridge.ir.tensor import constant

ACT, DOWN = "model.layers.0.mlp.act.scales", "model.layers.0.mlp.down_proj"
NAME = "gptq-awq/awq-gemm-w4-g128"
W4 = Scheme(integer(4), 1, 32, "F16", "int")


@pytest.fixture
def folder(tmp_path):
    return writable_copy(NAME, tmp_path)


def test_fixture_decodes_as_autoawq_does(monkeypatch):
    checkpoint = weighbridge.open(fixture(NAME))
    assert_decodes_as_expected(fixture(NAME), checkpoint, exactly=True)
    assert not checkpoint.notes
    assert (
        open_headers(fixture(NAME), monkeypatch).weights[K_PROJ].scheme == checkpoint.weights[K_PROJ].scheme
    )


@pytest.mark.parametrize("other", ["compressed-tensors", "gptq", "humming"])
def test_trip_through_another_format_returns_the_same_bytes(other, tmp_path):
    weighbridge.convert(fixture(NAME), tmp_path / "other", to=other)
    weighbridge.convert(tmp_path / "other", tmp_path / "back", to="awq")
    assert_same_bytes(stored_tensors(tmp_path / "back"), stored_tensors(fixture(NAME)))
    found, wanted = (
        json.loads((path / "config.json").read_text()) for path in (tmp_path / "back", fixture(NAME))
    )
    assert found["quantization_config"] == wanted["quantization_config"]


@pytest.mark.parametrize("zero", [None, "int"])
@pytest.mark.parametrize(("width", "shape"), [(32, (40, 96)), (WHOLE, (8, 20)), (16, (1024, 1040))])
def test_random_weights_return(zero, width, shape, tmp_path):
    scheme = replace(W4, zero=zero, cell_columns=width)
    source = checkpoint_of(random_weight(scheme, shape, name=K_PROJ))
    write("awq", source, tmp_path / "out")
    result = weighbridge.open(tmp_path / "out")
    assert result.weights[K_PROJ].scheme == scheme
    assert_same_weights(result, source)


def test_transformers_skips_exactly_the_dense_layers(tmp_path):
    from transformers import AwqConfig
    from transformers.quantizers.quantizers_utils import should_convert_module

    quantized, dense = "model.layers.10.mlp.down_proj", "model.layers.1.mlp.down_proj"
    tensors = {f"{dense}.weight": constant("BF16", (8, 32), 1)}
    output = write(
        "awq", checkpoint_of(random_weight(W4, (8, 32), name=quantized), tensors=tensors), tmp_path / "out"
    )
    config = AwqConfig.from_dict(output.config["quantization_config"])
    assert (config.bits, config.group_size, config.format) == (4, 32, "gemm")
    assert should_convert_module(quantized, config.modules_to_not_convert)
    assert not should_convert_module(dense, config.modules_to_not_convert)


def test_two_group_sizes_are_refused(tmp_path):
    weights = [
        random_weight(replace(W4, cell_columns=width), (8, 64), name=f"m{width}") for width in (32, 64)
    ]
    with pytest.raises(weighbridge.RefusedError, match="one group size"):
        write("awq", checkpoint_of(*weights), tmp_path / "out")


def test_early_settings_in_their_own_file(folder):
    remove_section(folder)
    settings = {"zero_point": True, "q_group_size": 128, "w_bit": 4, "version": "GEMM"}
    (folder / "quant_config.json").write_text(json.dumps(settings))
    assert_same_weights(weighbridge.open(folder), weighbridge.open(fixture(NAME)))


@pytest.mark.parametrize("changes", [{"version": "gemv"}, {"bits": 8}, {"backend": "llm-awq"}])
def test_other_layouts_are_refused_by_name(folder, changes):
    edit_settings(folder, **changes)
    with pytest.raises(weighbridge.UnsupportedError, match=str(*changes.values())):
        weighbridge.open(folder)


@pytest.mark.parametrize(
    ("changes", "code"),
    [
        ({"group_size": 64}, "tensor-shape"),
        ({"group_size": 96}, "tensor-shape"),
        ({"group_size": None}, "config-invalid"),
        ({"zero_point": False}, "zero-point-invalid"),
    ],
)
def test_config_contradicts_the_tensors(folder, changes, code):
    edit_settings(folder, **changes)
    assert fault_code(folder) == code


def test_quantized_layer_that_the_config_skips(folder):
    edit_settings(folder, modules_to_not_convert=["k_proj"])
    assert note_codes(weighbridge.open(folder)) == {"quantized-layer-ignored"}


@pytest.mark.parametrize(
    ("changes", "site", "reason"),
    [
        ({"element": integer(3)}, {}, "4-bit"),
        ({"reordered": True}, {}, "g_idx"),
        ({}, {"rows": 12}, "8 rows"),
        ({}, {"columns": 80}, "do not divide"),
    ],
)
def test_objections(changes, site, reason):
    assert reason in objection("awq", replace(W4, **changes), **site)


def with_divisors(folder, divisors, name=ACT):
    edit_tensors(folder, lambda tensors: tensors.update({name: divisors.half()}))
    return folder


def test_an_activation_s_divisors_go_into_the_next_linear(folder, tmp_path, monkeypatch):
    plain = torch.tensor(weighbridge.open(folder).dequantize(DOWN))
    divisors = torch.linspace(0.3, 3, plain.shape[1]).half()
    with_divisors(folder, divisors)
    assert weighbridge.convert(folder, tmp_path / "dense", "dense", dtype="float32").passed
    written = stored_tensors(tmp_path / "dense")
    assert ACT not in written
    torch.testing.assert_close(written[f"{DOWN}.weight"], (plain / divisors.double()).float())
    assert weighbridge.verify(folder, against=tmp_path / "dense").passed
    assert not open_headers(folder, monkeypatch).notes
    with pytest.raises(weighbridge.RefusedError, match=f"{DOWN}: gptq cannot hold a diagonal"):
        weighbridge.convert(folder, tmp_path / "gptq", "gptq")
    for to in ("gptq", "awq"):
        report = weighbridge.convert(folder, tmp_path / to, to, allow_lossy=True)
        lossy = [layer.module for layer in report.check("weights").layers if layer.fidelity == "lossy"]
        assert report.passed and lossy == [DOWN]


def test_divisors_of_one_change_nothing_and_others_need_a_linear(folder):
    ones = torch.ones(weighbridge.open(folder).weights[DOWN].shape[1])
    checkpoint = weighbridge.open(with_divisors(folder, ones))
    assert ACT in checkpoint.left_out and checkpoint.weights[DOWN].input_transform is None
    assert fault_code(with_divisors(folder, 0 * ones)) == "value-not-finite"
    assert fault_code(with_divisors(folder, ones[1:])) == "tensor-shape"
    with_divisors(folder, ones)
    with pytest.raises(weighbridge.UnsupportedError, match="divides an activation"):
        weighbridge.open(with_divisors(folder, 2 * ones, "model.act.scales"))


def test_a_model_in_which_transformers_wants_divisors_gets_a_warning(tmp_path):
    source = checkpoint_of(random_weight(W4, (8, 32), name=DOWN), config={"model_type": "starcoder2"})
    write("awq", source, tmp_path / "out")
    assert "activation scales" in str(weighbridge.audit(tmp_path / "out", runtime="transformers").findings)
