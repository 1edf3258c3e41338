"""Against files that the library wrote, and against the library reading ours."""

import json

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from transformers import AutoModelForCausalLM

import weighbridge
from tests.support.checkpoints import (
    DOWN,
    W4,
    dense_llama,
    largest_change,
    save_tensors,
    save_weights,
    stored_bytes,
)
from tests.support.fixtures import find, fixture, writable_copy
from tests.support.weights import random_weight
from weighbridge.ir.reference import decode_stored
from weighbridge.ir.tensor import InMemory
from weighbridge.kernels.decode import load_band
from weighbridge.storage.source import open_source

TOKENS = torch.arange(3, 19)[None]


def load(path, **options):
    model, loading = AutoModelForCausalLM.from_pretrained(path, output_loading_info=True, **options)
    assert not loading["missing_keys"] and not loading["unexpected_keys"]
    with torch.no_grad():
        return model, model(TOKENS).logits.float()


@pytest.mark.parametrize(
    "path", find("compressed-tensors/*.expected.safetensors"), ids=lambda path: path.name
)
def test_a_fixture_decodes_to_the_librarys_values(path):
    model = weighbridge.open(fixture(f"compressed-tensors/{path.name.removesuffix('.expected.safetensors')}"))
    for name, expected in load_file(path).items():
        weight = model.weights[name.removesuffix(".weight")]
        np.testing.assert_array_equal(load_band(weight, 0, len(expected)).decode(0, len(expected)), expected)
        # The library rounds scale / global to float32 first, and the reference decoder does not.
        np.testing.assert_allclose(decode_stored(weight, 0, len(expected)), expected, rtol=2**-23, atol=0)


@pytest.mark.parametrize(
    "name", ["w4a16-asym-g32", "nvfp4-w4a4", "fp8-static-kv", "moe-w4a16", "mxfp8", "w8a8-int-channel"]
)
def test_rewriting_changes_neither_the_tensors_nor_the_logits(tmp_path, name):
    source = fixture(f"compressed-tensors/{name}")
    assert weighbridge.convert(source, tmp_path / "out", "compressed-tensors", exact=True).passed
    assert stored_bytes(tmp_path / "out") == stored_bytes(source)
    assert torch.equal(load(tmp_path / "out")[1], load(source)[1])


@pytest.mark.parametrize(
    "scheme", ["w2a16-g32", "w3a16-g64-asym", "w5a16-g32", "w8a16-channel", "fp8a16", "nvfp4a16", "mxfp4a16"]
)
def test_the_library_reads_the_weights_that_we_meant(tmp_path, scheme):
    weighbridge.convert(
        dense_llama(tmp_path / "dense", layers=1), tmp_path / "out", "compressed-tensors", scheme=scheme
    )
    theirs = load(tmp_path / "out")[0].get_submodule(DOWN).weight.detach().double().numpy()
    np.testing.assert_allclose(
        theirs, weighbridge.open(tmp_path / "out").dequantize(DOWN), rtol=2**-8, atol=0
    )


def test_an_old_packing_is_upgraded_to_what_the_library_loads_now(tmp_path):
    source = fixture("compressed-tensors/w3a16-padded")
    weighbridge.convert(source, tmp_path / "new", "compressed-tensors", exact=True)
    weighbridge.convert(source, tmp_path / "dense", "dense")
    assert torch.equal(load(tmp_path / "new")[1], load(tmp_path / "dense")[1])


def test_a_folded_transform_gives_what_the_library_computes_with_it(tmp_path):
    source = fixture("compressed-tensors/transform-hadamard-w4a16")
    matrix = next(
        t for name, t in open_source(source).tensors.items() if name.endswith("_input.weight")
    ).read()
    weight = weighbridge.open(source).weights[DOWN]
    inputs = np.random.default_rng(0).normal(size=(3, weight.shape[1]))
    rotated = (inputs.reshape(-1, len(matrix)) @ matrix / len(matrix) ** 0.5).reshape(inputs.shape)
    weighbridge.convert(source, tmp_path / "dense", "dense", dtype="float32")
    folded = load(tmp_path / "dense")[0].get_submodule(DOWN).weight.detach().numpy()
    np.testing.assert_allclose(
        inputs @ folded.T, rotated @ decode_stored(weight, 0, weight.shape[0]).T, atol=1e-5
    )


@pytest.mark.parametrize("place", ["compression_config", "text_config"])
def test_legacy_and_nested_config_keys_are_read(tmp_path, place):
    source = fixture("compressed-tensors/w4a16-asym-g32")
    moved = writable_copy(source, tmp_path)
    config = json.loads((moved / "config.json").read_text())
    settings = config.pop("quantization_config")
    config[place] = {"quantization_config": settings} if place == "text_config" else settings
    (moved / "config.json").write_text(json.dumps(config))
    assert largest_change(weighbridge.open(moved), weighbridge.open(source)) == 0


def test_a_quantized_embedding_is_kept_or_written_dense(tmp_path):
    weights = [random_weight(W4, (64, 128), name=name) for name in ("model.embed_tokens", DOWN)]
    source = save_weights(tmp_path / "in", "compressed-tensors", weights)
    assert list(weighbridge.open(source).weights) == ["model.embed_tokens", DOWN]
    report = weighbridge.convert(source, tmp_path / "out", "humming")
    assert report.fidelity == "rounded" and "left-dense" in {finding.code for finding in report.findings}
    assert "model.embed_tokens.weight" in weighbridge.open(tmp_path / "out").tensors


def test_stacked_experts_are_read_one_by_one(tmp_path):
    source = fixture("compressed-tensors/moe-w4a16")
    opened = open_source(source)
    tensors = {name: tensor for name, tensor in opened.tensors.items() if ".experts." not in name}
    for bank in {name.partition(".experts.")[0] for name in opened.tensors if ".experts." in name}:
        for part in ("weight_packed", "weight_scale", "weight_shape"):
            for stacked, leaves in (("down_proj", ["down_proj"]), ("gate_up_proj", ["gate_proj", "up_proj"])):
                groups = [
                    [opened.tensors[f"{bank}.experts.{e}.{leaf}.{part}"] for leaf in leaves] for e in range(4)
                ]
                values = np.stack([np.concatenate([tensor.read() for tensor in group]) for group in groups])
                tensors[f"{bank}.experts.{stacked}.{part}"] = InMemory(groups[0][0].dtype, values)
    found = weighbridge.open(save_tensors(tmp_path / "stacked", tensors, opened.config))
    assert largest_change(found, weighbridge.open(source)) == 0
