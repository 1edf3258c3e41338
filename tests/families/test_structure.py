"""The audit's structure checks, on the names and shapes of real model classes."""

from dataclasses import replace

import pytest

import weighbridge
from tests.support.meta_models import as_saved, meta_model, structure_faults, variants
from tests.support.models import save_model
from tests.support.planting import codes_of, edited_json, edited_tensors, remove
from weighbridge.formats.common.experts import dense_stacks, split_stacks
from weighbridge.ir.tensor import Computed
from weighbridge.verifiers.audit.structure import check_structure

TYPES = """llama qwen3_next deepseek_v3 gpt2 opt falcon gpt_oss gemma3 llava granitemoe nemotron_h janus
    ernie4_5_vl_moe"""


def without(checkpoint, text):
    kept = {name: tensor for name, tensor in checkpoint.tensors.items() if text not in name}
    assert len(kept) < len(checkpoint.tensors)
    return replace(checkpoint, tensors=kept)


@pytest.mark.parametrize("model_type", TYPES.split())
def test_no_false_alarm_in_any_variant_or_spelling(model_type):
    for model in (meta_model(model_type), *variants(model_type, 3)):
        assert not structure_faults(as_saved(model))
        assert not structure_faults(as_saved(model, in_memory_names=True))


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("deepseek_v3", {"q_lora_rank": None, "n_shared_experts": 0}),
        (
            "gemma4_text",
            {"num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 2},
        ),
        ("qwen2_moe", {"mlp_only_layers": [1], "head_dim": 64}),
        ("minimax_m3_vl_text", {"mlp_layer_types": ["dense", "sparse"] * 2}),
        ("mellum", {"mlp_layer_types": ["dense", "sparse"] * 2}),
        ("opt", {"do_layer_norm_before": False, "word_embed_proj_dim": 64}),
    ],
)
def test_no_false_alarm_where_a_size_chooses_the_parts(model_type, settings):
    assert not structure_faults(as_saved(meta_model(model_type, **settings)))


def test_no_false_alarm_without_the_base_models_prefix():
    saved = as_saved(meta_model("gpt2"))
    published = {name.removeprefix("transformer."): tensor for name, tensor in saved.tensors.items()}
    assert not structure_faults(replace(saved, tensors=published))


@pytest.mark.parametrize(
    ("model_type", "lost", "named"),
    [
        ("deepseek_v3", "embed_tokens", "model.embed_tokens"),
        ("deepseek_v3", "lm_head", "lm_head"),
        ("deepseek_v3", "layers.2.self_attn.q_b_proj", "model.layers.2.self_attn.q_b_proj"),
        ("deepseek_v3", "layers.2.mlp.shared_experts.up", "model.layers.2.mlp.shared_experts.up_proj"),
        ("qwen3_next", "model.norm", "model.norm"),
        ("mixtral", "layers.1.block_sparse_moe.gate", "model.layers.1.block_sparse_moe.gate"),
        ("gpt_oss", "layers.1.mlp.experts.down_proj_bias", "model.layers.1.mlp.experts.down_proj_bias"),
        ("nemotron_h", "backbone.embedding", "backbone.embeddings"),
        ("gpt2", "ln_f", "transformer.ln_f"),
        ("gemma3", "vision_tower", "vision_tower"),
        ("gemma3", "multi_modal_projector", "multi_modal_projector"),
        ("llava", "lm_head", "language_model.lm_head"),
        ("qwen2_vl", "visual.", "visual"),
    ],
)
def test_a_lost_part_is_an_error(model_type, lost, named):
    damaged = without(as_saved(meta_model(model_type)), lost)
    assert structure_faults(damaged, ["error"]) == {("module-missing", named)}


def test_no_false_alarm_for_the_old_names_of_a_layer_norm():
    saved = as_saved(meta_model("bert"))
    old = {
        n.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): t
        for n, t in saved.tensors.items()
    }
    assert old.keys() != saved.tensors.keys() and not structure_faults(replace(saved, tensors=old))


@pytest.mark.parametrize("lost", ["lm_head", "embed_tokens", "model.model.norm", "layers.1.mlp.down_proj"])
def test_parts_are_missed_although_the_config_leaves_the_depth_to_its_default(lost):
    saved = as_saved(meta_model("llava"))
    saved.config["text_config"] = {"model_type": "llama"}
    assert not structure_faults(saved)
    assert structure_faults(without(saved, lost), ["error"])


def test_a_draft_layer_does_not_excuse_a_model_with_its_own_code():
    saved = as_saved(meta_model("deepseek_v3"))
    saved.config |= {"auto_map": {}, "num_nextn_predict_layers": 1}
    saved.tensors["model.layers.4.eh_proj.weight"] = Computed("BF16", (128, 256), None)
    assert structure_faults(without(saved, "lm_head"), ["error"]) == {("module-missing", "lm_head")}


def test_experts_under_another_familys_names_are_missing():
    saved = as_saved(meta_model("mixtral"))
    for own, usual in ((".w1.", ".gate_proj."), (".w3.", ".up_proj."), (".w2.", ".down_proj.")):
        saved.tensors = {name.replace(own, usual): tensor for name, tensor in saved.tensors.items()}
    assert ("module-missing", "model.layers.0.block_sparse_moe.experts.0.w1") in structure_faults(
        saved, ["error"]
    )


