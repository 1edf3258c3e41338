"""Variants that have no fixture: the library makes them here, and transformers loads what we write."""

import json

import pytest
import torch
from compressed_tensors.entrypoints.convert import MoEExpertPacker, convert_checkpoint
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.quant_scheme import PRESET_SCHEMES
from transformers import AutoModelForCausalLM

import weighbridge
from tests.support.checkpoints import largest_change
from tests.support.library import group, logits, save_quantized, tiny_model
from weighbridge.formats.common.settings import Settings
from weighbridge.formats.compressed_tensors.arguments import parse_group, preset
from weighbridge.ir.findings import UnsupportedError

CT = "compressed-tensors"
W4 = {"weights": group()}
FP8_HEADS = {"num_bits": 8, "type": "float", "strategy": "attn_head"}
STATIC_INT8 = {"num_bits": 8, "strategy": "tensor"}


def load(path):
    model, loading = AutoModelForCausalLM.from_pretrained(path, output_loading_info=True)
    assert not loading["missing_keys"]
    return logits(model)


def converted(source, to, **options):
    destination = source.with_name(f"{source.name}-{to}")
    report = weighbridge.convert(source, destination, to, **options)
    assert report.passed
    return destination, " ".join(finding.message for finding in report.findings)


def settings_of(path):
    return json.loads((path / "config.json").read_text())["quantization_config"]


def transform(kind, side, targets=("Linear",), inverse=False, **options):
    where = {"targets": list(targets), "ignore": ["lm_head"]}
    online = where | {"location": side, "inverse": inverse}
    folded = where | {"location": f"weight_{side}", "inverse": not inverse}
    return {"type": kind, "apply": [online, folded], **options}


@pytest.mark.parametrize(
    ("groups", "options"),
    [
        ({"weights": group(num_bits=1)}, {}),
        ({"weights": group(num_bits=5, symmetric=False)}, {}),
        ({"weights": group(num_bits=7, group_size=None, strategy="block", block_structure=[64, 32])}, {}),
        ({"MXFP6A16": ["Linear"]}, {}),
        ({"W4A16_ASYM": ["Linear"]}, {"compress": False}),
        ({"NVFP4A16": ["Linear"]}, {"compress": False}),
    ],
    ids=["1-bit", "5-bit", "7-bit", "mxfp6", "uncompressed", "uncompressed-nvfp4"],
)
def test_a_variant_keeps_its_logits_as_dense_and_rewritten(tmp_path, groups, options):
    expected = save_quantized(tmp_path / "in", tiny_model(dtype=torch.bfloat16), groups, **options)
    for to in ("dense", CT):
        assert torch.equal(load(converted(tmp_path / "in", to)[0]), expected)


@pytest.mark.parametrize(
    ("groups", "options"),
    [
        (W4, {"kv_cache_scheme": FP8_HEADS}),
        (W4 | {"queries": {"targets": ["LlamaAttention"], "input_activations": FP8_HEADS}}, {}),
        (
            {"w": group(["re:.*mlp.*proj"]), "a": {"targets": ["Linear"], "input_activations": STATIC_INT8}},
            {},
        ),
        (W4 | {"inputs": {"targets": ["re:.*o_proj"], "input_activations": STATIC_INT8}}, {}),
    ],
    ids=["kv-heads", "attention", "inputs-by-class", "inputs-by-pattern"],
)
def test_quantization_without_weights_is_carried(tmp_path, groups, options):
    expected = save_quantized(tmp_path / "in", tiny_model(), groups, **options)
    assert torch.equal(load(converted(tmp_path / "in", CT)[0]), expected)


@pytest.mark.parametrize("name", sorted(name for name in PRESET_SCHEMES if not name.startswith("LUTB")))
def test_a_preset_means_what_the_library_says(name):
    spelled_out = preset_name_to_scheme(name, ["Linear"]).model_dump()
    assert preset(name) == parse_group(Settings(spelled_out, "config.json", name))


