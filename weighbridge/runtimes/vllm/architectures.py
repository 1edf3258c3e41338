"""What vLLM builds for each architecture: which layer takes each stored matrix, and under what name.

`architectures.json` is recorded from vLLM's own load by `python -m tests.conformance.record_vllm`.
"""

import json
import re
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, lru_cache
from importlib.resources import files
from typing import Any

from weighbridge.families import Family, Role, family_of
from weighbridge.families.sizes import count
from weighbridge.ir.checkpoint import Json, text_config
from weighbridge.ir.name_order import first_of_its_kind, indices_of
from weighbridge.runtimes.common.layers import EXPERT_PARTS, Kind, Layer, bank_layer, usual_layer
from weighbridge.runtimes.common.servers import class_of
from weighbridge.runtimes.vllm.renames import Mapper, renamed, touched_names

SKIPPED = "skipped"


@dataclass(frozen=True)
class Architecture:
    # The model's own comes first, and then those of its parts.
    mappers: list[Mapper] = field(default_factory=list)
    # The parts of each fused layer, as the config is told of them. None: the usual ones.
    fused: dict[str, list[str]] | None = None
    # By `key`: a kind or `SKIPPED`, and then the layer's name if it is not the key. `#` stands for an index.
    layers: dict[str, str] = field(default_factory=dict)
    # The keys of fused layers that are built before the config is told of their parts.
    asked_whole: list[str] = field(default_factory=list)
    # The banks of experts, and the matrices of one expert.
    banks: list[str] = field(default_factory=list)
    expert_parts: tuple[str, ...] = EXPERT_PARTS
    # Of the common activations, those that the class raises on, and those in whose place it computes SiLU.
    activation_key: str = ""
    refused_activations: list[str] = field(default_factory=list)
    ignored_activations: list[str] = field(default_factory=list)
    is_refused: bool = False
    # The number of blocks. In a name, `+` stands for a block's index plus this.
    depth: int = 0

    def key(self, module: str) -> str:
        """One key for all of a module's indices, and for each spelling of it that vLLM accepts."""
        return first_of_its_kind(self._renamed(module))

    def layer(self, family: Family, module: str) -> Layer | None:
        """The layer of a stored matrix. One that was not recorded is taken to be built in the usual way."""
        if bank := family.expert_bank(module):
            return bank_layer(self._bank(bank), tuple(self.expert_parts))
        name = self._renamed(module)
        kind, has_name, template = self.layers.get(first_of_its_kind(name), "").partition(" ")
        if kind in ("", SKIPPED) and family.is_served_dense(module):
            return Layer(Kind.PLAIN, module)
        if kind == SKIPPED and family.role(module) is not Role.DRAFT:
            return None
        if kind and kind != SKIPPED:
            layer = self._layer(Kind(kind), self._filled(template, name) if has_name else name)
            return replace(layer, parts=()) if first_of_its_kind(name) in self.asked_whole else layer
        usual = usual_layer(family, module)
        if self.fused is None:
            return usual
        parent, dot, leaf = name.rpartition(".")
        fused = next((whole for whole, parts in self.fused.items() if leaf in parts), leaf)
        return self._layer(usual.kind, f"{parent}{dot}{fused}")

    @property
    def early_towers(self) -> tuple[str, ...]:
        """Prefixes of what is built before the decoder's mapper has renamed the config's entries."""
        return tuple({key.partition(".")[0] + "." for key in self.asked_whole if len(self.mappers) > 1})

    def is_recorded(self, module: str) -> bool:
        return self.key(module) in self.layers

    def _renamed(self, module: str) -> str:
        tensor = f"{module}.weight"
        return (
            renamed(tensor, self.mappers[:1]).removesuffix(".weight")
            if self._touched.search(tensor)
            else module
        )

    @cached_property
    def _touched(self) -> re.Pattern[str]:
        return touched_names(self.mappers[0] if self.mappers else ())

    def _layer(self, kind: Kind, name: str) -> Layer:
        leaf = name.rpartition(".")[2]
        return Layer(kind, name, tuple(name.replace(leaf, part) for part in (self.fused or {}).get(leaf, ())))

    def _bank(self, stored: str) -> str:
        name = self._renamed(f"{stored}.0.member").removesuffix(".0.member")
        if first_of_its_kind(name) in (bank.replace("#", "0") for bank in self.banks):
            return name
        # A draft layer's bank lies outside the decoder, and keeps its name.
        inside = (bank for bank in self.banks if _ends_alike(bank.partition("#")[0], name))
        return self._filled(next(inside, name), name)

    def _filled(self, template: str, name: str) -> str:
        for index in indices_of(name):
            template = template.replace("+", str(int(index[:9]) + self.depth)).replace("#", index, 1)
        return template


def _ends_alike(blocks: str, name: str) -> bool:
    """Whether the name lies in these blocks, whichever of the two has the longer way to them."""
    own = re.split(r"(?<=\.)\d", name)[0]
    return blocks.endswith(own) or own.endswith(blocks)


def architecture_of(config: Json) -> Architecture:
    """vLLM goes by the class that a config names. Of one that was not recorded, the usual is assumed."""
    depth = count(text_config(config), "num_hidden_layers")
    return _architecture(class_of(config), family_of(config).model_type, depth)


@lru_cache(maxsize=64)
def _architecture(name: str | None, model_type: str, depth: int) -> Architecture:
    rows = [row for row in _rows() if (name in row["classes"] if name else model_type in row["model_types"])]
    row = min(
        rows, key=lambda row: (model_type not in row["model_types"], -len(row["model_types"])), default={}
    )
    facts = {key: value for key, value in row.items() if key not in ("classes", "model_types")}
    return Architecture(**facts, depth=depth)


@cache
def _rows() -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = json.loads((files(__package__) / "architectures.json").read_bytes())
    return rows
