"""`inspect`: bits a weight, and what is still dense."""

import json

import pytest

import weighbridge
from tests.support.checkpoints import dense_llama, stored_bytes


def test_bits_count_scales_and_the_large_dense_tensors_are_named(cli, tmp_path):
    dense, w4 = dense_llama(tmp_path / "dense"), tmp_path / "w4"
    weighbridge.convert(dense, w4, "compressed-tensors", scheme="w4a16-g64", exclude="down_proj")
    summary = weighbridge.inspect(w4)
    assert summary == json.loads(cli("inspect", w4, "--json")[1])
    stored = sum(len(entry["data"]) for entry in stored_bytes(w4).values())
    assert summary["bits_per_weight"] == pytest.approx(
        8 * stored / weighbridge.inspect(dense)["parameters"], abs=1e-3
    )
    assert summary["bits_per_quantized_weight"] == pytest.approx(4 + 16 / 64, abs=0.01)
    largest, *others = summary["large_dense_tensors"]
    assert (largest["name"], largest["tensors"], largest["bytes"]) == (
        "model.layers.*.mlp.down_proj.weight",
        2,
        2 * 128 * 256 * 2,
    )
    assert {each["name"] for each in others} == {"lm_head.weight", "model.embed_tokens.weight"}
    assert all(part in cli("inspect", w4)[1] for part in ("bits a weight", "(4.26 in", "mlp.down_proj"))
    assert (
        weighbridge.inspect(dense)["bits_per_weight"],
        weighbridge.inspect(dense)["bits_per_quantized_weight"],
    ) == (16, None)
