"""A checkpoint that fits what its config states, against the model that transformers builds from it."""

import math
from collections.abc import Iterator
from dataclasses import replace

from weighbridge.ir.checkpoint import Checkpoint, Json
from weighbridge.ir.findings import Finding
from weighbridge.ir.name_order import template
from weighbridge.ir.tensor import constant
from weighbridge.runtimes.engines.interface import BuiltModel
from weighbridge.verifiers.audit.layers import Layers, Modules
from weighbridge.verifiers.audit.parts import RESTORE, module_missing, shape_mismatch
from weighbridge.verifiers.audit.structure import check_structure, is_draft

_TASK_HEADS = ("score", "classifier")


def check_built_model(checkpoint: Checkpoint, model: BuiltModel) -> list[Finding]:
    if is_draft(checkpoint.config):
        return []
    findings = list(_under_defaults(checkpoint, model.config)) or list(_against_parameters(checkpoint, model))
    return findings if model.is_binding else [replace(each, severity="warning") for each in findings]


def _under_defaults(checkpoint: Checkpoint, completed: Json) -> Iterator[Finding]:
    for finding in check_structure(replace(checkpoint, config=completed), (), is_whole=True):
        if finding.severity == "error":
            message = f"{finding.message}, once the loader fills in the sizes that the config lacks"
            yield replace(finding, message=message, fix="Restore the original model's config.")


def _against_parameters(checkpoint: Checkpoint, model: BuiltModel) -> Iterator[Finding]:
    """Loaders rename, fuse and transpose, so only what both sides call by one name is compared."""
    tensors = {name: constant("F32", shape, 0) for name, shape in model.shapes.items()}
    stored, built = Modules(checkpoint, ()), Modules(replace(checkpoint, weights={}, tensors=tensors), ())
    for key, own in built.names.items():
        name, wanted = stored.names.get(key), built.shapes[own]
        if name is None:
            yield from [module_missing(own)] if own in _TASK_HEADS else ()
            continue
        # The decoder's shapes are in its entry.
        found, is_in_tower = stored.shapes[name], built.family.tower(f"{own}.weight")
        if is_in_tower and len(wanted) > 1 and math.prod(found) != math.prod(wanted):
            yield shape_mismatch(name, wanted, found, "error")
    for stack in stored.decoders():
        if stack.key in built.stacks:
            yield from _other_kinds(
                _matrices(stored, stack), _matrices(built, built.stacks[stack.key]), stack
            )


def _matrices(modules: Modules, stack: Layers) -> dict[int, set[str]]:
    """Of each layer. Experts have one name in all their forms."""
    return {
        index: {
            "experts" if "experts" in key.split(".") else template(key)
            for key, name in layer.modules.items()
            if len(modules.shapes[name]) > 1
        }.union(["experts"] if layer.banks else [])
        for index, layer in stack.by_index.items()
    }


def _other_kinds(stored: dict[int, set[str]], built: dict[int, set[str]], stack: Layers) -> Iterator[Finding]:
    """Files may hold matrices that a layer does not use, as where layers share their keys."""
    indices = sorted(stored.keys() & built.keys())
    on_both_sides = set().union(*(stored[n] for n in indices)) & set().union(*(built[n] for n in indices))
    for index in indices:
        unused, lacking = stored[index] - built[index], built[index] - stored[index]
        if unused and lacking and (unused | lacking) & on_both_sides:
            message, name = "the config calls for another kind of layer here", f"{stack.name}.{index}"
            yield Finding(
                "layer-unexpected", "error", message, None, name, min(lacking), min(unused), RESTORE
            )
