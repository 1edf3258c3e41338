"""What a config promises: the parts of the common decoder families, and their shapes."""

from dataclasses import dataclass

from weighbridge.ir.checkpoint import Json

Shape = tuple[int, ...]

_ATTENTION = tuple(f"self_attn.{part}_proj" for part in "qkvo")
_MLP = ("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj")
_NORMS = ("input_layernorm", "post_attention_layernorm")
_HEAD_NORMS = ("self_attn.q_norm", "self_attn.k_norm")
_MLP_NORMS = ("pre_feedforward_layernorm", "post_feedforward_layernorm")


@dataclass(frozen=True, slots=True)
class Family:
    # The modules that every decoder layer has.
    modules: tuple[str, ...]
    ties_by_default: bool = False
    # The head size of a config that names none. None: the hidden size over the number of heads.
    head_size: int | None = None


_LLAMA = Family((*_ATTENTION, *_MLP, *_NORMS))
FAMILIES = {
    **dict.fromkeys(("llama", "mistral", "ministral", "ministral3", "qwen2", "granite"), _LLAMA),
    **dict.fromkeys(("qwen2_vl", "qwen2_vl_text", "qwen2_5_vl", "qwen2_5_vl_text"), _LLAMA),
    **dict.fromkeys(("mixtral", "qwen2_moe", "glm4_moe"), Family((*_ATTENTION, *_NORMS))),
    **dict.fromkeys(("qwen3", "qwen3_vl_text"), Family((*_LLAMA.modules, *_HEAD_NORMS), head_size=128)),
    "qwen3_moe": Family((*_ATTENTION, *_NORMS, *_HEAD_NORMS)),
    "smollm3": Family(_LLAMA.modules, ties_by_default=True),
    "gemma": Family(_LLAMA.modules, True, 256),
    "gemma2": Family((*_LLAMA.modules, *_MLP_NORMS), True, 256),
    "gemma3_text": Family((*_LLAMA.modules, *_MLP_NORMS, *_HEAD_NORMS), True, 256),
    "olmo2": Family((*_ATTENTION, *_MLP, *_HEAD_NORMS, _NORMS[1], _MLP_NORMS[1])),
    "phi3": Family(("self_attn.qkv_proj", "self_attn.o_proj", "mlp.gate_up_proj", "mlp.down_proj", *_NORMS)),
}


def count(config: Json, *keys: str) -> int:
    """The first of these settings that is a positive whole number, or 0."""
    return next((value for key in keys if type(value := config.get(key)) is int and value > 0), 0)


def expert_count(config: Json) -> int:
    # ERNIE's vision models store a second set of experts, for images, in the same bank.
    sets = 2 if str(config.get("model_type")).startswith("ernie4_5_vl") else 1
    return sets * count(config, "n_routed_experts", "num_experts", "num_local_experts", "moe_num_experts")


def layer_shapes(config: Json, family: Family) -> dict[str, Shape]:
    """Weight shapes by module, with `*` for an expert's number. What the config leaves open is left out."""
    hidden, inner = count(config, "hidden_size"), count(config, "intermediate_size")
    heads = count(config, "num_attention_heads")
    head_size = count(config, "head_dim") or family.head_size or (heads and hidden // heads)
    queries, keys = heads * head_size, count(config, "num_key_value_heads") * head_size
    expert = count(config, "moe_intermediate_size")
    shapes: dict[str, Shape] = {
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.qkv_proj": (keys and queries + 2 * keys, hidden),
        "self_attn.o_proj": (hidden, queries),
        "mlp.gate_up_proj": (2 * inner, hidden),
        "mlp.gate": (expert_count(config), hidden),
        "block_sparse_moe.gate": (expert_count(config), hidden),
        **dict.fromkeys((*_NORMS, *_MLP_NORMS), (hidden,)),
    }
    for prefix, (gate, up, down), width in (
        ("mlp.", ("gate_proj", "up_proj", "down_proj"), inner),
        ("mlp.experts.*.", ("gate_proj", "up_proj", "down_proj"), expert),
        ("block_sparse_moe.experts.*.", ("w1", "w3", "w2"), inner),
    ):
        shapes[prefix + gate] = shapes[prefix + up] = (width, hidden)
        shapes[prefix + down] = (hidden, width)
    return {module: shape for module, shape in shapes.items() if all(shape)}
