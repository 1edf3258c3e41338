"""How GGUF stores a model type: names, the order of rows, and which settings llama.cpp reads or fixes."""

from dataclasses import dataclass, field
from functools import cache
from typing import Any, Literal

from weighbridge.families.entries import inherited_tables

_EXPERT_COUNT = "expert_count"


@dataclass(frozen=True)
class GgufEntry:
    """Tensors go by GGUF's names, without `blk.N.` and `.weight`. Settings go by transformers' names."""

    model_type: str
    # The value of `general.architecture`.
    architecture: str
    # The module of each tensor outside the layers, and of each inside one. `#` is an expert's number.
    names: dict[str, str]
    layer: dict[str, str]
    # The setting that each key under `ARCHITECTURE.` holds.
    keys: dict[str, str]
    # Settings that no key holds, and the value that llama.cpp computes with.
    fixed: dict[str, Any]
    # What transformers assumes of a setting that a config lacks, where that is not the fixed value.
    defaults: dict[str, Any]
    # The kinds of RoPE besides the plain one that llama.cpp applies.
    ropes: list[str]
    # What llama.cpp assumes of a setting whose key a file lacks.
    unstated: dict[str, Any] = field(default_factory=dict)
    # The tensors that have a bias when a setting is on, or `always`.
    biases: dict[str, list[str]] = field(default_factory=dict)
    # The tensors whose `.scale` llama.cpp b9222 was seen to apply. It may ignore that of others.
    scaled: list[str] = field(default_factory=list)
    # The tensors in which the two halves of each head's rows alternate.
    pairs_rotary_rows: list[str] = field(default_factory=list)
    # Every layer but each n-th has a sliding window. None: llama.cpp applies no window.
    window_period: int | None = None
    # With this many layers, queries are scaled by the hidden size over the heads, not by the head's size.
    wide_query_layers: int | None = None
    # Whether llama.cpp takes the head from the embedding, from a tensor of its own, or from whichever exists.
    head: Literal["tied", "stored", "either"] = "either"
    # Whether llama.cpp sizes the queries by the hidden size, whatever the keys say of a head's size.
    square_queries: bool = False
    # No key says whether YaRN rounds its bounds, so a file is read as the published models have it.
    yarn_truncates: bool = True

    @property
    def has_experts(self) -> bool:
        return _EXPERT_COUNT in self.keys

    def loads_heads(self, settings: dict[str, Any]) -> bool:
        """Whether llama.cpp has a place for heads of this size."""
        width = (settings.get("head_dim") or 0) * settings["num_attention_heads"]
        return not self.square_queries or width in (0, settings["hidden_size"])


@cache
def gguf_entries() -> dict[str, GgufEntry]:
    """By model type. Of those that share an architecture, the first is the one that a file is read as."""
    return {name: GgufEntry(name, **fields) for name, fields in inherited_tables("gguf.toml").items()}


def entry_for_architecture(architecture: str, has_experts: bool) -> GgufEntry | None:
    entries = [entry for entry in gguf_entries().values() if entry.architecture == architecture]
    return min(entries, key=lambda entry: entry.has_experts != has_experts, default=None)
