"""Rules for `config_groups`: which releases accept them."""

from collections.abc import Iterator
from typing import Any

from weighbridge.formats.common.settings import Settings
from weighbridge.formats.compressed_tensors.arguments import WeightArguments, parse_group
from weighbridge.ir.findings import Finding
from weighbridge.ir.scheme import FP8
from weighbridge.runtimes.deployment import Deployment
from weighbridge.runtimes.problems import Effect, Problem, limit, rewrite_as
from weighbridge.runtimes.stored import Stored

_PACKED = "pack-quantized"
_PLAIN_FORMATS = ("int-quantized", "float-quantized", "naive-quantized", "nvfp4-pack-quantized")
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


def format_labels(stored: Stored, deployment: Deployment) -> Iterator[Problem]:
    """Servers choose a method by a group's `format`, and never look at the tensors."""
    assert stored.settings is not None
    groups = stored.settings.section("config_groups")
    for_integers = set()
    for name in (name for name, group in groups.values.items() if isinstance(group, dict)):
        group = parse_group(groups.section(name))
        label = groups.values[name].get("format") or stored.settings.values.get("format")
        if group and label not in (known := _labels(group)) and known:
            message = "the loader has no method for these weights under this format"
            yield limit(message, rewrite_as(stored.format), found=label).at([name])
        elif group and group.element.kind == "int":
            for_integers.add(label == _PACKED)
    for use, modules in stored.uses.items() if len(for_integers) == 1 else ():
        is_packed = f"{modules[0]}.weight" not in stored.source.tensors
        if use.scheme.element.kind == "int" and is_packed not in for_integers and not use.is_expert:
            message = "the config's format does not say how these codes are stored, and the loader goes by it"
            yield limit(message, rewrite_as(stored.format)).at(modules)


def _labels(group: WeightArguments) -> tuple[str, ...]:
    """Empty where the label plays no part."""
    if group.element.kind == "int":
        may_be_bytes = group.element.bits in (4, 8) and group.activations
        return (_PACKED, *_PLAIN_FORMATS) if may_be_bytes else (_PACKED,)
    is_plain_fp8 = group.element == FP8 and (group.cell_rows, group.cell_columns) != (1, 32)
    return _PLAIN_FORMATS if is_plain_fp8 else ()


def group_keys(settings: Settings) -> Iterator[tuple[str, Any, tuple[str, ...]]]:
    for name, group in settings.section("config_groups").values.items():
        for key, value in group.items() if isinstance(group, dict) else ():
            yield name, key, _GROUP_KEYS
            if key in _SIDES and isinstance(value, dict):
                yield from ((f"{name}.{key}", argument, _ARGUMENT_KEYS) for argument in value)
    yield from (
        ("kv_cache_scheme", key, _ARGUMENT_KEYS) for key in settings.section("kv_cache_scheme").values
    )
