"""What a module's name says about it. These rules answer for whatever a model type's entry does not list."""

import re
from collections.abc import Iterable

from weighbridge.families.entries import Role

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
# A `patch_embedding` that is a matrix is a Linear.
_EMBEDDING = re.compile(
    r"(?!\w*patch_)(embed_tokens\w*|embed_in|embed_positions|\w*embeddings?|(pos_)?embed|wte|wpe|shared)$"
)
_ROLES = {
    role: re.compile(pattern)
    for role, pattern in (
        (Role.HEAD, r"(lm_head|embed_out)$"),
        (Role.TOWER, r"(^|\.)(visual\w*|vision\w*|vit|audio\w*|multi_modal_projector|mm_projector|mlp1)\."),
        (
            Role.DRAFT,
            r"\.(eh_proj|[eh]norm|shared_head\.\w+)$|(^|\.)mtp\w*(\.\w+)*\.(fc|input_proj|[eh]_proj)$",
        ),
        (Role.ROUTER, r"(^|\.)(gate|router|shared_expert_gate|gate\.wg)$|(^|\.)router\."),
        (Role.EXPERT, r"(^|\.)experts\."),
        (Role.OTHER, r"(^|\.)(\w*norm\w*|conv\w*|relative_attention_bias)$"),
        (Role.ATTENTION, r"attn|attention|mamba"),
        (Role.MLP, r"mlp|ffn|feed_forward|moe|\bfc\d"),
    )
}
_IN_BLOCK = re.compile(r"\.\d+\.")

# Servers move the decoder and the towers of a multimodal model, each in its own way.
_TOWER = r"(?=visual\.|vision_|audio_tower\.|multi_modal_projector\b)"
_MOVES = [
    (re.compile(pattern), new)
    for pattern, new in (
        (r"^language_model\.model\.", "model.language_model."),
        (r"^model\.language_model\.", "language_model.model."),
        (r"^(language_model\.lm_head|embed_out)$", "lm_head"),
        (r"vision_tower\.vision_model\.", "vision_tower."),
        (rf"^{_TOWER}", "model."),
        (rf"^model\.{_TOWER}", ""),
        (r"\.block_sparse_moe\.gate$", ".mlp.gate"),
    )
]


def is_embedding(module: str) -> bool:
    return _EMBEDDING.match(module.rpartition(".")[2]) is not None


def is_token_embedding(module: str) -> bool:
    """A draft layer may have a copy of its own."""
    leaves = ("embed_tokens", "tok_embeddings", "wte", "word_embeddings", "embed_in")
    return module.endswith(leaves) and not _IN_BLOCK.search(module)


def role(module: str) -> Role:
    found = next((role for role, pattern in _ROLES.items() if pattern.search(module)), Role.OTHER)
    return Role.EMBEDDING if is_embedding(module) and found is not Role.TOWER else found


def is_block_linear(module: str) -> bool:
    return (
        bool(_IN_BLOCK.search(module))
        and role(module) not in (Role.HEAD, Role.TOWER, Role.ROUTER, Role.EMBEDDING)
        and not _ROLES[Role.OTHER].search(module)
    )


def with_moves(modules: Iterable[str], is_multimodal: bool) -> set[str]:
    """Each move also applies to what the moves before it made."""
    names = set(modules)
    for pattern, new in _MOVES:
        names |= {pattern.sub(new, name) for name in names}
    return names | {"language_model.lm_head"} if is_multimodal and "lm_head" in names else names
