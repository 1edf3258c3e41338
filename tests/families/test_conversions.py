"""What a model's family changes about converting it."""

import json

import numpy as np
import pytest
import torch
import transformers

import weighbridge
from scripts.tiny_models import logits, save_tiny_model
from tests.support.models import save_model
from tests.support.planting import edited_json, edited_tensors, load_tensors, only
from weighbridge.inference.linear import PackedLinear
from weighbridge.ir.findings import RefusedError

SQUARE = "transformer.h.0.attn.c_proj"


def tensors_of(folder):
    return {name: np.float32(values) for name, values in load_tensors(folder / "model.safetensors").items()}


def relative_error(found, wanted):
    return np.linalg.norm(found - wanted) / np.linalg.norm(wanted)


def pack_as_gptqmodel(tensors, module):
    """Eight bits in groups of 32 inputs, from an `[inputs, outputs]` matrix. Returns what that decodes to."""
    values = np.float32(tensors.pop(f"{module}.weight"))
    inputs, outputs = values.shape
    scales = np.float16(np.abs(values).reshape(-1, 32, outputs).max(axis=1) / 127)
    steps = np.repeat(np.float32(scales), 32, axis=0)
    levels = np.round(values / steps).clip(-127, 127)
    tensors[f"{module}.qweight"] = np.ascontiguousarray(np.uint8(levels + 128).T).view(np.int32).T.copy()
    tensors[f"{module}.qzeros"] = np.full((inputs // 32, outputs), 127, np.uint8).view(np.int32)
    tensors[f"{module}.scales"] = scales
    return levels * steps


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    return save_tiny_model("gpt2", tmp_path_factory.mktemp("gpt2"), vocab_size=256, n_embd=256, n_layer=2)


@pytest.mark.parametrize("module", [SQUARE, "transformer.h.1.mlp.c_fc", "transformer.wte"])
def test_gptq_packs_a_conv1d_and_an_embedding_with_the_inputs_first(tmp_path, gpt2, module):
    """The vocabulary is as large as the model is wide, so that no shape gives the embedding away."""
    packed = tmp_path / "gptq"
    weighbridge.convert(gpt2, packed, "dense")
    with edited_tensors(packed) as tensors, edited_json(packed) as config:
        wanted = pack_as_gptqmodel(tensors, module)
        config["quantization_config"] = {"quant_method": "gptq", "bits": 8, "group_size": 32, "sym": True}
    weighbridge.convert(packed, tmp_path / "dense", "dense", dtype="float32")
    assert np.array_equal(tensors_of(tmp_path / "dense")[f"{module}.weight"], wanted)

    for ours, theirs in ((packed, gpt2), (tmp_path / "dense", packed)):
        assert weighbridge.verify(ours, against=theirs, checks=["audit", "weights"], allow_lossy=True).passed
    twin = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "dense")
    model = weighbridge.load_model(packed, dtype=torch.float32, device="cpu")
    tokens = torch.arange(24)[None]
    assert relative_error(model(tokens).logits.detach(), twin(tokens).logits.detach()) < 1e-4


def test_a_conv1d_that_was_dequantized_the_wrong_way_round_fails(tmp_path, gpt2):
    weighbridge.convert(gpt2, tmp_path / "gptq", "gptq", scheme="w8a16-g32")
    weighbridge.convert(tmp_path / "gptq", tmp_path / "dense", "dense")
    with edited_tensors(tmp_path / "dense") as tensors:
        tensors[f"{SQUARE}.weight"] = tensors[f"{SQUARE}.weight"].T.copy()
    report = weighbridge.verify(tmp_path / "dense", against=tmp_path / "gptq", checks=["weights"])
    assert only(report, "weight-differs").tensor == SQUARE


@pytest.mark.parametrize(("to", "calibrates"), [("gptq", False), ("awq", False), ("gptq", True)])
def test_conv1d_layers_are_quantized_along_their_inputs(tmp_path, to, calibrates):
    source, options = save_tiny_model("gpt2", tmp_path / "source", n_layer=1), {}
    if calibrates:
        (tmp_path / "text.txt").write_text(" ".join(f"t{index * 7 % 512}" for index in range(1024)))
        options = {"calibration": tmp_path / "text.txt"}
    report = weighbridge.convert(source, tmp_path / "out", to, scheme="w4a16-g32", **options)
    assert report.passed and "layer-uncalibrated" not in {finding.code for finding in report.findings}
    assert tensors_of(tmp_path / "out")["transformer.h.0.mlp.c_fc.scales"].shape == (128 // 32, 512)
    model = weighbridge.load_model(tmp_path / "out", dtype=torch.float32, device="cpu")
    assert isinstance(model.get_submodule(SQUARE), PackedLinear)
    original = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    assert relative_error(logits(model), logits(original)) < 0.2


def test_conv1d_layers_go_only_to_formats_from_which_a_loader_reads_them(tmp_path, gpt2):
    with pytest.raises(RefusedError, match="--to gptq"):
        weighbridge.convert(gpt2, tmp_path / "out", "compressed-tensors", scheme="w8a16-g32")
    weighbridge.convert(gpt2, tmp_path / "gptq", "gptq", scheme="w4a16-g32")
    with pytest.raises(RefusedError, match="other way round"):
        weighbridge.convert(tmp_path / "gptq", tmp_path / "out", "compressed-tensors")
    assert weighbridge.convert(tmp_path / "gptq", tmp_path / "awq", "awq").fidelity == "exact"


def test_conv1d_layers_that_have_changed_get_new_codes_like_the_old(tmp_path, gpt2):
    weighbridge.convert(gpt2, tmp_path / "gptq", "gptq", scheme="w8a16-g32")
    weighbridge.convert(tmp_path / "gptq", tmp_path / "tuned", "dense", dtype="float32")
    with edited_tensors(tmp_path / "tuned") as tensors:
        tensors[f"{SQUARE}.weight"] = wanted = np.roll(tensors[f"{SQUARE}.weight"], 1, axis=0)
    weighbridge.convert(tmp_path / "tuned", tmp_path / "out", like=tmp_path / "gptq")
    assert relative_error(weighbridge.open(tmp_path / "out").dequantize(SQUARE).T, wanted) < 0.05


def test_what_servers_build_only_dense_stays_dense(tmp_path):
    source = save_tiny_model("deepseek_v4", tmp_path / "source")
    with edited_tensors(source) as tensors:
        for name in ("eh_proj", "shared_head.head"):
            tensors[f"model.layers.4.{name}.weight"] = tensors["head.weight"].copy()
    weighbridge.convert(source, tmp_path / "out", "compressed-tensors", scheme="w8a16-g32")
    leaves = {".".join(module.split(".")[-2:]) for module in weighbridge.open(tmp_path / "out").weights}
    assert "attn.wkv" in leaves
    assert not leaves & {
        "compressor.wkv",
        "compressor.wgate",
        "indexer.weights_proj",
        "4.eh_proj",
        "shared_head.head",
    }
    weighbridge.convert(
        source, tmp_path / "forced", "compressed-tensors", scheme="w8a16-g32", include="eh_proj"
    )
    assert list(weighbridge.open(tmp_path / "forced").weights) == ["model.layers.4.eh_proj"]


@pytest.mark.parametrize("path", ["llm_config", "language_config", "thinker_config.text_config"])
def test_a_nested_quantization_config_is_read_and_removed(tmp_path, path):
    weighbridge.convert(save_model(tmp_path / "source"), tmp_path / "awq", "awq", scheme="w4a16-g32")
    nested = json.loads((tmp_path / "awq" / "config.json").read_text())
    for key in reversed(path.split(".")):
        nested = {key: nested}
    (tmp_path / "awq" / "config.json").write_text(json.dumps({"model_type": "wrapper", **nested}))
    assert weighbridge.convert(tmp_path / "awq", tmp_path / "dense", "dense").passed
    assert "quant" not in (tmp_path / "dense" / "config.json").read_text()


@pytest.mark.parametrize(
    ("model_type", "target"),
    [
        ("mixtral", r"re:model\.layers\.\d+\.mlp\.experts\.\d+\.(gate|up|down)_proj$"),
        ("deepseek_v4", r"re:model\.layers\.\d+\.self_attn\.o_b_proj$"),
        ("nemotron_h", r"re:model\.layers\.\d+\.mixer\.in_proj$"),
    ],
)
def test_targets_in_the_names_that_transformers_has_in_memory(tmp_path, model_type, target):
    source, stored = (
        save_tiny_model(model_type, tmp_path / "source"),
        r"\.w[123]$" if "exp" in target else "wo_b|in_proj",
    )
    weighbridge.convert(source, tmp_path / "ct", "compressed-tensors", scheme="w8a16-g32", include=stored)
    modules = weighbridge.open(tmp_path / "ct").weights.keys()
    with edited_json(tmp_path / "ct") as config:
        config["quantization_config"]["config_groups"]["group_0"]["targets"] = [target]
    assert weighbridge.open(tmp_path / "ct").weights.keys() == modules
