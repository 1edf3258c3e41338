"""Checkpoints of random codes, with Llama-8B's layer shapes or with very many small experts."""

import json
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np

from weighbridge.execution.runner import Threads
from weighbridge.formats.adapter import Target
from weighbridge.formats.registry import ADAPTERS
from weighbridge.ir.checkpoint import Checkpoint, Origin
from weighbridge.ir.dtypes import NUMPY, ceil_div
from weighbridge.ir.scheme import FP4, FP8, NVFP4_ACTIVATIONS, Activations, Scheme, integer
from weighbridge.ir.tensor import Computed, InMemory, Tensor
from weighbridge.ir.weight import Codes, Factor, Packing, StaticScale, Weight
from weighbridge.storage.output.writer import FilePlan, write_pieces

HIDDEN, INNER, KEYS, VOCABULARY = 4096, 14336, 1024, 1024
SHAPES = {
    "self_attn.q_proj": (HIDDEN, HIDDEN),
    "self_attn.k_proj": (KEYS, HIDDEN),
    "self_attn.v_proj": (KEYS, HIDDEN),
    "self_attn.o_proj": (HIDDEN, HIDDEN),
    "mlp.gate_proj": (INNER, HIDDEN),
    "mlp.up_proj": (INNER, HIDDEN),
    "mlp.down_proj": (HIDDEN, INNER),
}
W4 = Scheme(integer(4), 1, 128, "BF16")
# The format, the scheme and the layout of each kind of input.
KINDS = {
    "w4": ("compressed-tensors", W4, Packing.STREAM),
    "w2-in-w4": ("compressed-tensors", W4, Packing.STREAM),
    "old-w3": ("compressed-tensors", replace(W4, element=integer(3)), Packing.PADDED_WORDS),
    "gptq": ("gptq", replace(W4, scale_dtype="F16"), Packing.COLUMN_STREAM),
    "awq": ("awq", replace(W4, scale_dtype="F16", zero="int"), Packing.INTERLEAVED),
    "fp8": ("fp8", Scheme(FP8, 128, 128, "F32", activations=Activations(FP8, "group", 128)), Packing.STREAM),
    "modelopt": (
        "modelopt",
        Scheme(FP4, 1, 16, "F8_E4M3", None, "tensor", activations=NVFP4_ACTIVATIONS),
        Packing.STREAM,
    ),
}
_POOL = 1 << 22
_RANDOM = np.random.default_rng(0)
_BYTES = _RANDOM.integers(0, 256, _POOL, np.uint8)


def repeating(pool: np.ndarray, dtype: str, shape: tuple[int, ...]) -> Tensor:
    """Draws on one pool of random values, since making gigabytes of them takes longer than the benchmark."""
    values, offset = pool.view(NUMPY[dtype]), int(_RANDOM.integers(1000))

    def produce(start: int, stop: int) -> np.ndarray:
        return np.resize(values[offset + start % 1000 :], (stop - start, *shape[1:]))

    return Computed(dtype, shape, produce)


