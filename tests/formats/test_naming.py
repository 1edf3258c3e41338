"""Configs must name modules as loaders do, which is not always as the files do."""

import json
import random
import re

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import weighbridge
from tests.support.library import SIZES, TOKENS
from weighbridge.families import family_of
from weighbridge.formats.common.naming import fold

TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [8, 12, 12]}
SPECIAL = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 0)
MODELS = {
    "Qwen2VLForConditionalGeneration": {
        "text_config": SIZES | {"rope_parameters": ROPE},
        "vision_config": {"depth": 1, "embed_dim": 32, "hidden_size": 128, "num_heads": 2},
    },
    "LlavaForConditionalGeneration": {"text_config": SIZES, "vision_config": TOWER},
    "PhimoeForCausalLM": SIZES | {"num_local_experts": 2},
    "GPTNeoXForCausalLM": SIZES,
    "BioGptForCausalLM": SIZES,
    "WhisperForCausalLM": SPECIAL
    | {
        "vocab_size": 64,
        "d_model": 128,
        "decoder_layers": 1,
        "decoder_attention_heads": 2,
        "decoder_ffn_dim": 128,
    },
}


@pytest.mark.parametrize("class_name", MODELS)
def test_transformers_finds_every_layer_of_a_uniform_and_a_mixed_model(tmp_path, class_name):
    model_class = getattr(transformers, class_name)
    dense, uniform, mixed, folded = (tmp_path / name for name in ("dense", "uniform", "mixed", "folded"))
    config = model_class.config_class(**json.loads(json.dumps(MODELS[class_name])))
    model_class(config).save_pretrained(dense)
    # Published checkpoints have a level in their vision towers that transformers removes as it loads.
    tensors = load_file(dense / "model.safetensors")
    published = {
        re.sub(r"(vision_tower\.)(vision_model\.)?", r"\1vision_model.", n): t for n, t in tensors.items()
    }
    save_file(published, dense / "model.safetensors")

    weighbridge.convert(dense, uniform, "compressed-tensors", scheme="w4a16-g32")
    wider = r"^(?!.*vis).*(o_proj|out_proj|dense$|embed_out)"
    weighbridge.convert(uniform, mixed, "compressed-tensors", scheme="w8a16-g32", include=wider)
    weighbridge.convert(mixed, folded, "dense")
    outputs = {}
    for path in (uniform, mixed, folded):
        model, loading = model_class.from_pretrained(path, output_loading_info=True)
        assert not loading["missing_keys"] and not loading["unexpected_keys"]
        outputs[path] = model(TOKENS).logits
    torch.testing.assert_close(outputs[mixed], outputs[folded])


def test_a_patch_embedding_is_a_linear():
    assert not family_of({}).is_embedding("vision_tower.embeddings.patch_embedding")
    assert family_of({}).is_embedding("vision_tower.embeddings.position_embedding") and family_of(
        {}
    ).is_embedding("visual.pos_embed")


@pytest.mark.parametrize("seed", range(5))
def test_folded_patterns_match_the_chosen_names_and_no_others(seed):
    names = {f"layers.{layer}.experts.{expert}.w1" for layer in (0, 1, 10, 11) for expert in range(12)}
    chosen = set(random.Random(seed).sample(sorted(names), 8 * seed + 1))
    patterns = fold(chosen, names - chosen)
    assert {name for name in names if any(re.match(pattern, name) for pattern in patterns)} == chosen
