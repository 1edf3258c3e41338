"""What a module's name says about it, for model types of which nothing else is known."""

import re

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
FUSED_NAME = {part: fused for fused, parts in FUSED_PARTS.items() for part in parts}
# A `patch_embedding` that is a matrix is a Linear.
_EMBEDDING = re.compile(
    r"(?!\w*patch_)(embed_tokens\w*|embed_in|embed_positions|\w*embeddings?|(pos_)?embed|wte|wpe|shared)$"
)
_NOT_QUANTIZED = re.compile(
    r"(^|\.)(lm_head|embed_out|gate|router|shared_expert_gate|\w*norm\w*|conv\w*|relative_attention_bias)$"
    r"|(^|\.)(router|visual|vision\w*|audio\w*|multi_modal_projector)\."
)
_IN_BLOCK = re.compile(r"\.\d+\.")
CONV1D_MODELS = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer")
HEAD = "lm_head"
# A head that is tied to the embedding has no tensor to give its name away.
TIED_HEADS = {"whisper": "proj_out", "biogpt": "output_projection", "bert": "cls.predictions.decoder"}
_TOWER = r"(?=visual\.|vision_|audio_tower\.|multi_modal_projector\b)"

# Loaders rename some modules as they load, and match the config against their own names.
# Each rule also applies to what the rules before it made.
Renames = tuple[tuple[str, str], ...]
_RENAMES: Renames = (
    (r"^language_model\.model\.", "model.language_model."),
    (r"^model\.language_model\.", "language_model.model."),
    (r"^(language_model\.lm_head|embed_out)$", HEAD),
    (r"vision_tower\.vision_model\.", "vision_tower."),
    (rf"^{_TOWER}", "model."),
    (rf"^model\.{_TOWER}", ""),
    (r"\.block_sparse_moe\.gate$", ".mlp.gate"),
)
_QWEN2_VL: Renames = ((r"^model\.(?=layers\.|embed_tokens$)", "model.language_model."),)
_MODEL_RENAMES: dict[str, Renames] = {
    "qwen2_vl": _QWEN2_VL,
    "qwen2_5_vl": _QWEN2_VL,
    "nemotron_h": ((r"^backbone\.", "model."),),
    "phimoe": ((r"\.block_sparse_moe\.gate$", ".mlp.router"),),
    "internlm2": ((r"\.w13$", ".gate_up_proj"),),
}
_MULTIMODAL_RENAMES: Renames = ((rf"^{HEAD}$", f"language_model.{HEAD}"),)


def is_embedding(module: str) -> bool:
    return _EMBEDDING.match(module.rpartition(".")[2]) is not None


def is_head(module: str) -> bool:
    return module.endswith(("lm_head", "embed_out"))


def is_block_linear(module: str) -> bool:
    """Whether a matrix is one that quantizers take by default: a projection inside a decoder block."""
    return bool(_IN_BLOCK.search(module)) and not is_embedding(module) and not _NOT_QUANTIZED.search(module)


def role(module: str) -> str:
    for name, pattern in (
        ("head", r"(lm_head|embed_out)$"),
        ("tower", r"(^|\.)(visual|vision\w*|audio\w*|multi_modal_projector)\."),
        ("draft", r"(^|\.)mtp\w*\."),
        ("router", r"\.(gate|router|shared_expert_gate)$|\.router\."),
        ("expert", r"\bexperts\."),
    ):
        if re.search(pattern, module):
            return name
    if not is_block_linear(module):
        return "embedding" if is_embedding(module) else "other"
    return "attention" if re.search("attn|attention", module) else "mlp"


def renames(
    model_type: str, is_multimodal: bool
) -> tuple[re.Pattern[str], list[tuple[re.Pattern[str], str]]]:
    """The rules, after one pattern that quickly passes over the names that none of them touches."""
    rules = (*_MODEL_RENAMES.get(model_type, ()), *_RENAMES, *(_MULTIMODAL_RENAMES if is_multimodal else ()))
    any_rule = "|".join(pattern if pattern[0] == "^" else f".*{pattern}" for pattern, _ in rules)
    return re.compile(any_rule), [(re.compile(pattern), new) for pattern, new in rules]