def quantized(name: str, shape: tuple[int, int], scheme: Scheme, layout: Packing, pools: dict) -> Weight:
    (rows, columns), bits = shape, scheme.element.bits
    words = {
        Packing.STREAM: (rows, columns * bits // 32),
        Packing.PADDED_WORDS: (rows, ceil_div(columns, 32 // bits)),
        Packing.COLUMN_STREAM: (columns * bits // 32, rows),
        Packing.INTERLEAVED: (columns, rows // 8),
    }[layout]
    grid = scheme.grid(rows, columns)
    return Weight(
        name,
        shape,
        scheme,
        Codes(repeating(pools["codes"], "I32", words), layout, bits, rows, columns),
        repeating(pools["scales"], scheme.scale_dtype, grid),
        zeros=repeating(pools["zeros"], "U8", grid) if scheme.zero else None,
        global_scale=Factor.of(1e-2) if scheme.global_scale else None,
        input_scale=StaticScale(Factor.of(0.01))
        if scheme.activations and scheme.activations.static
        else None,
    )


def pools_for(scheme: Scheme, narrow: bool = False) -> dict:
    scales = _RANDOM.uniform(0.5, 2, _POOL) * (1 if scheme.global_scale else 0.005)
    codes = (_BYTES & 0x33) + np.uint8(0x66) if narrow else _BYTES
    if scheme.element == FP8:
        codes, scales = InMemory("F8_E4M3", _RANDOM.normal(0, 64, _POOL)).read().view(np.uint8), scales / 16
    return {
        "codes": codes,
        "scales": InMemory(scheme.scale_dtype, scales).read(),
        "zeros": _BYTES % 4 + np.uint8(6),
    }


def llama(kind: str, gigabytes: float) -> tuple[Checkpoint, str]:
    format_name, scheme, layout = KINDS.get(kind, ("dense", W4, Packing.STREAM))
    dtype = "F16" if scheme.scale_dtype == "F16" else "BF16"
    bits = (
        16
        if kind == "dense"
        else scheme.element.bits
        + 8 * NUMPY[scheme.scale_dtype].itemsize / scheme.cell_columns / scheme.cell_rows
    )
    layers = max(round(gigabytes * 8e9 / bits / sum(rows * columns for rows, columns in SHAPES.values())), 1)
    pools, dense = (
        pools_for(scheme, kind == "w2-in-w4"),
        InMemory(dtype, _RANDOM.normal(0, 0.02, _POOL)).read(),
    )
    matrices = {f"model.layers.{n}.{part}": shape for n in range(layers) for part, shape in SHAPES.items()}
    weights = (
        {}
        if kind == "dense"
        else {name: quantized(name, shape, scheme, layout, pools) for name, shape in matrices.items()}
    )
    matrices |= dict.fromkeys(("model.embed_tokens", "lm_head"), (VOCABULARY, HIDDEN))
    tensors = {
        f"{name}.weight": repeating(dense, dtype, shape)
        for name, shape in matrices.items()
        if name not in weights
    }
    norms = [
        f"model.layers.{n}.{norm}_layernorm" for n in range(layers) for norm in ("input", "post_attention")
    ]
    tensors |= {f"{name}.weight": InMemory(dtype, np.ones(HIDDEN)) for name in (*norms, "model.norm")}
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "dtype": "float16" if dtype == "F16" else "bfloat16",
        "vocab_size": VOCABULARY,
        "hidden_size": HIDDEN,
        "intermediate_size": INNER,
        "num_hidden_layers": layers,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "tie_word_embeddings": False,
    }
    return Checkpoint(format_name, Origin("", Path()), config, weights, tensors), dtype


def experts(tensor_count: float) -> tuple[Checkpoint, str]:
    """128 experts a layer, each matrix 32 x 128. Every third layer uses only two of its four bits."""
    layers = round(tensor_count / (128 * 9))
    pools = [pools_for(W4, narrow) for narrow in (True, False, False)]
    names = {
        f"model.layers.{layer}.mlp.experts.{expert}.{part}_proj": pools[layer % 3]
        for layer in range(layers)
        for expert in range(128)
        for part in ("gate", "up", "down")
    }
    small = [{part: pool[:8192] for part, pool in pool_set.items()} for pool_set in pools]
    by_identity = {id(pool_set): cut for pool_set, cut in zip(pools, small, strict=True)}
    weights = {
        name: quantized(name, (32, 128), W4, Packing.STREAM, by_identity[id(p)]) for name, p in names.items()
    }
    return Checkpoint("compressed-tensors", Origin("", Path()), {"dtype": "bfloat16"}, weights, {}), "BF16"


def generate(kind: str, amount: float, folder: Path, shards: int) -> None:
    model, dtype = experts(amount) if kind == "experts" else llama(kind, amount)
    output = ADAPTERS[model.format].write(model, Target(dtype))
    if kind == "old-w3":
        output.tensors |= {
            f"{name}.weight_packed": weight.codes.tensor for name, weight in model.weights.items()
        }
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(output.config))
    for name, content in output.files.items():
        (folder / name).write_bytes(content)
    modules = sorted({name.rpartition(".")[0] for name in output.tensors})
    files = {
        module: f"model-{n * shards // len(modules) + 1:05d}-of-{shards:05d}.safetensors"
        for n, module in enumerate(modules)
    }
    weight_map = {name: files[name.rpartition(".")[0]] for name in output.tensors}
    (folder / "model.safetensors.index.json").write_text(
        json.dumps({"metadata": {}, "weight_map": weight_map})
    )

    def write(file: str) -> None:
        plan = FilePlan.safetensors(
            {name: t for name, t in output.tensors.items() if weight_map[name] == file}
        )
        plan.create(folder / file)
        write_pieces(folder / file, list(plan.pieces()))

    list(Threads().map(write, set(files.values())))


if __name__ == "__main__":
    generate(sys.argv[1], float(sys.argv[2]), Path(sys.argv[3]), int(sys.argv[4]))
