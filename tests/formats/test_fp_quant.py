import pytest
import torch

import weighbridge
from tests.support.adapters import (
    K_PROJ,
    assert_decodes_as_expected,
    edit_settings,
    edit_tensors,
    fault_code,
    note_codes,
    open_headers,
    relative_error,
)
from tests.support.fixtures import find, writable_copy
from weighbridge.ir.reference import decode_stored

FIXTURES = [path.parent for path in find("nvfp4/fpquant-*/config.json")]


@pytest.fixture
def folder(tmp_path):
    return writable_copy("nvfp4/fpquant-nvfp4-hadamard", tmp_path)


@pytest.mark.parametrize("path", FIXTURES, ids=lambda path: path.name)
def test_fixture_decodes_to_its_expected_values(path, monkeypatch):
    checkpoint = weighbridge.open(path)
    assert_decodes_as_expected(path, checkpoint)
    assert checkpoint.weights[K_PROJ].scheme.input_transform.name == path.name.split("-")[2].replace(
        "perb", "per-b"
    )
    assert not checkpoint.notes
    assert open_headers(path, monkeypatch).weights.keys() == checkpoint.weights.keys()


@pytest.mark.parametrize("is_pseudoquantized", [False, True])
def test_the_stored_matrix_multiplies_the_activations(folder, is_pseudoquantized):
    stored = torch.from_numpy(decode_stored(weighbridge.open(folder).weights[K_PROJ], 0, 64))
    matrix, inputs = torch.randn(32, 32).bfloat16(), torch.randn(3, 128).double()

    def change(tensors):
        tensors[f"{K_PROJ}.forward_hadamard_matrix"] = matrix
        if is_pseudoquantized:
            del tensors[f"{K_PROJ}.qweight"], tensors[f"{K_PROJ}.scales"]
            tensors[f"{K_PROJ}.dqweight"] = stored.float()

    edit_tensors(folder, change)
    edit_settings(folder, pseudoquantization=is_pseudoquantized)
    checkpoint = weighbridge.open(folder)
    wanted = (inputs.reshape(-1, 32) @ matrix.double()).reshape(3, 128) @ stored.T
    assert relative_error(inputs.numpy() @ checkpoint.dequantize(K_PROJ).T, wanted.numpy()) < 1e-6
    assert (K_PROJ in checkpoint.altered) == (f"{K_PROJ}.weight" in checkpoint.derived) == is_pseudoquantized


def test_quest_activations_are_reported(folder):
    edit_settings(folder, forward_method="quest")
    assert note_codes(weighbridge.open(folder)) == {"activations-altered"}


def test_master_weights_are_refused(folder):
    edit_settings(folder, store_master_weights=True)
    with pytest.raises(weighbridge.UnsupportedError, match="master weights"):
        weighbridge.open(folder)


@pytest.mark.parametrize("changes", [{"forward_dtype": "mxfp4"}, {"hadamard_group_size": 16}])
def test_config_contradicts_the_tensors(folder, changes):
    edit_settings(folder, **changes)
    assert fault_code(folder) == "tensor-shape"


@pytest.mark.parametrize("part", ["forward_hadamard_matrix", "weight_global_scale", "act_global_scale"])
def test_missing_tensor_is_never_guessed(folder, part):
    edit_tensors(folder, lambda tensors: tensors.pop(f"{K_PROJ}.{part}"))
    assert fault_code(folder) == "tensor-missing"


def test_it_is_not_a_target(folder, tmp_path):
    with pytest.raises(weighbridge.WeighbridgeError, match="read but not written"):
        weighbridge.convert(folder, tmp_path / "out", to="fp-quant")
