"""How mlx-lm stores a model type: names, stacks, shifted norms, and which settings it reads or fixes."""

import re
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Literal

from weighbridge.families.entries import inherited_tables

# As the value of a setting: a config must state it.
REQUIRED = "required"
# As the value of a setting: it follows from the number of heads, or from the hidden size over that.
DERIVED = "derived"
_ONE_EXPERT = re.compile(r"(.*\.\d+\.)(.+\.experts\.)(\d{1,9})(\..+)")
_IN_LAYER = re.compile(r"(.*\.\d+\.)(.+)")


@dataclass(frozen=True)
class MlxEntry:
    """Each table of names goes from mlx-lm's to those of a Hugging Face checkpoint."""

    model_type: str
    # The settings that mlx-lm reads, and what it assumes of each that a config lacks.
    reads: dict[str, Any]
    # Settings that it ignores, and the value that it computes with. False also stands for null.
    fixed: dict[str, Any]
    # What transformers assumes of a setting that a config lacks, where that is not the fixed value.
    defaults: dict[str, Any]
    # The kinds of RoPE besides the plain one that mlx-lm applies.
    ropes: list[str]
    # What it makes of `rope_parameters`, in which transformers 5 keeps `rope_theta` and `rope_scaling`.
    rope_parameters: Literal["ignored", "second", "only"] = "ignored"
    # The setting that it reads in place of `layer_types`: each n-th layer has full attention.
    period: str | None = None
    # The kinds of layer that it looks for in `layer_types`. It stops if one is not there.
    needed_layers: list[str] = field(default_factory=list)
    # Settings of a wrapper's decoder that it takes from the top of the config.
    outer: list[str] = field(default_factory=list)
    # Whether the head is the embedding, a tensor of its own, whichever is stored, or as the config says.
    head: Literal["tied", "stored", "present", "declared"] = "declared"
    # The beginnings of names.
    names: dict[str, str] = field(default_factory=dict)
    # The modules of a layer that have an axis of experts. `#` is an expert's number.
    stacks: dict[str, str] = field(default_factory=dict)
    # The beginnings of the names that it passes over. Those tensors are stored as they are.
    skipped: list[str] = field(default_factory=list)
    # If set, norms are stored with their offset added, and convolutions as `[channels, width, 1]`. This is
    # what the loader tells such a folder by: its stacked experts, or its turned convolutions.
    shifted_when: Literal["stacked", "turned"] | None = None

    def is_skipped(self, name: str) -> bool:
        return name.startswith(tuple(self.skipped))

    def original_name(self, stored: str) -> str:
        return _with_beginning(stored, self.names)

    def stored_name(self, original: str) -> str:
        return _with_beginning(original, {theirs: ours for ours, theirs in self.names.items()})

    def member_of(self, stack: str) -> str | None:
        """For a module with an axis of experts, the module of one expert, with `#` for its number."""
        match = _IN_LAYER.fullmatch(stack) if self.stacks else None
        return match[1] + self.stacks[match[2]] if match and match[2] in self.stacks else None

    def stack_of(self, module: str) -> tuple[str, int] | None:
        """For the module of one expert, its stack and its place there."""
        if match := _ONE_EXPERT.fullmatch(module):
            for stack, member in self.stacks.items():
                if member == f"{match[2]}#{match[4]}":
                    return match[1] + stack, int(match[3])
        return None


@cache
def mlx_entries() -> dict[str, MlxEntry]:
    """By model type."""
    return {name: MlxEntry(name, **fields) for name, fields in inherited_tables("mlx.toml").items()}


def mlx_entry(config: dict[str, Any]) -> MlxEntry | None:
    return mlx_entries().get(str(config.get("model_type")))


def _with_beginning(name: str, beginnings: dict[str, str]) -> str:
    old = next(filter(name.startswith, beginnings), None)
    return name if old is None else beginnings[old] + name.removeprefix(old)
