"""The vision and audio towers that a config describes. Text alone never shows that one is lost."""

import re
from collections.abc import Iterator

from weighbridge.families import Role
from weighbridge.families.sizes import count, whole_numbers
from weighbridge.ir.checkpoint import Json
from weighbridge.ir.findings import Finding, Severity
from weighbridge.verifiers.audit.layers import Layers, Modules
from weighbridge.verifiers.audit.parts import layer_past_the_end

_PICKS_A_LAYER = re.compile(r"(feature|select)_layers?$")
_DEPTH_KEYS = ("depth", "num_hidden_layers", "encoder_layers")
_FIX = "Copy it from the original model; the class that saved this one may never have built it."


def check_towers(modules: Modules) -> Iterator[Finding]:
    family, config = modules.family, modules.checkpoint.config
    classes = config.get("architectures")
    if config.get("language_model_only"):
        return
    found = {family.tower(f"{name}.weight") for key, name in modules.names.items() if ".experts." not in key}
    has_unplaced = any(_is_unplaced(modules, key, name) for key, name in modules.names.items())
    if not family.entry.towers:
        if isinstance(config.get("vision_config"), dict) and modules.is_known and not has_unplaced:
            yield _lost("vision_config", "warning")
        return
    sections = {section: config.get(section) for section in family.entry.towers.values() if section}
    described = {section: values for section, values in sections.items() if isinstance(values, dict)}
    # Another class may be for text alone, and a model's own code may name its towers otherwise.
    is_own_class = family.entry.architecture in str(classes)
    is_sure = not classes or is_own_class or "Conditional" in str(classes)
    severity: Severity = "error" if is_sure and not (has_unplaced and "auto_map" in config) else "warning"
    for tower, section in family.entry.towers.items():
        if tower in found:
            yield from _check_depth(modules, tower, described.get(section, {}))
        elif section in described or (not section and described == sections and (described or is_own_class)):
            yield _lost(tower, severity)


def tower_layers(modules: Modules) -> list[Layers]:
    towers = tuple(f"{tower}." for tower in modules.family.entry.towers)
    return [
        stack
        for key, stack in modules.stacks.items()
        if key.startswith(towers) and key.endswith((".layers", ".layer", ".blocks"))
    ]


def _is_unplaced(modules: Modules, key: str, name: str) -> bool:
    """Whether a matrix is neither the decoder's nor in a tower that the entry names."""
    if len(modules.shapes.get(name, ())) < 2 or key.startswith(tuple(modules.family.decoder.stacks)):
        return False
    family = modules.family
    return not family.tower(f"{name}.weight") and family.role(name) not in (Role.EMBEDDING, Role.HEAD)


def _lost(tower: str, severity: Severity) -> Finding:
    message = "the config describes a model with this tower or projector, and it has no tensors"
    return Finding("module-missing", severity, message, tensor=tower, fix=_FIX)


def _check_depth(modules: Modules, tower: str, settings: Json) -> Iterator[Finding]:
    stacks = [stack for stack in tower_layers(modules) if stack.key.startswith(f"{tower}.")]
    depth = count(settings, *_DEPTH_KEYS)
    if len(stacks) != 1 or not depth:
        return
    stack = stacks[0]
    # In Janus, `depth` is the projector's.
    depth = len(stack.by_index) if len(stack.by_index) in map(settings.get, _DEPTH_KEYS) else depth
    first = next(index for index in range(len(stack.by_index) + 1) if index not in stack.by_index)
    if first < depth:
        is_needed = first < max(len(stack.by_index), _layers_used(modules.checkpoint.config, settings, depth))
        severity: Severity = "error" if is_needed else "warning"
        message = "the config promises this layer, but it has no tensors"
        expected, found = f"{depth} layers", str(len(stack.by_index))
        yield Finding(
            "layer-missing", severity, message, None, f"{stack.name}.{first}", expected, found, _FIX
        )
    elif first > depth:
        severity = "warning" if _picked_layers(modules.checkpoint.config, settings) else "error"
        yield layer_past_the_end(stack, depth, depth, severity)


def _layers_used(config: Json, settings: Json, depth: int) -> int:
    """Some releases leave out the layers after the last one whose output they take."""
    picked = _picked_layers(config, settings) or [0 if "auto_map" in config else depth]
    return max(index if index >= 0 else depth + 1 + index for index in picked)


def _picked_layers(config: Json, settings: Json) -> list[int]:
    """Indices into a tower's outputs, of which the first is its embedding's."""
    stated = (value for key, value in (config | settings).items() if _PICKS_A_LAYER.search(key))
    return [index for value in stated for index in whole_numbers(value)]
