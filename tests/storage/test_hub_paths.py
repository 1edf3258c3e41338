"""A subfolder or a file of a repository means what it does in a local copy. The Hub is on 127.0.0.1."""

import json
import shutil

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file

import weighbridge
from tests.support.checkpoints import dense_llama, stored_bytes
from tests.support.range_hub import COMMIT, REPOSITORY, serving

FOLDERS = ["variants/b", "variants/b/", "variants/b/config.json", "variants/b/model.safetensors"]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    root = dense_llama(tmp_path / "repository", layers=1)
    inner = shutil.copytree(dense_llama(tmp_path / "b", layers=2), root / "variants" / "b")
    shutil.copytree(inner, root / "lone")
    (root / "lone" / "model.safetensors").rename(root / "lone" / "my weights.safetensors")
    torch.save(load_file(inner / "model.safetensors"), root / "lone" / "state.pt")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
    with serving(root, monkeypatch) as server:
        yield server


@pytest.mark.parametrize("path", [*FOLDERS, "lone/my weights.safetensors"])
def test_a_path_in_a_repository_serves_in_every_command(cli, tmp_path, hub, monkeypatch, path):
    name, local, report = f"{REPOSITORY}/{path}@main", hub.folder / path, tmp_path / "report.json"
    remote, wanted = (json.loads(cli("inspect", place, "--json")[1]) for place in (name, local))
    assert (remote["parameters"], remote["hub_commit"]) == (wanted["parameters"], COMMIT)
    remote, wanted = (weighbridge.audit(place, headers_only=True) for place in (name, local))
    assert remote.passed and remote.checks == wanted.checks
    assert weighbridge.convert(name, tmp_path / "out", "dense", stream=True).passed
    assert stored_bytes(tmp_path / "out") == stored_bytes(tmp_path / "b")
    assert not list((tmp_path / "cache").rglob("*.safetensors"))
    assert weighbridge.verify(name, tmp_path / "out", report=report).fidelity == "exact"
    assert weighbridge.gate(report, name).passed and weighbridge.gate(report, local).passed
    assert {asked.partition("/")[0] for asked in hub.asked_for} == {path.partition("/")[0]}
    assert "lone/state.pt" not in hub.asked_for
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert weighbridge.verify(tmp_path / "out", against=name).fidelity == "exact"


def test_a_torch_file_takes_its_base_from_a_subfolder(tmp_path, hub):
    base = f"{REPOSITORY}/variants/b"
    assert weighbridge.convert(f"{REPOSITORY}/lone/state.pt", tmp_path / "out", "dense", base=base).passed
    assert stored_bytes(tmp_path / "out") == stored_bytes(tmp_path / "b")
    assert weighbridge.open(base).origin.hub_id == base


@pytest.mark.parametrize("path", ["variants/c", "variant", "absent.gguf", "variants/../lone"])
def test_a_path_that_the_repository_lacks_is_named(hub, path):
    with pytest.raises(weighbridge.WeighbridgeError, match="no such file or folder"):
        weighbridge.open(f"{REPOSITORY}/{path}")
    assert not hub.asked_for
