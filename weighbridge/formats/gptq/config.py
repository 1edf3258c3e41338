"""GPTQ's settings: one scheme for the model, and `dynamic` rules that override it by module."""

import re
from collections import defaultdict
from functools import partial

from weighbridge._version import __version__
from weighbridge.families import family_of
from weighbridge.formats.common.companion import read_companion
from weighbridge.formats.common.matching import Patterns
from weighbridge.formats.common.naming import fold, loader_names, served_names, unquantized_linears
from weighbridge.formats.common.packed_words import V1, V2, LayerSettings
from weighbridge.formats.common.settings import Settings, find_quantization, refuse_unstored_rotation
from weighbridge.formats.common.transposed import group_width
from weighbridge.ir.checkpoint import Checkpoint, Json
from weighbridge.ir.findings import Finding, UnsupportedError, damaged
from weighbridge.ir.name_order import natural_key
from weighbridge.ir.scheme import Scheme
from weighbridge.storage.source import Source

COMPANION = "quantize_config.json"
BITS = (2, 3, 4, 8)
_BLOCK = re.compile(r"^.*?\.\d+\.")
_OVERRIDABLE = ("bits", "group_size", "sym", "desc_act")
_USE_ITS_LIBRARY = "Save the model again from GPTQModel, as gptq or gptq_v2 with 2, 3, 4 or 8 bits in int32."


class Config:
    def __init__(self, source: Source) -> None:
        settings = _merged_settings(source)
        refuse_unstored_rotation(settings)
        self.version = _version(settings) or V1
        packing = settings.text("pack_dtype", "int32").removeprefix("torch.")
        if self.version not in (V1, V2) or packing != "int32":
            found = f"checkpoint_format {self.version!r}" if packing == "int32" else f"pack_dtype {packing!r}"
            raise UnsupportedError(f"{settings.file}: GPTQ's {found} is not supported. {_USE_ITS_LIBRARY}")
        self._default = _layer(settings)
        dynamic = settings.section("dynamic")
        self._rules = [
            None if pattern.startswith("-:") else _layer(settings, dynamic.section(pattern))
            for pattern in dynamic.values
        ]
        patterns = (pattern[2:] if pattern[:2] in ("+:", "-:") else pattern for pattern in dynamic.values)
        self._patterns = Patterns(patterns, settings.file)

    def layer(self, module: str) -> LayerSettings:
        index = self._patterns.first(module)
        return (None if index is None else self._rules[index]) or self._default

    def skips(self, module: str) -> bool:
        index = self._patterns.first(module)
        return index is not None and self._rules[index] is None


def write_config(checkpoint: Checkpoint, version: str) -> Json:
    family = family_of(checkpoint.config)
    members: dict[LayerSettings, list[str]] = defaultdict(list)
    for module, weight in checkpoint.weights.items():
        members[_settings_of(weight.scheme)].append(module)
    usual = max(members, key=lambda layer: len(members[layer]), default=LayerSettings(4, 128, True, False))
    dynamic: Json = {}
    served = partial(served_names, checkpoint)
    dense = served(set(unquantized_linears(checkpoint)) - {family.head})
    quantized = served(checkpoint.weights)
    for layer, modules in members.items():
        if layer != usual:
            patterns = fold(served(modules), served(checkpoint.weights.keys() - modules) | dense)
            dynamic |= {f"+:{pattern}": _keys(layer) for pattern in patterns}
    dynamic |= {f"-:{pattern}": {} for pattern in fold(dense - quantized, quantized)}
    return {
        "quant_method": "gptq",
        **_keys(usual),
        "checkpoint_format": version,
        "format": version,
        "pack_dtype": "int32",
        "lm_head": any(map(family.is_head, checkpoint.weights)),
        **({"dynamic": dynamic} if dynamic else {}),
        **_listed_modules(checkpoint),
        "meta": {"quantizer": [f"weighbridge:{__version__}"]},
    }


def _listed_modules(checkpoint: Checkpoint) -> Json:
    """Without this list vLLM goes by the stored names, and misses a layer that it asks about under others."""
    family, weights = family_of(checkpoint.config), checkpoint.weights
    stored = {*weights, *map(family.serving_unit, weights)}
    asked = {name for module in stored for name in checkpoint.aliases.get(module, ())}
    if _within_blocks(asked) <= _within_blocks(stored) and asked <= family.served_names(weights):
        return {}
    listed = _within_blocks(loader_names(checkpoint, weights))
    return {"modules_in_block_to_quantize": [sorted(listed, key=natural_key)]}


def _within_blocks(modules: set[str]) -> set[str]:
    return {_BLOCK.sub("", module) for module in modules}


def _merged_settings(source: Source) -> Settings:
    """transformers reads `config.json`, and GPTQModel the companion file. Either may lack keys."""
    main, companion = find_quantization(source.config, source.config_file), read_companion(source, COMPANION)
    if main is None or companion is None:
        if settings := main or companion:
            return settings
        raise damaged("file-missing", "the file is missing", file=COMPANION, fix="Download it again.")
    present = {key: value for key, value in main.values.items() if value is not None}
    merged = Settings({**companion.values, **present}, main.file, main.where)
    differing = [
        key for key in _OVERRIDABLE if companion.has(key) and companion.values[key] != merged.values[key]
    ]
    versions = _version(main), _version(companion)
    fix = "Make the two agree."
    if all(versions) and versions[0] != versions[1]:
        # Symmetric zero points show which label is right, and are checked against it. Others cannot.
        if not merged.flag("sym", True):
            message = (
                f"checkpoint_format differs from {COMPANION}, and the tensors cannot show which is right"
            )
            raise damaged("config-conflict", message, file=main.file, fix=fix)
        differing.append("checkpoint_format")
    if differing:
        message = f"{COMPANION} disagrees with config.json, which was followed"
        found = ", ".join(differing)
        source.notes.append(Finding("config-conflict", "warning", message, main.file, found=found, fix=fix))
    version = versions[0] or versions[1]
    return Settings({**merged.values, "checkpoint_format": version, "format": None}, main.file, main.where)


def _version(settings: Settings) -> str | None:
    labels = {settings.text(key, "") for key in ("checkpoint_format", "format")} - {""}
    if len(labels) > 1:
        raise settings.invalid(f"{settings.where}.checkpoint_format and .format disagree", sorted(labels))
    return "marlin" if settings.flag("is_marlin_format", False) else next(iter(labels), None)


def _layer(settings: Settings, overrides: Settings | None = None) -> LayerSettings:
    if overrides is not None:
        changed = {key: overrides.values[key] for key in _OVERRIDABLE if overrides.has(key)}
        settings = Settings({**settings.values, **changed}, overrides.file, overrides.where)
    bits = settings.integer("bits", least=1, most=32)
    if bits not in BITS:
        raise UnsupportedError(f"{settings.file}: {bits}-bit GPTQ is not supported. {_USE_ITS_LIBRARY}")
    # Where `sym` is absent the stored zero points decide, so nothing is assumed.
    symmetric, desc_act = settings.flag("sym", False), settings.flag("desc_act", False)
    return LayerSettings(bits, group_width(settings, "group_size"), symmetric, desc_act)


def _settings_of(scheme: Scheme) -> LayerSettings:
    return LayerSettings(scheme.element.bits, scheme.cell_columns, scheme.zero is None, scheme.reordered)


def _keys(layer: LayerSettings) -> Json:
    values = (layer.bits, layer.cell_columns or -1, layer.symmetric, layer.desc_act)
    return dict(zip(_OVERRIDABLE, values, strict=True))