@pytest.mark.parametrize(
    "transforms",
    [
        {"u": transform("random-hadamard", "output", inverse=True), "v": transform("hadamard", "input")},
        {
            "u": transform("hadamard", "input", head_dim=32, randomize=True),
            "v": transform("random-hadamard", "input", head_dim=64),
        },
        {"u": transform("random-matrix", "output", head_dim=2, inverse=True)},
        {"u": transform("random-hadamard", "output", ["Embedding"], head_dim=32)},
    ],
    ids=["both-sides", "two-in-turn", "random-matrix", "embedding"],
)
def test_transforms_fold_into_what_the_library_computes(tmp_path, transforms):
    groups, ignore = {"weights": group(["Linear", "Embedding"])}, ["lm_head", "re:.*o_proj"]
    model = tiny_model(attention_bias=True)
    expected = save_quantized(tmp_path / "in", model, groups, ignore=ignore, transforms=transforms)
    torch.testing.assert_close(load(converted(tmp_path / "in", "dense")[0]), expected)


def test_a_transform_on_a_tied_embedding_is_refused(tmp_path):
    transforms = {"u": transform("hadamard", "output", ["Embedding"], head_dim=32)}
    save_quantized(tmp_path, tiny_model(tie_word_embeddings=True), W4, transforms=transforms)
    with pytest.raises(UnsupportedError, match="share one weight"):
        weighbridge.open(tmp_path)


def test_fused_siblings_of_different_heights_stay_in_one_transform_group(tmp_path):
    model = tiny_model(num_key_value_heads=1, attention_bias=True)
    transforms = {"u": transform("random-hadamard", "output")}
    expected = save_quantized(tmp_path / "in", model, W4, transforms=transforms)
    rewritten, messages = converted(tmp_path / "in", CT)
    assert [g["head_dim"] for g in settings_of(rewritten)["transform_config"]["config_groups"].values()] == [
        None
    ]
    assert "both a transform and a bias" in messages
    torch.testing.assert_close(load(converted(rewritten, "dense")[0]), expected)


def test_a_quantized_head_is_targeted_by_name(tmp_path):
    expected = save_quantized(tmp_path / "in", tiny_model(), W4, ignore=[])
    rewritten, _ = converted(tmp_path / "in", CT)
    assert settings_of(rewritten)["config_groups"]["group_0"]["targets"] == ["Linear", "re:lm_head$"]
    assert torch.equal(load(rewritten), expected)


@pytest.fixture
def moe(tmp_path):
    sizes = {"moe_intermediate_size": 256, "q_lora_rank": 64, "kv_lora_rank": 64, "num_hidden_layers": 2}
    routing = {"n_routed_experts": 2, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1}
    model = tiny_model("deepseek_v3", torch.bfloat16, first_k_dense_replace=1, **sizes, **routing)
    model.save_pretrained(tmp_path / "moe")
    return tmp_path / "moe"


def test_routed_experts_do_not_get_the_scheme_of_shared_ones(moe):
    uniform, _ = converted(moe, CT, scheme="w4a16-g32")
    mixed, _ = converted(uniform, CT, scheme="w8a16-g64", include=r"shared|attn|layers\.0")
    assert torch.equal(load(mixed), load(converted(mixed, "dense")[0]))


@pytest.mark.parametrize(
    ("options", "warning"),
    [
        ({"scheme": "nvfp4a16"}, "drops the global scale"),
        ({"scheme": "w8a8"}, "W8A8 integer experts"),
        ({"scheme": "fp8-block"}, "group or block scales"),
        ({"scheme": "w4a16-g32", "exclude": r"\.experts"}, "dense experts"),
    ],
)
def test_experts_that_transformers_misreads_are_warned_of(moe, options, warning):
    assert warning in converted(moe, CT, **options)[1]


def test_experts_that_the_library_stacked_are_read(moe):
    source, _ = converted(moe, CT, scheme="w3a16-g32-asym")
    convert_checkpoint(source, moe / "stacked", MoEExpertPacker.from_pretrained(source), device="cpu")
    assert largest_change(weighbridge.open(moe / "stacked"), weighbridge.open(source)) == 0
