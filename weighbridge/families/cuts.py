"""How servers share a model among several GPUs: along which axis of each matrix, and in whole heads."""

from enum import Enum

from weighbridge.families.sizes import count
from weighbridge.ir.checkpoint import Json, text_config


class Cut(Enum):
    ROWS = "rows"
    # By rows too, but with more GPUs than KV heads each head is copied.
    KV_HEADS = "KV heads"
    COLUMNS = "columns"


_LAST_NAMES = {
    Cut.KV_HEADS: "k_proj v_proj wk wv",
    Cut.ROWS: """q_proj wq qkv_proj query_key_value q_b_proj kv_b_proj in_proj_qkvz in_proj_qkv in_proj_z
        gate_proj up_proj gate_up_proj w1 w3 fc1 dense_h_to_4h c_fc c_fc_0 c_fc_1 input_linear""",
    Cut.COLUMNS: "o_proj wo out_proj dense down_proj w2 fc2 dense_4h_to_h c_proj output_linear",
}
_CUTS = {name: cut for cut, names in _LAST_NAMES.items() for name in names.split()}
# The heads of recurrent layers, which are never copied.
_RECURRENT_HEADS = ("linear_num_key_heads", "linear_num_value_heads", "mamba_n_heads", "mamba_num_heads")


def cut_of(module: str) -> Cut | None:
    """None: every GPU holds the whole matrix, or nothing is known of it."""
    return _CUTS.get(module.rpartition(".")[2])


def attention_heads(config: Json) -> tuple[int, int]:
    """Of queries, and of keys and values."""
    decoder = text_config(config)
    heads = count(decoder, "num_attention_heads", "n_head", "n_heads")
    kv_heads = count(decoder, "num_key_value_heads", "multi_query_group_num", "num_attention_groups")
    return heads, kv_heads or heads


def recurrent_heads(config: Json) -> dict[str, int]:
    """By the setting that counts them."""
    return {key: heads for key in _RECURRENT_HEADS if (heads := count(text_config(config), key))}


def mamba_groups(config: Json) -> int:
    """The groups of heads that share a state in a Mamba-2 mixer. 0 in any other model."""
    return count(text_config(config), "mamba_n_groups", "mamba_ngroups", "n_groups")
