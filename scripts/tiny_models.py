"""A tiny random model of each text-generating architecture that the installed transformers can build small.

`python -m scripts.tiny_models FOLDER [MODEL_TYPE...]` saves them, one folder each.
"""

import dataclasses
import re
import sys
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers.models.auto import modeling_auto

VOCABULARY, LAYERS = 512, 4
_MOST_PARAMETERS = 30_000_000

# A value, and the keys under which configs hold it.
_SIZES = {
    128: """hidden_size d_model n_embd n_embed dim embed_dim emb_dim model_dim embedding_size
        word_embed_proj_dim moe_hidden_size shared_experts_intermediate_size projection_hidden_dim
        attention_hidden_size lru_width out_hidden_size output_dim projection_dim text_hidden_size
        vision_output_dim projector_input_dim projector_output_dim projector_hidden_size expert_dim
        moe_intermediate_size moe_shared_expert_intermediate_size shared_expert_intermediate_size
        shared_intermediate_size expert_ffn_hidden_size share_expert_dim decoder_hidden_size
        max_position_embeddings n_positions max_seq_len""",
    256: """intermediate_size ffn_dim n_inner d_ff d_inner dff ffn_hidden_size intermediate_size_mlp mlp_dim
        decoder_ffn_dim encoder_ffn_dim dense_intermediate_size mamba_d_ssm""",
    64: "q_lora_rank kv_lora_rank o_lora_rank global_head_dim",
    32: """head_dim d_kv d_head v_head_dim qk_nope_head_dim kv_channels index_head_dim linear_key_head_dim
        linear_value_head_dim linear_head_dim hidden_size_per_layer_input swa_head_dim mamba_head_dim
        mamba_d_head chunk_size mamba_chunk_size""",
    16: "qk_rope_head_dim rotary_dim mamba_d_state ssm_state_size state_size",
    8: "mamba_n_heads mamba_num_heads",
    LAYERS: """num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_decoder_layers
        num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads
        encoder_attention_heads index_n_heads linear_num_key_heads linear_num_value_heads linear_num_heads
        swa_num_attention_heads num_experts num_local_experts n_routed_experts moe_num_experts""",
    2: """num_key_value_heads swa_num_key_value_heads num_experts_per_tok num_experts_per_token moe_topk moe_k
        moe_top_k top_k_experts depth o_groups zero_expert_num""",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace",
    VOCABULARY: "unpadded_vocab_size vocab_size vocab_size_per_layer_input decoder_vocab_size",
}
_SMALL = {key: value for value, keys in _SIZES.items() for key in keys.split()}
# Configs leave these open, to derive them from sizes that stay large, or need them set.
_SET_EVEN_IF_NULL = ("head_dim", "num_key_value_heads", "num_experts_per_tok", "n_routed_experts")
_GEMMA4_EXPERTS = {
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 64,
}
# These divide each head's rotary frequencies among time, height and width.
_THREE_AXES = re.compile(r"(vl|glm4v|glm_ocr|omni|cosmos3).*_text")
# What a default config leaves out of its architecture, or what the usual sizes do not suit.
_SPECIAL: dict[str, dict[str, Any]] = {
    "gemma4_text": _GEMMA4_EXPERTS,
    "mamba2": {"num_heads": 8},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2, "num_dense_layers": 1},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "bamba": {"attn_layer_indices": [1]},
    "dots1": {"n_shared_experts": 1},
    "step3p5": {"sliding_window": 16, "num_sliding_attention_heads": 4},
    "inkling_vision": {"patch_size": 4, "temporal_patch_size": 2, "n_layers": 2},
    "qwen4_exp_text": {"ple_embed_dim": 128, "ngram_vocab_size_base": 256, "split_ngram_parts": 2}
    | {f"indexer_{key}": 4 for key in ("n_heads", "compress_ratio")}
    | {"indexer_kv_heads": 1, "indexer_head_dim": 32, "indexer_budget": 16},
    "zaya": {"num_experts_per_tok": 1},
    "reformer": {"is_decoder": True},
    "xmod": {"default_language": "en_XX"},
}


def model_types() -> list[str]:
    tables = (
        modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    )
    return sorted({name for table in tables for name in table})


def encoder_decoder_types() -> list[str]:
    """Those whose decoder is no model of its own."""
    return sorted(modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES.keys() - set(model_types()))


def auto_class(model_type: str) -> Any:
    """The class that loads the whole of such a model, its towers too."""
    if model_type in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        return transformers.AutoModelForImageTextToText
    if model_type in encoder_decoder_types():
        return transformers.AutoModelForSeq2SeqLM
    return transformers.AutoModelForCausalLM


