"""Rules for `config_groups`: which releases accept them, and whether loaders agree on what they say."""

import re
from collections.abc import Iterator
from typing import Any

from weighbridge.formats.common.matching import Patterns
from weighbridge.formats.common.settings import Settings
from weighbridge.formats.compressed_tensors.config import parse_config
from weighbridge.ir.findings import Finding
from weighbridge.runtimes.deployment import Deployment
from weighbridge.runtimes.problems import Effect, Problem, limit, rewrite_as
from weighbridge.runtimes.stored import Stored

_SIDES = ("weights", "input_activations", "output_activations")
_GROUP_KEYS = ("targets", "format", *_SIDES)
NEWER_KEYS = ("scale_dtype", "zp_dtype")
_ARGUMENT_KEYS = (
    *("num_bits", "type", "symmetric", "group_size", "strategy", "block_structure", "sub_block_structure"),
    *("scale_block_structure", "dynamic", "actorder", "observer", "observer_kwargs", *NEWER_KEYS),
)


def known_keys(stored: Stored, deployment: Deployment) -> Iterator[Problem]:
    for where, key, known in group_keys(stored.settings) if stored.settings else ():
        if key not in known:
            message = "the library rejects a config group with a key that it does not know"
            file, place = stored.source.config_file, f"{where}.{key}"
            finding = Finding("config-key-unknown", "warning", message, file, place, fix="Remove it.")
            yield Problem(Effect.REJECTED, finding)


def weight_only_packed(stored: Stored, deployment: Deployment) -> Iterator[Problem]:
    for use, modules in stored.uses.items():
        is_weight_only = use.scheme.element.kind == "int" and use.scheme.activations is None
        if is_weight_only and f"{modules[0]}.weight" in stored.source.tensors:
            yield limit("weight-only integers must be pack-quantized", rewrite_as(stored.format)).at(modules)


def group_keys(settings: Settings) -> Iterator[tuple[str, Any, tuple[str, ...]]]:
    for name, group in settings.section("config_groups").values.items():
        for key, value in group.items() if isinstance(group, dict) else ():
            yield name, key, _GROUP_KEYS
            if key in _SIDES and isinstance(value, dict):
                yield from ((f"{name}.{key}", argument, _ARGUMENT_KEYS) for argument in value)
    yield from (
        ("kv_cache_scheme", key, _ARGUMENT_KEYS) for key in settings.section("kv_cache_scheme").values
    )


def disjoint_targets(stored: Stored, deployment: Deployment) -> Iterator[Problem]:
    """The library ranks names before patterns, and patterns by alphabet. Servers go by the file's order."""
    settings, checkpoint = stored.settings, stored.checkpoint
    if settings is None:
        return
    config = parse_config(settings, stored.family)
    entries = [entry for entry in config.groups if entry not in config.targets.classes]
    if len({config.groups[entry] for entry in entries}) < 2:
        return
    expressions = (entry[3:] if entry.startswith("re:") else re.escape(entry) + "$" for entry in entries)
    in_file_order = Patterns(expressions, settings.file)
    for module in checkpoint.weights:
        index, ranked = in_file_order.first(module), config.targets.by_name(module)
        if (
            index is not None
            and ranked is not None
            and config.groups[entries[index]] != config.groups[ranked]
        ):
            message = (
                "two config groups target the layer, and servers pick the one that it was not stored with"
            )
            fix = "Make the targets disjoint, or let `weighbridge convert` write them."
            finding = Finding(
                "targets-overlap", "warning", message, None, module, ranked, entries[index], fix
            )
            yield Problem(Effect.REJECTED, finding)
