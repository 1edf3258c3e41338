"""`transformers_weights` names a file of the source, and transformers would look for it in the output."""

import shutil

import pytest
import torch
import transformers

import weighbridge
from tests.support.models import save_model
from tests.support.planting import edited_json

INDEX = "model.safetensors.index.json"


def naming(folder, name):
    with edited_json(folder) as config:
        config["transformers_weights"] = name
    return folder


def loaded(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder).state_dict()


@pytest.mark.parametrize(
    "name", ["model.safetensors", "own.safetensors", INDEX, "own.safetensors.index.json"]
)
def test_transformers_loads_the_output_however_it_is_sharded(tmp_path, name):
    source, output, usual = save_model(tmp_path / "whole"), tmp_path / "output", "model.safetensors"
    if is_sharded := name.endswith(".json"):
        weighbridge.convert(source, tmp_path / "sharded", "dense", max_shard_size="50kB")
        source, usual = tmp_path / "sharded", INDEX
    (source / usual).rename(source / name)
    naming(source, name)
    assert weighbridge.convert(source, output, "dense", max_shard_size="1GB" if is_sharded else "50kB").passed
    torch.testing.assert_close(loaded(output), loaded(source), rtol=0, atol=0)
    assert not list(output.glob("own.*"))
    report = weighbridge.verify(output, source, runtime="transformers")
    assert report.passed and not report.findings


@pytest.mark.parametrize("name", ["own.safetensors", "./own.safetensors", "consolidated.safetensors"])
def test_a_folder_with_two_models_is_refused(tmp_path, name):
    source = naming(save_model(tmp_path / "source"), name)
    shutil.copy(save_model(tmp_path / "other", seed=1) / "model.safetensors", source / name)
    with pytest.raises(weighbridge.RefusedError, match=f"sends transformers to {name.removeprefix('./')}"):
        weighbridge.convert(source, tmp_path / "output", "dense")
    (source / "model.safetensors").unlink()
    assert weighbridge.convert(source, tmp_path / "output", "dense").passed
    torch.testing.assert_close(loaded(tmp_path / "output"), loaded(tmp_path / "other"), rtol=0, atol=0)
