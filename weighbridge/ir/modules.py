"""What a module's name says about its role. Checkpoints hold no class names, so names are all there is."""

import re
from collections import defaultdict
from collections.abc import Iterable

# Servers run each of these sets as one matrix, under the name on the left.
FUSED_PARTS = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "fused_qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa"),
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
    "in_proj_ba": ("in_proj_b", "in_proj_a"),
    "w13": ("w1", "w3"),
    "wqkv": ("wq", "wk", "wv"),
    "to_qkv": ("to_q", "to_k", "to_v"),
}
_FUSED_NAME = {part: fused for fused, parts in FUSED_PARTS.items() for part in parts}
_EXPERT = re.compile(r"(.*\bexperts)\.\d+\.")
# A `patch_embedding` that is a matrix is a Linear.
_EMBEDDING = re.compile(
    r"(?!\w*patch_)(embed_tokens\w*|embed_in|embed_positions|\w*embeddings?|(pos_)?embed|wte|wpe|shared)$"
)
_NOT_QUANTIZED = re.compile(
    r"(^|\.)(lm_head|embed_out|gate|router|shared_expert_gate|\w*norm\w*|conv\w*|relative_attention_bias)$"
    r"|(^|\.)(router|visual|vision\w*|audio\w*|multi_modal_projector)\."
)
_IN_BLOCK = re.compile(r"\.\d+\.")
_NUMBER = re.compile(r"(\d{1,18})")


def fused_name(module: str) -> str | None:
    """The matrix that servers fuse this module into: `...qkv_proj` for `...k_proj`."""
    parent, dot, leaf = module.rpartition(".")
    return f"{parent}{dot}{_FUSED_NAME[leaf]}" if leaf in _FUSED_NAME else None


def expert_bank(module: str) -> str | None:
    """`...mlp.experts` for `...mlp.experts.3.up_proj`."""
    match = _EXPERT.match(module)
    return match[1] if match else None


def serving_unit(module: str) -> str:
    """The name under which a server picks this module's scheme. All experts of a layer share one."""
    return expert_bank(module) or fused_name(module) or module


def fused_sets(modules: Iterable[str]) -> list[list[str]]:
    """The modules, grouped by the matrix that they are fused into."""
    sets: dict[str, list[str]] = defaultdict(list)
    for module in modules:
        sets[fused_name(module) or module].append(module)
    return list(sets.values())


def is_embedding(module: str) -> bool:
    return _EMBEDDING.match(module.rpartition(".")[2]) is not None


def is_head(module: str) -> bool:
    return module.endswith(("lm_head", "embed_out"))


def is_block_linear(module: str) -> bool:
    """Whether a matrix is one that quantizers take by default: a projection inside a decoder block."""
    return bool(_IN_BLOCK.search(module)) and not is_embedding(module) and not _NOT_QUANTIZED.search(module)


def natural_key(name: str) -> str:
    """Sorts `layers.2` before `layers.10`."""
    return _NUMBER.sub(lambda number: number[0].zfill(18), name) + "\0" + name
