"""The questions that the rest of the package asks about a model's modules, by their names in a file."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import TypeVar

from weighbridge.families import name_rules
from weighbridge.families.entries import Entry, Part, Role, entry_of
from weighbridge.families.experts import expert_layout
from weighbridge.families.spelling import Spelling
from weighbridge.ir.checkpoint import Json, text_config
from weighbridge.ir.name_order import template
from weighbridge.ir.remembered import remembered

_TIE = "tie_word_embeddings"
_EXPERT = re.compile(r"(.*\bexperts)\.\d+\.")
_ONE_EXPERT, _FIRST_EXPERT = re.compile(r"experts\.\d+\."), "experts.0."
_HEADLESS_CLASS = re.compile(r"(?<!LMHead)Model'|Classification|Masked|QuestionAnswering|ForCTC")
_USUAL_MEMBERS = ("gate_proj", "up_proj", "down_proj")
_for_each_layer = lru_cache(maxsize=2**15)
T = TypeVar("T")


@remembered
def _as_first_expert(name: str) -> tuple[str, str]:
    """The name with the number 0 for its expert, and the text which that replaced."""
    own = match[0] if (match := _ONE_EXPERT.search(name)) else _FIRST_EXPERT
    return name.replace(own, _FIRST_EXPERT, 1), own


def _for_all_experts(answer: Callable[[str], T]) -> Callable[[str], T]:
    """Works each answer out once for all experts of a layer, since a model may have 200,000 tensors."""
    known = _for_each_layer(answer)
    return lambda name: known(_as_first_expert(name)[0])


class Family:
    """A wrapper, such as a vision model, has one entry for the whole and one for its text decoder."""

    def __init__(
        self, model_type: str, text_type: str, ties: tuple[bool | None, bool | None], is_multimodal: bool
    ) -> None:
        own = entry_of(model_type)
        decoder = own if own and not own.decoder else entry_of(text_type or (own and own.decoder) or "")
        self.model_type, self._is_multimodal = model_type, is_multimodal
        # Whether the decoder's modules are listed. If not, their names are all there is to go by.
        self.is_known = bool(decoder and decoder.embedding)
        self.entry, self.decoder = own or Entry(), decoder or Entry()
        # The head's name in a file, whether or not it has a tensor of its own.
        self.head = (own or self.decoder).head or "lm_head"
        # Whether the head is the embedding. None: neither the config nor an entry says.
        whole_tie, text_tie = ties
        self.ties_head = (
            text_tie if whole_tie is None or (text_tie and self.entry.follows_decoder_tie) else whole_tie
        )
        if self.ties_head is None and self.is_known:
            self.ties_head = self.entry.ties_head or self.decoder.ties_head
        is_swapped = self.decoder is not own and text_type not in ("", self.entry.decoder)
        renames = [*self.entry.renames, *(self.decoder.renames if is_swapped else ())]
        self._parts = self.decoder.parts | self.entry.parts
        self._spelling = Spelling((self.entry.root, self.decoder.root), renames, self._parts)
        self._head_key = self._spelling.key(f"{self.head}.weight")
        members = expert_layout({"model_type": model_type, "text_config": {"model_type": text_type}}).members
        self._members = dict(zip(members, _USUAL_MEMBERS, strict=True)) if len(members) == 3 else {}
        self._fused = self.decoder.fused | self.entry.fused
        self._served_dense = tuple(
            f".{end}" for end in (*self.decoder.served_dense, *self.entry.served_dense)
        )
        self._key = _for_each_layer(self._spelling.key)
        self._part = _for_all_experts(lambda module: self._parts.get(template(self.key(f"{module}.weight"))))
        self._role = _for_all_experts(self._find_role)
        self._is_block_linear = _for_all_experts(self._find_block_linear)
        self._is_served_dense = _for_all_experts(self._find_served_dense)
        self._fused_end = _for_all_experts(self._find_fused_end)
        self._is_embedding = _for_all_experts(self._find_embedding)
        self._other_names = _for_each_layer(self._find_other_names)

    def key(self, tensor_name: str) -> str:
        """The name under which the entries know a tensor, such as `layers.3.mlp.up_proj`."""
        first, own = _as_first_expert(tensor_name)
        return self._key(first).replace(_FIRST_EXPERT, own, 1)

    def part(self, module: str) -> Part | None:
        """What the entries say of the module, if they list it."""
        return self._part(module)

    def may_be_built_like(self, other: "Family") -> bool:
        """False if the entries show other modules, norms, fixed biases or towers."""
        ours, theirs = (
            (
                {key: (part.kind, part.offset, part.bias == "always") for key, part in each._parts.items()},
                each.entry.towers.keys(),
            )
            for each in (self, other)
        )
        return ours == theirs or not (self.is_known and other.is_known)

    def tower(self, tensor_name: str) -> str | None:
        key = f"{self.key(tensor_name)}."
        return next((tower for tower in self.entry.towers if key.startswith(f"{tower}.")), None)

    def role(self, module: str) -> Role:
        return self._role(module)

    def is_embedding(self, module: str) -> bool:
        """Whether the matrix is a table that is looked up, in any part of the model."""
        return self._is_embedding(module)

    def is_token_embedding(self, module: str) -> bool:
        """Whether it is the table that a tied head shares."""
        if self.is_known and self.key(f"{module}.weight") == self.decoder.embedding:
            return True
        return (
            self.part(module) is None
            and self._role(module) is Role.EMBEDDING
            and name_rules.is_token_embedding(module)
        )

    def is_head(self, module: str) -> bool:
        return self._role(module) is Role.HEAD

    def is_block_linear(self, module: str) -> bool:
        """Whether a matrix is a projection inside a decoder block, and no router."""
        return self._is_block_linear(module)

    def is_served_dense(self, module: str) -> bool:
        """Whether servers build this Linear of a block without a quantization config."""
        return self._is_served_dense(module)

    def is_transposed(self, module: str) -> bool:
        """Whether the dense weight is stored `[in, out]`, as a Conv1D's is."""
        part = self.part(module)
        return part is not None and part.kind == "conv1d"

    def norm_offset(self, tensor_name: str) -> int | None:
        """What a norm adds to this weight before it multiplies by it. None: not known."""
        part = self.part(tensor_name.removesuffix(".weight"))
        return part.offset if part else None

    def fused_name(self, module: str) -> str | None:
        """The matrix that servers fuse this module into: `...qkv_proj` for `...k_proj`."""
        ends = self._fused_end(module)
        return ends and module.removesuffix(ends[0]) + ends[1]

    def fused_parts(self, fused: str) -> tuple[str, ...]:
        """The modules that a fused matrix is made of, in their order. Empty if it is not fused."""
        for end, parts in (*self._fused.items(), *name_rules.FUSED_PARTS.items()):
            members = tuple(fused.removesuffix(end) + part for part in parts)
            if f".{fused}".endswith(f".{end}") and self.fused_name(members[0]) == fused:
                return members
        return ()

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

    def transformers_name(self, module: str) -> str:
        """What transformers calls the module in memory, before it joins it with others."""
        return self.loaded_name(f"{module}.weight").removesuffix(".weight")

    def loaded_name(self, tensor_name: str) -> str:
        """The same for a tensor. Two tensors of one such name are two spellings of one parameter."""
        name, root = self._spelling.renamed(tensor_name), f"{self.entry.root}."
        if not self.entry.is_rooted or name.startswith(root):
            return name
        key = template(self.key(tensor_name))
        part = self._parts.get(key) or self._parts.get(key.removesuffix(".bias"))
        is_in_layer = key.partition(".#.")[0] in self.decoder.stacks
        is_below = (
            part.when != "on top" and part.role is not Role.HEAD
            if part
            else is_in_layer or self.tower(tensor_name)
        )
        return root + name if is_below else name

    def loader_names(self, modules: Iterable[str]) -> set[str]:
        """The modules, and what loaders call them: they match a config against their own names."""
        names = set(modules)
        return names.union(*filter(None, map(self.other_names, names)))

    def other_names(self, module: str) -> list[str]:
        """What loaders call the module, apart from its name in the file."""
        first, own = _as_first_expert(module)
        others = self._other_names(first)
        return [name.replace(_FIRST_EXPERT, own, 1) for name in others] if others else []

    def served_names(self, modules: Iterable[str]) -> set[str]:
        """The same, with the fused matrices and expert banks under which servers look them up."""
        names = set(modules)
        units = {unit for name in names for unit in (self.fused_name(name), self.expert_bank(name)) if unit}
        return self.loader_names(names | units)

    def _find_role(self, module: str) -> Role:
        name, part = f"{module}.weight", self.part(module)
        if self.key(name) == self._head_key:
            return Role.HEAD
        return part.role if part else Role.TOWER if self.tower(name) else name_rules.role(module)

    def _find_embedding(self, module: str) -> bool:
        part = self.part(module)
        return part.kind == "embedding" if part else name_rules.is_embedding(module)

    def _find_block_linear(self, module: str) -> bool:
        part = self.part(module)
        if part is None:
            return self._role(module) not in (Role.TOWER, Role.HEAD) and name_rules.is_block_linear(module)
        is_in_layer = template(self.key(f"{module}.weight")).partition(".#.")[0] in self.decoder.stacks
        return is_in_layer and part.kind in ("linear", "conv1d") and part.role is not Role.ROUTER

    def _find_served_dense(self, module: str) -> bool:
        fused = self.fused_name(module) if self._served_dense else None
        names = (f".{name}" for name in (module, *((fused, *self.fused_parts(fused)) if fused else ())))
        return self._role(module) is Role.DRAFT or any(name.endswith(self._served_dense) for name in names)

    def _find_fused_end(self, module: str) -> tuple[str, str] | None:
        """The end of the module's name, and the end that the fused matrix has in its place."""
        own = {} if self._role(module) is Role.TOWER else self._fused
        for fused, parts in (*own.items(), *name_rules.FUSED_PARTS.items()):
            for part in parts:
                if f".{module}".endswith(f".{part}"):
                    return part, fused
        return None

    def _find_other_names(self, module: str) -> set[str]:
        names = {module, self.transformers_name(module)}
        # Quantizers that take transformers' stacks apart give every family's experts the usual names.
        if self.expert_bank(module) and (member := self._members.get(module.rpartition(".")[2])):
            names.add(f"{self.transformers_name(module).rpartition('.')[0]}.{member}")
        return name_rules.with_moves(names, self._is_multimodal) - {module}


_family = lru_cache(maxsize=16)(Family)


def is_text_generator(config: Json) -> bool:
    """Whether it describes a decoder-only model with a head for tokens, as far as its class's name says."""
    classes = config.get("architectures")
    return not config.get("is_encoder_decoder") and not (classes and _HEADLESS_CLASS.search(str(classes)))


def family_of(config: Json) -> Family:
    """The family of the model that a `config.json` describes. Any config has one."""
    text = text_config(config)
    whole_tie, text_tie = (None if tie is None else bool(tie) for tie in (config.get(_TIE), text.get(_TIE)))
    return _family(
        str(config.get("model_type") or ""),
        "" if text is config else str(text.get("model_type") or ""),
        (whole_tie, text_tie),
        "vision_config" in config,
    )
