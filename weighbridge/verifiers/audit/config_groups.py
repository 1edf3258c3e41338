"""Rules for `config_groups`: which releases accept them, and whether loaders agree on what they say."""

import re
from collections.abc import Iterator
from typing import Any

from weighbridge.families import family_of
from weighbridge.formats.common.matching import Patterns
from weighbridge.formats.common.settings import Settings, find_quantization
from weighbridge.formats.compressed_tensors.config import parse_config
from weighbridge.ir.checkpoint import Checkpoint
from weighbridge.ir.findings import Finding
from weighbridge.ir.scheme import FP6
from weighbridge.ir.weight import Packing
from weighbridge.storage.source import Source
from weighbridge.verifiers.audit.loaders import SERVERS, for_loaders

_SIDES = ("weights", "input_activations", "output_activations")
_GROUP_KEYS = ("targets", "format", *_SIDES)
_NEWER_KEYS = ("scale_dtype", "zp_dtype")
_ARGUMENT_KEYS = (
    *("num_bits", "type", "symmetric", "group_size", "strategy", "block_structure", "sub_block_structure"),
    *("scale_block_structure", "dynamic", "actorder", "observer", "observer_kwargs", *_NEWER_KEYS),
)


def check_config_groups(source: Source, checkpoint: Checkpoint, runtime: str | None) -> Iterator[Finding]:
    settings = find_quantization(source.config, source.config_file)
    if checkpoint.format == "modelopt" and settings is not None:
        yield from _check_label(settings)
    if checkpoint.format != "compressed-tensors" or settings is None:
        return
    needs = set(_layout_needs(checkpoint))
    for where, key, known in _keys(settings):
        if key not in known:
            message = "the library rejects a config group with a key that it does not know"
            finding = Finding(
                "config-key-unknown", "warning", message, settings.file, f"{where}.{key}", fix="Remove it."
            )
            yield for_loaders(finding, ("transformers", *SERVERS), runtime)
        elif key in _NEWER_KEYS:
            needs.add((13, key))
    if needs:
        minor = max(needs)[0]
        reasons = " and ".join(sorted(reason for version, reason in needs if version == minor))
        message = "older releases of compressed-tensors reject or misread this checkpoint"
        fix = "Load it with that release or a later one."
        expected = f"compressed-tensors 0.{minor} or later"
        yield Finding("reader-version-needed", "info", message, settings.file, None, expected, reasons, fix)
    yield from _check_overlaps(settings, checkpoint, runtime)


def _check_label(settings: Settings) -> Iterator[Finding]:
    """ModelOpt says twice whether activations are quantized, and loaders read one or the other."""
    label = settings.text("quant_algo", "").upper()
    groups = settings.section("config_groups")
    for name in groups.values if label in ("NVFP4", "W4A16_NVFP4") else ():
        if groups.section(name).has("input_activations") != (label == "NVFP4"):
            message = "quant_algo and a config group disagree on whether activations are quantized"
            fix = "Weight-only NVFP4 is labelled W4A16_NVFP4, and has no input_activations or input scales."
            yield Finding("config-conflict", "error", message, settings.file, name, found=label, fix=fix)


def _keys(settings: Settings) -> Iterator[tuple[str, Any, tuple[str, ...]]]:
    for name, group in settings.section("config_groups").values.items():
        for key, value in group.items() if isinstance(group, dict) else ():
            yield name, key, _GROUP_KEYS
            if key in _SIDES and isinstance(value, dict):
                yield from ((f"{name}.{key}", argument, _ARGUMENT_KEYS) for argument in value)
    yield from (
        ("kv_cache_scheme", key, _ARGUMENT_KEYS) for key in settings.section("kv_cache_scheme").values
    )


def _layout_needs(checkpoint: Checkpoint) -> Iterator[tuple[int, str]]:
    for element, packing in {(w.scheme.element, w.codes.packing) for w in checkpoint.weights.values()}:
        if element == FP6:
            yield 20, "MXFP6"
        elif element.kind == "int" and 32 % element.bits and packing is Packing.STREAM:
            yield 18, f"gapless {element.bits}-bit packing"


def _check_overlaps(settings: Settings, checkpoint: Checkpoint, runtime: str | None) -> Iterator[Finding]:
    """The library ranks names before patterns, and patterns by alphabet. Servers go by the file's order."""
    config = parse_config(settings, family_of(checkpoint.config))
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
            yield for_loaders(finding, SERVERS, runtime)
