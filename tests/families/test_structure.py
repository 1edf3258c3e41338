"""The audit's structure checks, on the names and shapes of real model classes."""

from dataclasses import replace

import pytest

import weighbridge
from tests.support.meta_models import as_saved, meta_model, structure_faults, variants
from tests.support.models import save_model
from tests.support.planting import codes_of, edited_json, edited_tensors, remove
from weighbridge.ir.tensor import Computed

TYPES = (
    "llama qwen3_next deepseek_v3 gpt2 opt falcon gpt_oss gemma3 llava granitemoe nemotron_h ernie4_5_vl_moe"
)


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


def test_a_lost_layer_of_a_tower_is_an_error():
    damaged = without(as_saved(meta_model("qwen2_vl")), "visual.blocks.0.")
    assert structure_faults(damaged) == {("layer-missing", "visual.blocks.0")}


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


@pytest.mark.parametrize(("model_type", "is_lost"), [("llama", True), ("gemma2", False)])
def test_a_head_is_lost_unless_the_type_ties_it_by_default(tmp_path, model_type, is_lost):
    folders = [
        save_model(tmp_path / name, model_type, tie_word_embeddings=False) for name in ("ours", "theirs")
    ]
    for folder in folders:
        with edited_json(folder) as config:
            del config["tie_word_embeddings"], config["architectures"]
    with edited_tensors(folders[0]) as tensors:
        remove(tensors, "lm_head")
    assert ("tensor-lost" in codes_of(weighbridge.audit(folders[0], against=folders[1]))) == is_lost
