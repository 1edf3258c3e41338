"""Linears that transformers builds from dense tensors of other names. An ignore list must hold them too."""

import re
from collections import defaultdict

from weighbridge.families import family_of
from weighbridge.ir.checkpoint import Checkpoint


def _qkv(attention: str) -> list[str]:
    return [f"model.{attention}.{part}_proj" for part in "qkv"]


# By model type: the end of a tensor's name, and the Linears that the loader cuts or rearranges it into.
_CONVERTED = {
    "ergo": {
        r"layers\.(\d+)\.feed_forward\.gate_kernel": [r"model.layers.\1.mlp.gate.linear"],
        r"layers\.(\d+)\.feed_forward\.shared_(\w+_proj)": [r"model.layers.\1.mlp.shared_experts.\2"],
    },
    "kimi_k25": {
        r"blocks\.(\d+)\.wqkv\.weight": _qkv(r"vision_tower.layers.\1.attn"),
        r"blocks\.(\d+)\.mlp\.fc1\.weight": [r"model.vision_tower.layers.\1.mlp.fc2"],
    },
    "mistral_large4": {
        r"vision_\w+\.transformer\.layers\.(\d+)\.attention\.w([qk])\.weight": [
            r"model.vision_tower.transformer.layers.\1.attention.\2_proj"
        ]
    },
    "ovis2_5": {r"vte\.weight": ["model.multi_modal_projector.visual_embeddings_table"]},
    "step3p7": {r"resblocks\.(\d+)\.attn\.in_proj_weight": _qkv(r"vision_model.layers.\1.self_attn")},
    "unlimited_ocr": {
        r"vision_model\.transformer\.layers\.(\d+)\.self_attn\.qkv_proj\.weight": _qkv(
            r"vision_tower.vision_encoder.encoder.layers.\1.self_attn"
        )
    },
}


def built_linears(model: Checkpoint) -> dict[str, list[str]]:
    """By module, or by tensor where that is not called a weight."""
    family, names = family_of(model.config), defaultdict(list)
    converted = _CONVERTED.get(family.model_type, {})
    for name, tensor in model.tensors.items():
        if len(tensor.shape) != 2:
            continue
        module = name.removesuffix(".weight")
        if module == name and (renamed := family.transformers_name(name)).endswith(".weight"):
            names[name].append(renamed.removesuffix(".weight"))
        for pattern, linears in converted.items():
            if match := re.search(f"{pattern}$", name):
                names[module] += map(match.expand, linears)
    return dict(names)
