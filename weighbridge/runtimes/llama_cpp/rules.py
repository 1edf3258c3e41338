"""What llama.cpp refuses or gets wrong in a GGUF file that can be read."""

from collections.abc import Iterator

import numpy as np

from weighbridge.families.gguf import gguf_entries
from weighbridge.ir.findings import Finding
from weighbridge.runtimes.deployment import Deployment
from weighbridge.runtimes.problems import Effect, Problem, limit
from weighbridge.runtimes.stored import Stored, Use
from weighbridge.storage.containers.gguf import Metadata

REWRITE = "Convert the original model again with `--to gguf`."
_FLOAT_KEYS = ("epsilon", "softcapping", "freq_base")


def metadata_of(stored: Stored) -> Metadata:
    return stored.source.metadata or {}


def own_activations(use: Use, deployment: Deployment) -> Iterator[Problem]:
    if use.scheme.activations:
        message = (
            "llama.cpp rounds activations in its own way, and on a CPU it ignores the stored input scales"
        )
        yield limit(message, None, Effect.CAVEAT, use.scheme.activations)


def key_types(stored: Stored, deployment: Deployment) -> Iterator[Problem]:
    """llama.cpp converts no number: a size must be u32, and a fraction f32."""
    entry = gguf_entries()[stored.checkpoint.config["model_type"]]
    for name in (*entry.keys, "rope.freq_base", "rope.dimension_count"):
        value = metadata_of(stored).get(key := f"{entry.architecture}.{name}")
        wanted = np.dtype(np.float32 if name.endswith(_FLOAT_KEYS) else np.uint32)
        if name != "vocab_size" and isinstance(value, np.generic) and value.dtype != wanted:
            yield rejected("a key has a type that llama.cpp does not read there", key, wanted, value.dtype)


def float32_vectors(stored: Stored, deployment: Deployment) -> Iterator[Problem]:
    tensors = stored.source.tensors.items()
    vectors = ((name, tensor) for name, tensor in tensors if name.endswith(("norm.weight", ".bias")))
    if narrow := [name for name, tensor in vectors if tensor.dtype != "F32"]:
        yield rejected("llama.cpp aborts on a norm or a bias that is not F32", None).at(narrow)


def both_kinds_of_attention(stored: Stored, deployment: Deployment) -> Iterator[Problem]:
    config = stored.checkpoint.config
    entry = gguf_entries()[config["model_type"]]
    has_window = metadata_of(stored).get(f"{entry.architecture}.attention.sliding_window")
    period = metadata_of(stored).get(f"{entry.architecture}.attention.sliding_window_pattern")
    period = int(period) if isinstance(period, np.integer) else entry.window_period or 0
    if not entry.window_period or not (has_window or "sliding_window" in entry.unstated):
        return
    if not 0 < period <= config["num_hidden_layers"]:
        yield limit("llama.cpp aborts on a model whose layers all have a sliding window", None)
    elif period == 1:
        yield limit("llama.cpp aborts on such a model if none of its layers has a sliding window", None)


def head_size(stored: Stored, deployment: Deployment) -> Iterator[Problem]:
    config = stored.checkpoint.config
    if not gguf_entries()[config["model_type"]].loads_heads(config):
        message = "llama.cpp loads this architecture only if head_dim is the hidden size over the heads"
        yield limit(message, None, found=config["head_dim"])


def global_scales(stored: Stored, deployment: Deployment) -> Iterator[Problem]:
    entry = gguf_entries()[stored.checkpoint.config["model_type"]]
    scales = (name for name in stored.source.tensors if name.startswith("blk.") and name.endswith(".scale"))
    if ignored := [name for name in scales if name.split(".")[-2] not in entry.scaled]:
        message = "llama.cpp loads this global scale, and runs the layer without it"
        yield limit(message, "Choose another --scheme, such as q4_0 or mxfp4.", Effect.UNAPPLIED).at(ignored)


def rounded_yarn(stored: Stored, deployment: Deployment) -> Iterator[Problem]:
    config = stored.checkpoint.config
    if (config.get("rope_scaling") or config.get("rope_parameters") or {}).get("truncate") is False:
        message = "llama.cpp rounds the bounds of YaRN's ramp, and this model does not, so logits differ"
        yield limit(message, None, Effect.CAVEAT)


def tokenizer(stored: Stored, deployment: Deployment) -> Iterator[Problem]:
    # The `gguf` package is slow to import, and every command finds the runtimes.
    from weighbridge.runtimes.llama_cpp.tokenizer_rules import tokenizer_problems

    return tokenizer_problems(stored)


def rejected(message: str, key: str | None, expected: object = None, found: object = None) -> Problem:
    wanted, stored = (None if value is None else str(value) for value in (expected, found))
    finding = Finding("gguf-rejected", "warning", message, None, key, wanted, stored, REWRITE)
    return Problem(Effect.REJECTED, finding)
