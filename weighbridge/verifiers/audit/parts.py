"""A model of a known family against its entry: the parts that must exist, and their shapes."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from weighbridge.families import Role
from weighbridge.families.entries import Part
from weighbridge.families.experts import expert_layout
from weighbridge.families.sizes import Sizes, count
from weighbridge.ir.checkpoint import Json, text_config
from weighbridge.ir.findings import Finding, Severity
from weighbridge.ir.name_order import template
from weighbridge.verifiers.audit.layers import Layer, Layers, Modules

RESTORE = "Export the model again, or correct the config if it is the one at fault."
# Null or 0 here means a model without the part. In other sizes it may ask for a default.
_SWITCHES = ("q_lora_rank", "n_shared_experts")
_GENERATES = re.compile(r"ForCausalLM|LMHeadModel|ForConditionalGeneration")


def module_missing(name: str, severity: Severity = "error") -> Finding:
    message = "the architecture needs this module, and it has no weight"
    return Finding("module-missing", severity, message, tensor=name, fix=RESTORE)


def shape_mismatch(name: str, wanted: Sequence[int], found: Sequence[int], severity: Severity) -> Finding:
    message = "the weight's shape is not the one that the config implies"
    return Finding(
        "shape-mismatch", severity, message, None, name, str(list(wanted)), str(list(found)), RESTORE
    )


def layer_past_the_end(stack: Layers, index: int, depth: int, severity: Severity) -> Finding:
    message = "the config has fewer layers, so loaders drop this one or fail on it"
    name, expected, found = f"{stack.name}.{index}", f"{depth} layers", str(len(stack.by_index))
    return Finding("layer-unexpected", severity, message, None, name, expected, found, RESTORE)


def stated_depth(config: Json) -> int:
    return count(config, "num_hidden_layers", "n_layer", "n_layers", "num_layers")


class Parts:
    def __init__(self, modules: Modules) -> None:
        self._modules, self._family = modules, modules.family
        self._config, self._decoder = modules.checkpoint.config, modules.family.decoder
        self._text = text_config(self._config)
        self._sizes, self._layout = Sizes(self._decoder, self._text), expert_layout(self._config)
        # The parts of each stack's layers by their keys within a layer, and the others under "".
        self._parts: dict[str, dict[str, Part]] = defaultdict(dict)
        for key, part in self._decoder.parts.items():
            stack, _, inner = key.partition(".#.")
            is_in_layer = stack in self._decoder.stacks
            self._parts[stack if is_in_layer else ""][inner if is_in_layer else key] = part
        # A model that brings its own code and has matrices of its own need not be the one in the entry.
        is_its_own = "auto_map" in self._config and any(
            modules.strangers(stack, self.depth(stack)) for stack in modules.decoders()
        )
        self._severity: Severity = "warning" if is_its_own else "error"
        # transformers knows some decoders only inside a wrapper. On their own they may be built otherwise.
        self._is_unwrapped = self._decoder is self._family.entry and not self._decoder.architecture
        own = self._text.get("per_layer_config")
        self._own_settings = own if isinstance(own, dict) else {}

    def depth(self, stack: Layers) -> int:
        """A wrapper's config leaves out the settings that have their default values, as LLaVA's does."""
        formula = self._decoder.stacks[stack.key]
        kinds = self._sizes.setting(formula)
        depth = len(kinds) if isinstance(kinds, list) else max(self._sizes.lengths(formula), default=0)
        return depth or stated_depth(self._text) or max(stack.by_index, default=-1) + 1

    def check_shapes(self, depths: dict[str, int]) -> Iterator[Finding]:
        lengths = {part.shape: self._sizes.shape(part.shape) for part in self._decoder.parts.values()}
        switches = {formulas: self._switch_that_is_off(formulas) for formulas in lengths}
        for key, name in self._modules.names.items():
            part, shape = self._decoder.parts.get(template(key)), self._modules.shapes.get(name)
            if (
                part is None
                or shape is None
                or not part.shape
                or (len(shape) == 3 and self._layout.either_way)
            ):
                continue
            if (switch := switches[part.shape]) and all(shape):
                message = f"the config's {switch} says that the model has no such module"
                yield Finding("layer-unexpected", self._severity, message, tensor=name, fix=RESTORE)
            axes = lengths[part.shape]
            fits = len(shape) == len(axes) and all(
                n in axis or not axis for n, axis in zip(shape, axes, strict=True)
            )
            if not fits and not self._is_exempt(key, depths):
                wanted = [axis[0] if axis else n for axis, n in zip(axes, (*shape, 1, 1, 1), strict=False)]
                yield shape_mismatch(name, wanted, shape, self._severity)

    def check_layer(self, stack: Layers, index: int, layer: Layer) -> Iterator[Finding]:
        if "skip" in str(self._own_settings.get(str(index))):
            return
        parts = self._parts[stack.key]
        present = {template(key) for key in layer.modules}
        if layer.banks or any(key in parts and parts[key].role is Role.EXPERT for key in present):
            # Experts come in many forms, and are checked on their own.
            is_other_form = bool(layer.banks) or any(
                parts[key].when == "loaded" for key in present & parts.keys()
            )
            present |= {
                key
                for key, part in parts.items()
                if part.role is Role.EXPERT and (is_other_form or part.converted)
            }
        # A file may hold projections fused, as servers run them. A wrapper may save its decoder's apart.
        present |= {key for key in parts if self._family.fused_name(key) in present - parts.keys()}
        if self._family.entry.decoder:
            present |= {key for key in parts if present >= set(self._family.fused_parts(key) or [key])}
        lacking = list(self._lacking(parts, present))
        for role in self._decoder.layers_need:
            own = [key for key, part in parts.items() if part.role == role]
            if not {*present, *lacking} & {
                *own,
                *(key for key in parts if role == Role.MLP and parts[key].role is Role.EXPERT),
            }:
                lacking += own[:1]
        for key in lacking:
            finding = self._missing(parts[key], f"{stack.name}.{index}.", key)
            yield replace(finding, severity="warning") if self._is_unwrapped else finding

    def check_ends(self) -> Iterator[Finding]:
        """What lies outside the layers."""
        family, parts = self._family, self._parts[""]
        present = {template(key) for key in self._modules.names}
        heads = {key for key, part in parts.items() if part.role is Role.HEAD}
        has_head = bool(heads & present) or any(map(family.is_head, self._outside_layers()))
        # An unknown wrapper may go by either section of its config.
        is_tied = family.ties_head or (
            not family.entry.architecture and self._text.get("tie_word_embeddings")
        )
        # Of tensors that are tied, a file holds any one.
        table = parts[str(self._decoder.embedding)]
        twins = {
            key for key, part in parts.items() if part.when == "maybe" and part.shape == table.shape != ""
        }
        in_encoder = (key == "shared" or key.endswith(".embed_tokens") for key in present)
        is_shared = present & twins or (self._config.get("is_encoder_decoder") and any(in_encoder))
        if (is_tied and has_head) or is_shared:
            present.add(str(self._decoder.embedding))
        stack = next(iter(self._modules.decoders()), None)
        root = stack.name.removesuffix(stack.key) if stack and stack.name.endswith(stack.key) else ""
        root = root or (stack.name.rpartition(".")[0] + "." if stack and "." in stack.name else "")
        classes = str(self._config.get("architectures"))
        is_own_class = f"'{self._decoder.architecture}'" in classes
        for key in self._lacking(parts, present | heads, is_own_class):
            yield self._missing(parts[key], "" if parts[key].when == "on top" else root, key)
        classes += "" if family.entry.architecture else str(self._text.get("architectures"))
        generates = f"'{family.entry.architecture}'" in classes or _GENERATES.search(classes)
        if heads and generates and not (has_head or is_tied):
            yield module_missing(family.head, self._severity)

    def _switch_that_is_off(self, formulas: str) -> str | None:
        off = (key for key in _SWITCHES if key in formulas and self._text.get(key, 1) in (0, None))
        return next((key for key in off if self._sizes.is_empty(formulas)), None)

    def _outside_layers(self) -> Iterator[str]:
        return (name for key, name in self._modules.names.items() if template(key) == key)

    def _lacking(
        self, parts: dict[str, Part], present: Collection[str], on_top: bool = False
    ) -> Iterator[str]:
        held = [parts[key] for key in present if key in parts]
        groups = {part.when for part in held}
        is_as_loaded = any(part.when == "loaded" and part.role is not Role.EXPERT for part in held)
        for key, part in parts.items():
            if key in present or (part.converted and is_as_loaded) or self._sizes.is_empty(part.shape):
                continue
            word, _, other = part.when.partition(" ")
            if word == "without":
                is_needed = part.when in groups or not (other in present or f"with {other}" in groups)
            elif word == "with":
                is_needed = part.when in groups
            else:
                is_needed = bool(on_top if part.when == "on top" else self._sizes.holds(part.when))
            if is_needed:
                yield key

    def _missing(self, part: Part, prefix: str, key: str) -> Finding:
        name = prefix + (part.saved_as or key).partition(".#.")[0]
        # A model makes up a buffer's values if it must, and some releases leave that to it.
        return module_missing(name, "warning" if part.kind == "buffer" else self._severity)

    def _is_exempt(self, key: str, depths: dict[str, int]) -> bool:
        """Draft layers have sizes of their own, as do layers with a section of their own in the config."""
        stack = template(key).partition(".#.")[0]
        index = key.removeprefix(f"{stack}.").partition(".")[0]
        return stack in depths and (int(index[:18]) >= depths[stack] or index in self._own_settings)
