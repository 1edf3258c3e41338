"""The fixture sidecars' Llama, with weights, and a way to plant faults in JSON files."""

import json

import numpy as np
from safetensors.numpy import save_file

from tests.support.fixtures import writable_copy

FUSED, TURBOKV, QJL, POLAR = (
    "fused_turboquant.json",
    "turboquant.json",
    "qjl_config.json",
    "polarquant_config.json",
)
ABSENT = object()


def sidecar_folder(tmp_path, name="era3-file-hashes", keep=None):
    folder = writable_copy(f"turboquant/sidecars/{name}", tmp_path)
    for file in folder.iterdir():
        if keep is not None and file.name not in (*keep, "config.json"):
            file.unlink()
    return folder


def read(path):
    return json.loads(path.read_text())


def edit(path, changes):
    """`changes` maps dotted paths to new values, or to ABSENT."""
    document = read(path)
    for place, value in changes.items():
        *parents, key = place.split(".")
        section = document
        for parent in parents:
            section = section[parent]
        if value is ABSENT:
            section.pop(key, None)
        else:
            section[key] = value
    path.write_text(json.dumps(document))


def add_weights(folder, changes=None, dtype=np.float16):
    """A whole Llama with the fixtures' attention, and otherwise as small as can be."""
    edit(
        folder / "config.json",
        {"hidden_size": 32, "intermediate_size": 32, "vocab_size": 8, "dtype": "float16"},
    )
    shapes = {"model.embed_tokens": (8, 32), "lm_head": (8, 32), "model.norm": (32,)}
    block = {"self_attn.q_proj": (512, 32), "self_attn.o_proj": (32, 512)}
    block |= {f"self_attn.{name}_proj": (256, 32) for name in "kv"}
    block |= {f"mlp.{name}_proj": (32, 32) for name in ("gate", "up", "down")}
    block |= {"input_layernorm": (32,), "post_attention_layernorm": (32,)}
    shapes |= {f"model.layers.{layer}.{name}": shape for layer in range(4) for name, shape in block.items()}
    shapes = {name: shape for name, shape in (shapes | (changes or {})).items() if shape is not ABSENT}
    random = np.random.default_rng(0)
    tensors = {f"{name}.weight": random.normal(0, 0.1, shape).astype(dtype) for name, shape in shapes.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder
