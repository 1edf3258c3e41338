"""The questions that the rest of the package asks about a model's modules, by their stored names."""

import re
from collections import defaultdict
from collections.abc import Iterable
from enum import StrEnum
from functools import lru_cache

from weighbridge.families import name_rules
from weighbridge.ir.checkpoint import Json, text_config

_EXPERT = re.compile(r"(.*\bexperts)\.\d+\.")
_INDEX = re.compile(r"(?<=\.)\d+(?=\.|$)")


class Role(StrEnum):
    ATTENTION = "attention"
    MLP = "mlp"
    EXPERT = "expert"
    ROUTER = "router"
    TOWER = "tower"
    DRAFT = "draft"
    EMBEDDING = "embedding"
    HEAD = "head"
    OTHER = "other"


class Family:
    def __init__(self, model_type: str, declared_tie: bool | None, is_multimodal: bool) -> None:
        self.model_type, self.is_known = model_type, False
        # The module of the head, whether or not it has a tensor of its own.
        self.head = name_rules.TIED_HEADS.get(model_type, name_rules.HEAD)
        self.ties_head = bool(declared_tie)
        self._renames = name_rules.renames(model_type, is_multimodal)
        self._roles: dict[str, Role] = {}

    def role(self, module: str) -> Role:
        template = _INDEX.sub("0", module)
        if template not in self._roles:
            self._roles[template] = Role(name_rules.role(template))
        return self._roles[template]

    def is_embedding(self, module: str) -> bool:
        """Whether the matrix is a table that is looked up, in any part of the model."""
        return name_rules.is_embedding(module)

    def is_head(self, module: str) -> bool:
        return name_rules.is_head(module)

    def is_block_linear(self, module: str) -> bool:
        """Whether a matrix is one that is quantized by default: a projection inside a decoder block."""
        return name_rules.is_block_linear(module)

    def is_transposed(self, module: str) -> bool:
        """Whether the dense weight is stored `[in, out]`, as a Conv1D's is."""
        return self.model_type in name_rules.CONV1D_MODELS and self.is_block_linear(module)

    def norm_offset(self, tensor_name: str) -> int | None:
        """What a norm adds to this weight before it multiplies by it. None: not known."""
        return None

    def fused_name(self, module: str) -> str | None:
        """The matrix that servers fuse this module into: `...qkv_proj` for `...k_proj`."""
        parent, dot, leaf = module.rpartition(".")
        return f"{parent}{dot}{name_rules.FUSED_NAME[leaf]}" if leaf in name_rules.FUSED_NAME else None

    def fused_parts(self, fused: str) -> tuple[str, ...]:
        """The modules that a fused matrix is made of, in their order. Empty if it is not fused."""
        parent, dot, leaf = fused.rpartition(".")
        return tuple(f"{parent}{dot}{part}" for part in name_rules.FUSED_PARTS.get(leaf, ()))

    def fused_sets(self, modules: Iterable[str]) -> list[list[str]]:
        """The modules, grouped by the matrix that they are fused into."""
        sets: dict[str, list[str]] = defaultdict(list)
        for module in modules:
            sets[self.fused_name(module) or module].append(module)
        return list(sets.values())

    def expert_bank(self, module: str) -> str | None:
        """`...mlp.experts` for `...mlp.experts.3.up_proj`."""
        match = _EXPERT.match(module)
        return match[1] if match else None

    def serving_unit(self, module: str) -> str:
        """The name under which a server picks this module's scheme. All experts of a layer share one."""
        return self.expert_bank(module) or self.fused_name(module) or module

    def loader_names(self, modules: Iterable[str]) -> set[str]:
        """The modules, and what loaders call them: they match a config against their own names."""
        any_rule, rules = self._renames
        names = set(modules)
        renamed = set(filter(any_rule.match, names))
        for pattern, new in rules if renamed else ():
            renamed |= {pattern.sub(new, name) for name in renamed}
        return names | renamed

    def served_names(self, modules: Iterable[str]) -> set[str]:
        """The same, with the fused matrices and expert banks under which servers look them up."""
        names = set(modules)
        units = {unit for name in names for unit in (self.fused_name(name), self.expert_bank(name)) if unit}
        return self.loader_names(names | units)


_family = lru_cache(maxsize=64)(Family)


def family_of(config: Json) -> Family:
    """The family of the model that a `config.json` describes. Any config has one."""
    tie = config.get("tie_word_embeddings", text_config(config).get("tie_word_embeddings"))
    declared = None if tie is None else bool(tie)
    return _family(str(config.get("model_type") or ""), declared, "vision_config" in config)
