"""A checkpoint's modules, sorted into the layers of its decoder."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from weighbridge.families import Family, family_of
from weighbridge.ir.checkpoint import Checkpoint
from weighbridge.ir.name_order import template

_IN_LAYER = re.compile(r"(.+?)\.(\d{1,9})\.(.+)", re.ASCII)
_EXPERT = re.compile(r"(.*\bexperts)\.(\d{1,9})\.(.+)", re.ASCII)
_DECODER = re.compile(
    r"((model|language_model|llm|text_model|transformer|decoder|gpt_neox|backbone)\.)*(layers|h|blocks)"
)


@dataclass(slots=True)
class Layer:
    # The name in the file of each module that is no single expert's, by its key within the layer.
    modules: dict[str, str] = field(default_factory=dict)
    # The modules of each expert, by the bank's name in the file and the expert's number.
    banks: dict[str, dict[int, set[str]]] = field(default_factory=lambda: defaultdict(dict))


@dataclass(slots=True)
class Layers:
    """One stack, such as `model.layers`."""

    name: str
    key: str
    by_index: dict[int, Layer] = field(default_factory=lambda: defaultdict(Layer))


class Modules:
    """`unread` names tensors that exist but are damaged."""

    def __init__(self, checkpoint: Checkpoint, unread: Iterable[str]) -> None:
        self.checkpoint, self.family = checkpoint, family_of(checkpoint.config)
        # Shapes by the name of the module, or of a tensor that is no module's weight or bias.
        self.shapes: dict[str, tuple[int, ...]] = {
            m: weight.dense_shape for m, weight in checkpoint.weights.items()
        }
        # The tensor's name for each key.
        names = {self.family.key(name): name for name in (f"{module}.weight" for module in self.shapes)}
        for name, tensor in checkpoint.tensors.items():
            self.shapes[name.removesuffix(".weight")] = tensor.shape
            names[self.family.key(name)] = name
        for name in unread:
            # Either a part of a quantized module, or a tensor on its own.
            is_own = template(self.family.key(name)) in self.family.decoder.parts
            spelling = name if is_own else f"{name.rpartition('.')[0]}.weight"
            names.setdefault(self.family.key(spelling), spelling)
        self.names = {key: name.removesuffix(".weight") for key, name in names.items()}
        self.stacks = _stacks(self.names)
        self.is_known = self.family.is_known and not self._is_named_otherwise()

    def decoders(self) -> list[Layers]:
        """Other stacks, such as a vision tower, have their own configs."""
        if self.is_known:
            root = self.family.entry.root
            return [self.stacks.get(key, Layers(f"{root}.{key}", key)) for key in self.family.decoder.stacks]
        return self._guessed_decoder()

    def strangers(self, stack: Layers, depth: int) -> list[str]:
        """The matrices that the family's entry does not list, but for those of draft layers past `depth`."""
        return [
            name
            for index, layer in stack.by_index.items()
            if index < depth
            for key, name in layer.modules.items()
            if len(self.shapes.get(name, ())) == 2
            and template(f"{stack.key}.#.{key}") not in self.family.decoder.parts
        ]

    def _guessed_decoder(self) -> list[Layers]:
        found = [stack for _, stack in sorted(self.stacks.items()) if _DECODER.fullmatch(stack.name)]
        return [max(found, key=lambda stack: len(stack.by_index))] if found else []

    def _is_named_otherwise(self) -> bool:
        """A wrapper or a model's own code may give all Linears other names, as does Mistral's own file."""
        family, decoder = self.family, self.family.decoder
        is_in_unknown_wrapper = decoder is not family.entry and not family.entry.architecture
        if is_in_unknown_wrapper and self.stacks and self.stacks.keys().isdisjoint(decoder.stacks):
            return True
        for stack in self._guessed_decoder():
            keys = {f"{stack.key}.#.{key}" for layer in stack.by_index.values() for key in layer.modules}
            if not any(_is_linear(family, key) for key in keys):
                is_plain = decoder is family.entry and "auto_map" not in self.checkpoint.config
                return not (
                    is_plain and stack.key in decoder.stacks and stack.name == f"{decoder.root}.{stack.key}"
                )
        return False


def _is_linear(family: Family, key: str) -> bool:
    part = family.decoder.parts.get(template(key))
    return part is not None and part.kind in ("linear", "conv1d")


def _stacks(names: dict[str, str]) -> dict[str, Layers]:
    stacks: dict[str, Layers] = {}
    for key, name in names.items():
        if (keyed := _IN_LAYER.fullmatch(key)) is None:
            continue
        if keyed[1] not in stacks:
            stored = _IN_LAYER.fullmatch(name)
            stacks[keyed[1]] = Layers(stored[1] if stored else keyed[1], keyed[1])
        layer = stacks[keyed[1]].by_index[int(keyed[2])]
        if expert := _EXPERT.fullmatch(name):
            if not name.endswith(".bias"):
                layer.banks[expert[1]].setdefault(int(expert[2]), set()).add(expert[3])
        elif not (key.endswith(".bias") and key.removesuffix(".bias") in names):
            layer.modules[keyed[3]] = name
    return stacks
