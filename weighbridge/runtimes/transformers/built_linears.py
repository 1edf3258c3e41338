"""Linears that transformers builds from dense tensors of other names. An ignore list must hold them too."""

import re
from collections import defaultdict

from weighbridge.families import family_of
from weighbridge.ir.checkpoint import Checkpoint

# By model type: the end of a tensor's name, and the Linears that the loader cuts or transposes it into.
_CONVERTED = {
    "ergo": {
        r"layers\.(\d+)\.feed_forward\.gate_kernel$": [r"model.layers.\1.mlp.gate.linear"],
        r"layers\.(\d+)\.feed_forward\.shared_(\w+_proj)$": [r"model.layers.\1.mlp.shared_experts.\2"],
    },
    "kimi_k25": {
        r"blocks\.(\d+)\.wqkv\.weight$": [
            rf"model.vision_tower.layers.\1.attn.{part}_proj" for part in "qkv"
        ],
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
            if match := re.search(pattern, name):
                names[module] += map(match.expand, linears)
    return dict(names)