def test_a_lost_bias_of_a_split_expert_is_named():
    saved, name = as_saved(meta_model("gpt_oss")), "model.layers.1.mlp.experts.2.up_proj.bias"
    split = split_stacks(saved, dense_stacks(saved))
    assert not structure_faults(split) and structure_faults(without(split, name)) == {("bias-missing", name)}


def test_a_lost_layer_of_a_tower_is_an_error():
    damaged = without(as_saved(meta_model("qwen2_vl")), "visual.blocks.0.")
    assert structure_faults(damaged) == {("layer-missing", "visual.blocks.0")}


@pytest.mark.parametrize(
    ("model_type", "depth_key", "change", "picked", "code", "severity"),
    [
        ("qwen2_vl", "depth", 1, None, "layer-missing", "error"),
        ("qwen2_vl", "depth", -1, None, "layer-unexpected", "error"),
        ("llava", "num_hidden_layers", 1, -1, "layer-missing", "error"),
        ("llava", "num_hidden_layers", 1, -2, "layer-missing", "warning"),
        ("llava", "num_hidden_layers", 2, [0, -2], "layer-missing", "error"),
        ("llava", "num_hidden_layers", -1, -1, "layer-unexpected", "warning"),
    ],
)
def test_a_tower_may_lack_only_layers_whose_outputs_are_not_used(
    model_type, depth_key, change, picked, code, severity
):
    saved = as_saved(meta_model(model_type))
    saved.config["vision_config"][depth_key] += change
    if picked:
        saved.config["vision_feature_layer"] = picked
    assert [(each.code, each.severity) for each in check_structure(saved, (), True)] == [(code, severity)]


@pytest.mark.parametrize("off", [None, 0])
@pytest.mark.parametrize(
    ("key", "module"),
    [("q_lora_rank", "self_attn.q_a_proj"), ("n_shared_experts", "mlp.shared_experts.up_proj")],
)
def test_a_module_that_the_config_switches_off_is_unexpected(key, module, off):
    saved = as_saved(meta_model("deepseek_v3"))
    saved.config[key] = off
    assert ("layer-unexpected", f"model.layers.1.{module}") in structure_faults(saved, ["error"])


def test_a_module_that_one_layer_of_a_tower_lacks_is_a_warning():
    damaged = without(as_saved(meta_model("qwen2_vl")), "visual.blocks.1.attn.proj")
    assert structure_faults(damaged, ["warning"]) == {("module-missing", "visual.blocks.1.attn.proj")}


def test_a_stack_with_too_few_experts():
    saved, name = as_saved(meta_model("granitemoe")), "model.layers.0.block_sparse_moe.output_linear.weight"
    saved.tensors[name] = Computed("BF16", (3, *saved.tensors[name].shape[1:]), None)
    assert ("expert-missing", name) in structure_faults(saved)


def test_a_model_with_its_own_code_and_names_is_only_warned_of():
    saved = as_saved(meta_model("llama"))
    tensors = {name.replace("up_proj", "lift"): tensor for name, tensor in saved.tensors.items()}
    assert structure_faults(replace(saved, tensors=tensors), ["error"])
    own_code = replace(saved, tensors=tensors, config=saved.config | {"auto_map": {}})
    assert structure_faults(own_code) and not structure_faults(own_code, ["error"])


def test_an_unknown_wrapper_may_keep_a_known_decoder_under_any_prefix():
    saved = as_saved(meta_model("llama"))
    config = {"model_type": "novel", "text_config": saved.config}
    for prefix in ("language_model.", "brain."):
        wrapped = replace(
            saved, config=config, tensors={prefix + name: t for name, t in saved.tensors.items()}
        )
        assert not structure_faults(wrapped)
    usual = replace(saved, config=config, tensors={f"llm.{name}": t for name, t in saved.tensors.items()})
    assert structure_faults(without(usual, "model.norm"), ["error"]) == {("module-missing", "llm.model.norm")}


def test_draft_layers_that_were_never_published_are_a_warning(tmp_path):
    folder = save_model(tmp_path)
    with edited_json(folder) as config:
        config["num_mtp_modules"] = 3
    report = weighbridge.audit(folder, runtime="vllm")
    assert report.passed and "layer-missing" in codes_of(report, "warning")


@pytest.mark.parametrize(
    ("model_type", "is_a_copy", "headers_only", "is_lost"),
    [
        ("llama", True, False, True),
        ("gemma2", True, False, False),
        ("gemma2", False, False, True),
        ("gemma2", True, True, False),
        ("novel", True, False, False),
        ("novel", False, False, True),
        ("novel", False, True, True),
    ],
)
def test_a_head_is_lost_unless_it_was_only_the_tied_embedding(
    tmp_path, model_type, is_a_copy, headers_only, is_lost
):
    ours, theirs = (save_model(tmp_path / name, tie_word_embeddings=False) for name in ("ours", "theirs"))
    for folder in (ours, theirs):
        with edited_json(folder) as config:
            config["model_type"] = model_type
            del config["tie_word_embeddings"], config["architectures"]
    with edited_tensors(ours) as tensors:
        remove(tensors, "lm_head")
    if is_a_copy:
        with edited_tensors(theirs) as tensors:
            tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].copy()
    report = weighbridge.audit(ours, against=theirs, headers_only=headers_only)
    assert ("tensor-lost" in codes_of(report)) == is_lost
