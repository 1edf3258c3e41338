"""Small checkpoints on disk, made without torch."""

import hashlib
import json

import numpy as np

import weighbridge
from tests.support.weights import random_weight
from weighbridge.formats.adapter import Target
from weighbridge.formats.registry import ADAPTERS
from weighbridge.ir.checkpoint import Checkpoint, Origin
from weighbridge.ir.dtypes import CONFIG_NAMES
from weighbridge.ir.scheme import Scheme, integer
from weighbridge.ir.tensor import InMemory
from weighbridge.storage.output.writer import FilePlan, write_pieces

W4 = Scheme(integer(4), 1, 64, "BF16")
DOWN = "model.layers.0.mlp.down_proj"
QKV = [f"model.layers.0.self_attn.{name}_proj" for name in "qkv"]


def save_tensors(folder, tensors, config):
    folder.mkdir(parents=True, exist_ok=True)
    plan = FilePlan.safetensors(tensors)
    plan.create(folder / "model.safetensors")
    write_pieces(folder / "model.safetensors", list(plan.pieces()))
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def save_weights(folder, format_name, weights, tensors=None, dtype="BF16"):
    """The weights as they are, through the format's adapter and no planner."""
    config = {"dtype": CONFIG_NAMES[dtype]}
    model = Checkpoint(format_name, Origin("", folder), config, {w.name: w for w in weights}, tensors or {})
    output = ADAPTERS[format_name].write(model, Target(dtype))
    return save_tensors(folder, output.tensors, output.config)


def one_layer(folder, scheme=W4, shape=(64, 128), format_name="compressed-tensors", **options):
    return save_weights(folder, format_name, [random_weight(scheme, shape, name=DOWN, **options)])


def dense_llama(folder, layers=2, hidden=128, inner=256, dtype="BF16", seed=0, bias=False):
    rng = np.random.default_rng(seed)
    shapes = {"model.embed_tokens": (64, hidden), "lm_head": (64, hidden), "model.norm": (hidden,)}
    for layer in range(layers):
        parts = {f"self_attn.{name}_proj": (hidden, hidden) for name in "qkvo"}
        parts |= {
            "mlp.gate_proj": (inner, hidden),
            "mlp.up_proj": (inner, hidden),
            "mlp.down_proj": (hidden, inner),
        }
        parts |= {"input_layernorm": (hidden,), "post_attention_layernorm": (hidden,)}
        shapes |= {f"model.layers.{layer}.{part}": shape for part, shape in parts.items()}
    tensors = {
        f"{module}.weight": InMemory(dtype, rng.normal(len(shape) == 1, 0.05, shape))
        for module, shape in shapes.items()
    }
    for module in [module for module in shapes if bias and "self_attn" in module]:
        tensors[f"{module}.bias"] = InMemory(dtype, rng.normal(0, 0.1, hidden))
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "dtype": CONFIG_NAMES[dtype],
        "vocab_size": 64,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": 2,
        "attention_bias": bias,
        "tie_word_embeddings": False,
    }
    return save_tensors(folder, tensors, config)


def contents(path):
    """Every file's bytes, by relative path."""
    return {
        str(file.relative_to(path)): file.read_bytes() for file in sorted(path.rglob("*")) if file.is_file()
    }


def stored_bytes(path):
    """Every tensor's dtype, shape and bytes, as the safetensors library reads them."""
    from safetensors import deserialize

    return {
        name: entry for shard in path.glob("*.safetensors") for name, entry in deserialize(shard.read_bytes())
    }


def schemes_of(path):
    return {name: str(weight.scheme) for name, weight in weighbridge.open(path).weights.items()}


def codes_of(report, severity="error"):
    return {finding.code for finding in report.findings if finding.severity == severity}


def largest_change(found, wanted):
    """By the plain reference decoder, relative to each layer's largest weight."""
    pairs = ((found.dequantize(module), wanted.dequantize(module)) for module in wanted.weights)
    return max(np.abs(ours - theirs).max() / (np.abs(theirs).max() or 1) for ours, theirs in pairs)


def weights_digest(checkpoint):
    """Of every module's values, in float16 so that the last bits of a float64 product do not count."""
    digest = hashlib.sha256(" ".join(sorted(checkpoint.tensors)).encode())
    for module in sorted(checkpoint.weights):
        digest.update(module.encode() + (checkpoint.dequantize(module).astype(np.float16) + 0).tobytes())
    return digest.hexdigest()
