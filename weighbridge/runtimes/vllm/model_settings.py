"""What vLLM demands of a model's config, beyond what transformers does."""

import json
from collections.abc import Iterator

from weighbridge.ir.checkpoint import text_config
from weighbridge.runtimes.common.deepseek import DEEPSEEK_TYPES
from weighbridge.runtimes.common.servers import AS_PUBLISHED, server
from weighbridge.runtimes.deployment import Deployment
from weighbridge.runtimes.problems import Effect, Problem, limit
from weighbridge.runtimes.stored import Stored
from weighbridge.runtimes.vllm.architectures import architecture_of

# vLLM reads these as publishers write them. transformers has no default for them, and saves none.
NEEDED_SETTINGS = {
    "afmoe": "score_func",
    "deepseek_v2": "n_group",
    "deepseek_v3": "topk_method",
    "deepseek_v4": "topk_method",
    "ernie4_5_vl_moe": "embed_dim",
    "glm4_moe": "head_dim",
    "glm4_moe_lite": "first_k_dense_replace",
    "glm4v_moe": "head_dim",
    "glm5_next": "mhc",
    "hy_v3": "first_k_dense_replace",
    "inkling_text": "use_embed_norm",
    "lfm2": "block_dim",
    "lfm2_vl": "block_dim",
    "longcat_flash": "mla_scale_q_lora",
    "mimo_v2_flash": "hybrid_layer_pattern",
    "minimax_m2": "rotary_dim scoring_func use_routing_bias",
    "molmo2": "vit_config",
    "moss_transcribe_diarize": "scale_embedding",
    "qianfan_ocr": "force_image_size",
    "qwen3_omni_moe_thinker": "image_size",
    "qwen3_vl_moe": "norm_topk_prob",
    "qwen4_exp": "deepstack_visual_indexes",
    "step3p7": "output_dim",
}
_RENAMED_ROPE = (("su", "longrope"), ("mrope", "default"))
_SCORING = ("sigmoid", "softmax", "sqrtsoftplus")
# transformers fixes how these route.
_ROUTED_BY_CONFIG = (*DEEPSEEK_TYPES, "minimax_m2")


def needed_settings(stored: Stored, deployment: Deployment) -> Iterator[Problem]:
    config, needed = stored.checkpoint.config, NEEDED_SETTINGS.get(stored.family.model_type, "").split()
    sections = (config, *(value for value in config.values() if isinstance(value, dict)))
    if lacking := [key for key in needed if all(section.get(key) is None for section in sections)]:
        message = "the loader's class for this model reads a setting that the config lacks"
        yield limit(message, AS_PUBLISHED).at(lacking)


def class_name(stored: Stored, deployment: Deployment) -> Iterator[Problem]:
    if stored.family.is_known and not stored.checkpoint.config.get("architectures"):
        message = "the config names no class, so the loader builds an embedding model, which writes no text"
        yield limit(message, AS_PUBLISHED).at(["architectures"])


def activation(stored: Stored, deployment: Deployment) -> Iterator[Problem]:
    config = stored.checkpoint.config
    architecture, fix = architecture_of(config), "Serve it with transformers."
    key = architecture.activation_key
    name = text_config(config).get(key)
    if name in architecture.refused_activations:
        yield limit("the loader's class for this model lacks this activation", fix, found=name).at([key])
    elif name in architecture.ignored_activations:
        message = "the loader's class for this model computes SiLU, whatever the config says"
        yield limit(message, fix, Effect.UNAPPLIED, name).at([key])


def rope_parameters(stored: Stored, deployment: Deployment) -> Iterator[Problem]:
    decoder = text_config(stored.checkpoint.config)
    rope = decoder.get("rope_scaling") or decoder.get("rope_parameters")
    if not isinstance(rope, dict):
        return
    kind = rope.get("rope_type", rope.get("type"))
    if (older := rope.get("type", kind)) != kind and (older, kind) not in _RENAMED_ROPE:
        message = "the loader refuses RoPE parameters whose type is not their rope_type"
        yield limit(message, "Remove one of the two.", found=older).at(["type"])
    # transformers works out what is not stated, and vLLM's own classes do not.
    needed = ("factor", "beta_fast", "beta_slow") if stored.family.model_type == "gpt_oss" else ("factor",)
    lacking = [key for key in needed if kind == "yarn" and rope.get(key) is None]
    if lacking and server("vllm").has_own_code(stored.checkpoint.config):
        yield limit("the loader reads a parameter of YaRN that the config lacks", AS_PUBLISHED).at(lacking)


def routing(stored: Stored, deployment: Deployment) -> Iterator[Problem]:
    decoder = text_config(stored.checkpoint.config)
    if decoder.get("model_type") not in _ROUTED_BY_CONFIG or decoder.get("n_routed_experts", 1) is None:
        return
    wrong = [key for key in ("n_group", "topk_group") if decoder.get(key, 1) is None]
    if decoder.get("scoring_func", "softmax") not in _SCORING:
        wrong.append("scoring_func")
    for key in wrong:
        message = "the loader cannot build this model's routers with this setting"
        yield limit(message, AS_PUBLISHED, found=json.dumps(decoder[key])).at([key])
