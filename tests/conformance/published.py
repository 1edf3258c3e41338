"""Makes a tiny model look like the published ones of its type, where vLLM expects that.

vLLM reads settings that publishers write and transformers' configs lack, and knows the names of older saves.
"""

import json
import re

from safetensors.torch import load_file, save_file

_DEEPSEEK = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
_DEEPSEEK_V2 = {"n_group": 1, "topk_group": 1}
_GLM = {"head_dim": 32}
_LFM = {"block_dim": 128, "conv_dim": 128}
# By the model type of any section of the config.
_SETTINGS = {
    "afmoe": {"score_func": "sigmoid", "route_norm": True} | _DEEPSEEK_V2,
    "deepseek_v2": _DEEPSEEK_V2,
    **dict.fromkeys(("deepseek_v3", "deepseek_v32", "glm_moe_dsa", "kimi_k2"), _DEEPSEEK),
    "deepseek_v4": {"topk_method": "noaux_tc"},
    "glm4_moe_lite": _DEEPSEEK | {"first_k_dense_replace": 1},
    "glm4_moe": _GLM,
    "glm4v_moe_text": _GLM | {"use_qk_norm": False},
    "hy_v3": {"first_k_dense_replace": 1, "expert_hidden_dim": 128, "route_norm": True, "qk_norm": True},
    "lfm2": _LFM,
    "minimax_m2": {"rotary_dim": 32, "scoring_func": "sigmoid", "use_routing_bias": True},
    "qwen3_vl_moe_text": {"norm_topk_prob": True},
    "qwen3_omni_moe_vision_encoder": {"image_size": 768, "apply_vit_abs_pos_embed": True},
}
_FLAT_TOWER = re.compile(
    r"(?<=vision_tower\.)(?=embeddings\.|encoder\.|p\w+_layerno?rm\.|pre_layrnorm\.|head\.)"
)
_NESTED_TOWERS = ("siglip_vision_model", "clip_vision_model")


def as_published(folder):
    config_file, weights_file = folder / "config.json", folder / "model.safetensors"
    config = json.loads(config_file.read_text())
    for section in (config, *(value for value in config.values() if isinstance(value, dict))):
        section |= _SETTINGS.get(section.get("model_type"), {})
        if "first_k_dense_replace" in section and "mlp_layer_types" in section:
            section["first_k_dense_replace"] = section["mlp_layer_types"].count("dense")
    config_file.write_text(json.dumps(config, indent=2))
    if config["model_type"] == "qwen3_vl_moe":
        tensors = {
            name: (tensor.mT if ".experts." in name else tensor).contiguous().clone()
            for name, tensor in load_file(weights_file).items()
        }
        save_file(tensors, weights_file, {"format": "pt"})
    if config["model_type"] == "deepseek_v4":
        tensors = {_published_v4(name): t.clone() for name, t in load_file(weights_file).items()}
        save_file(tensors, weights_file, {"format": "pt"})
    if (config.get("vision_config") or {}).get("model_type") in _NESTED_TOWERS:
        tensors = {
            _FLAT_TOWER.sub("vision_model.", name): t.clone() for name, t in load_file(weights_file).items()
        }
        save_file(tensors, weights_file, {"format": "pt"})


def _published_v4(name):
    for saved, published in (
        ("embed_tokens", "embed"),
        ("hc_head.hc_", "hc_head_"),
        (".attn.norm", ".attn.kv_norm"),
    ):
        name = name.replace(saved, published)
    return name.removeprefix("model.")