def tiny_config(model_type: str, **settings: Any) -> Any:
    default = transformers.AutoConfig.for_model(model_type)
    return type(default)(**_shrunk(default) | settings)


def tiny_model(model_type: str, seed: int = 0, **settings: Any) -> Any:
    """In float32. Matrices differ in size and biases are not zero, so that mixing them up shows."""
    config, build = tiny_config(model_type, **settings), auto_class(model_type).from_config
    with torch.device("meta"):
        size = sum(parameter.numel() for parameter in build(config).parameters())
    if size > _MOST_PARAMETERS:
        raise ValueError(f"{model_type} still has {size:,} parameters")
    torch.manual_seed(seed)
    model = build(config).float().eval().requires_grad_(False)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.add_(0.02 * torch.randn_like(parameter))
        elif parameter.ndim > 1 and min(parameter.shape[-2:]) >= 4:
            gain = 0.3 + 0.4 * torch.rand((*parameter.shape[:-2], 1, 1))
            parameter.copy_(torch.randn_like(parameter) * gain * max(parameter.shape[-2:]) ** -0.5)
    return model


def logits(model: Any, texts: int = 1) -> torch.Tensor:
    """For fixed texts, without images."""
    tokens = torch.randint(16, 256, (texts, 24), generator=torch.Generator().manual_seed(0))
    decoder = {"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}
    with torch.no_grad():
        return model(input_ids=tokens, use_cache=False, **decoder).logits.float()


def save_tiny_model(model_type: str, folder: Path, seed: int = 0, **settings: Any) -> Path:
    """Saved in bfloat16, under the names of published checkpoints. Raises if the model does not run."""
    model = tiny_model(model_type, seed, **settings)
    if not logits(model).isfinite().all():
        raise ValueError(f"{model_type} gives logits that are not finite")
    model.to(torch.bfloat16).save_pretrained(folder)
    words = Tokenizer(models.WordLevel({f"t{index}": index for index in range(VOCABULARY)}, "t0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    return folder


def _shrunk(config: Any) -> dict[str, Any]:
    """The settings that make a default config small."""
    names = {
        field.name: config.attribute_map.get(field.name, field.name) for field in dataclasses.fields(config)
    }
    values = {name: vars(config).get(stored) for name, stored in names.items()}
    depth = getattr(config, "num_hidden_layers", None)
    small: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, transformers.PreTrainedConfig):
            small[key] = {"model_type": value.model_type} | _unusual(value) | _shrunk(value)
        elif key in _SMALL and ((type(value) is int and value > 0) or key in _SET_EVEN_IF_NULL):
            small[key] = _SMALL[key]
        elif key.endswith(("token_id", "token_index")) and type(value) is int and value >= VOCABULARY:
            small[key] = VOCABULARY - 1 - value % 128
        elif isinstance(value, list | tuple) and len(value) == depth:
            kinds = [kind for index, kind in enumerate(value) if kind not in value[:index]][:LAYERS]
            small[key] = [*kinds[:1] * (LAYERS - len(kinds)), *kinds]
        elif isinstance(value, list | tuple) and ("layer" in key or "indexes" in key):
            small[key] = [index for index in value if type(index) is not int or index < LAYERS]
    if "kv_lora_rank" in small:  # latent attention has a key and a value for each head
        small |= {key: size for key, size in (("num_key_value_heads", 4), ("head_dim", 16)) if key in small}
    if "num_kv_shared_layers" in values:
        small["num_kv_shared_layers"] = 0
    if _THREE_AXES.search(config.model_type) and (rope := values.get("rope_parameters")):
        sections = [int(size * rope.get("partial_rotary_factor", 1)) for size in (6, 6, 4)]
        small["rope_parameters"] = rope | {"mrope_section": sections}
    return small | _SPECIAL.get(config.model_type, {})


def _unusual(part: Any) -> dict[str, Any]:
    """The plain settings that a model gives one of its parts, beyond that part's own defaults."""
    return {
        field.name: value
        for field in dataclasses.fields(part)
        if isinstance(value := vars(part).get(field.name), bool | str) and value != field.default
    }


def main(folder: str, *chosen: str) -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for model_type in chosen or (*model_types(), *encoder_decoder_types()):
        try:
            save_tiny_model(model_type, Path(folder) / model_type)
        except Exception as error:  # each architecture fails in its own way
            print(f"{model_type}: {type(error).__name__}: {' '.join(str(error).split())[:160]}")


if __name__ == "__main__":
    main(*sys.argv[1:])
