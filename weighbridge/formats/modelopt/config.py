"""The two files that name ModelOpt's algorithm, for the whole model or for each module."""

import fnmatch
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cache

from weighbridge.families import family_of
from weighbridge.formats.common.companion import read_companion
from weighbridge.formats.common.exclusions import dense_names
from weighbridge.formats.common.naming import loader_names
from weighbridge.formats.common.settings import Settings, find_quantization
from weighbridge.formats.common.substrings import Substrings
from weighbridge.formats.modelopt.algorithms import (
    MIXED,
    SMOOTHED,
    WRITTEN,
    Algorithm,
    parse_algorithm,
    unsupported,
    written_as,
)
from weighbridge.formats.modelopt.kv_cache import cache_settings
from weighbridge.ir.checkpoint import Checkpoint, Json
from weighbridge.ir.findings import CheckpointError, Finding, RefusedError, damaged
from weighbridge.ir.name_order import natural_key
from weighbridge.ir.scheme import Element
from weighbridge.storage.source import Source

COMPANION = "hf_quant_config.json"
# Loaders know the format by this name. The version is that of the release whose layout is written.
_PRODUCER = {"name": "modelopt", "version": "0.49.0"}
NATIVE_FP8 = "fp8"
_WEIGHT_ONLY = "W4A16_NVFP4"


class Config:
    """`config.json` is followed, and the companion file supplies what it lacks."""

    def __init__(self, source: Source) -> None:
        self.sections = _sections(source)
        self._family = family_of(source.config)
        # Some exports name only the method in config.json.
        named = [section for section in self.sections if section.has("quant_algo")] or self.sections
        main, other = named[0], named[-1]
        present = {key: value for key, value in main.values.items() if value is not None}
        settings = Settings({**other.values, **present}, main.file, main.where)
        # Of a mixed model, by the keys of `quantized_layers`.
        self.layers: dict[str, Algorithm] = {}
        self._uniform: Algorithm | None = None
        labels = [section.text("quant_algo", "").upper() for section in (main, other)]
        # A hybrid lists only what was quantized anew. The rest is as in the native FP8 model.
        self.is_hybrid = _is_hybrid(self.sections[0])
        if labels[0] == MIXED or self.is_hybrid:
            self.layers = _layers(settings)
            if other is not main and other.has("quantized_layers") and _layers(other) != self.layers:
                raise _conflict(source, "quantized_layers")
        elif labels[0] or not any(key.startswith("kv_cache") for key in present):
            self._uniform = parse_algorithm(_relabelled(settings, source))
        if labels[0] != labels[1]:
            raise _conflict(source, "quant_algo", labels[1], labels[0])
        exclusions = (*main.names("ignore"), *main.names("exclude_modules"))
        wildcards = [fnmatch.translate(entry) for entry in exclusions if any(mark in entry for mark in "*?[")]
        self._exclusions = Substrings(exclusions)
        self._wildcards = re.compile("|".join(wildcards)) if wildcards else None

    @property
    def algorithm_names(self) -> set[str]:
        return {name for name, _ in filter(None, (self._uniform, *self.layers.values()))}

    def algorithm(self, module: str, stacked_as: str | None = None) -> Algorithm | None:
        if self._uniform is not None or module in self.layers:
            return self._uniform or self.layers[module]
        return next(filter(None, map(self.layers.get, self._keys_for(module, stacked_as))), None)

    def quantizes(self, module: str, stacked_as: str | None = None) -> bool:
        """As vLLM decides it: an exclusion is a substring, or a shell wildcard."""
        is_wild = self._wildcards is not None and self._wildcards.match(module) is not None
        return not (is_wild or self._exclusions.match(module) or self.algorithm(module, stacked_as) is None)

    def _keys_for(self, module: str, stacked_as: str | None) -> Iterator[str]:
        """The keys of `quantized_layers` that cover a module, the closest first."""
        if stacked_as:
            yield stacked_as
        names = sorted(self._family.served_names([module]), key=lambda name: (-len(name), name))
        yield from names
        if self._family.is_head(module):
            yield "lm_head"
        while names := [parent for name in names if (parent := name.rpartition(".")[0])]:
            yield from names


def write_config(checkpoint: Checkpoint) -> tuple[Json, Json]:
    """The section of `config.json`, and the companion file."""
    members = _modules_by_algorithm(checkpoint)
    # `mlp.gate` as a substring would catch `mlp.gate_proj`; the wildcard `mlp.gat[e]` does not.
    excluded = [
        f"{name[:-1]}[{name[-1]}]" if collides else name for name, collides in dense_names(checkpoint).items()
    ]
    groups: list[Json] = []
    if len(members) > 1:
        keys = _layer_keys(checkpoint, members)
        layers = {key: _entry(algorithm) for algorithm, own in keys.items() for key in own}
        shared = own = {"quant_algo": MIXED, "quantized_layers": layers}
        groups = [_group(algorithm, targets) for algorithm, targets in keys.items()]
    else:
        algorithm = next(iter(members), "FP8")
        own = _entry(algorithm)
        shared = {key: own[key] for key in ("quant_algo", "group_size") if key in own}
        groups = [] if algorithm == SMOOTHED else [_group(algorithm, ["Linear"])]
    in_section, in_companion = cache_settings(checkpoint.kv_cache)
    section = {"quant_method": "modelopt", "producer": _PRODUCER, **shared, "ignore": excluded, **in_section}
    if groups:
        section["config_groups"] = {f"group_{index}": group for index, group in enumerate(groups)}
    return section, {
        "producer": _PRODUCER,
        "quantization": own | in_companion | {"exclude_modules": excluded},
    }


def _modules_by_algorithm(checkpoint: Checkpoint) -> dict[str, list[str]]:
    members, name_of = defaultdict(list), cache(written_as)
    for module, weight in checkpoint.weights.items():
        if (algorithm := name_of(weight.scheme)) is None:
            raise RefusedError(f"{module}: no ModelOpt algorithm is {weight.scheme}")
        members[algorithm].append(module)
    if SMOOTHED in members:
        # AWQ folds most of its factors away, and those modules look like plain NVFP4.
        members[SMOOTHED] += members.pop("NVFP4", [])
    return members


def _layer_keys(checkpoint: Checkpoint, members: dict[str, list[str]]) -> dict[str, list[str]]:
    """A layer's experts are listed as one, which is how servers look them up."""
    family = family_of(checkpoint.config)
    return {
        algorithm: sorted(
            loader_names(checkpoint, {family.expert_bank(m) or m for m in modules}), key=natural_key
        )
        for algorithm, modules in members.items()
    }


def _entry(algorithm: str) -> Json:
    entry: Json = {"quant_algo": algorithm}
    if size := WRITTEN[algorithm].cell_columns:
        entry["group_size"] = size
    return entry | {"has_zero_point": False, "pre_quant_scale": True} if algorithm == SMOOTHED else entry


def _group(algorithm: str, targets: list[str]) -> Json:
    """The algorithm in the words of compressed-tensors, as ModelOpt repeats it."""
    scheme, inputs = WRITTEN[algorithm], WRITTEN[algorithm].activations
    if scheme.granularity == "block":
        blocks = {"strategy": "block", "block_structure": [scheme.cell_rows, scheme.cell_columns]}
        return {"weights": _arguments(scheme.element, 0) | blocks, "targets": targets}
    group: Json = {"weights": _arguments(scheme.element, scheme.cell_columns)}
    if inputs is not None:
        group["input_activations"] = _arguments(inputs.element, inputs.group_size)
        if not inputs.static:
            group["weights"]["strategy"] = scheme.granularity
            group["input_activations"] |= {"dynamic": True, "strategy": inputs.granularity}
    return group | {"targets": targets}


def _arguments(element: Element, group_size: int) -> Json:
    arguments = {"dynamic": False, "num_bits": element.bits, "type": "float"}
    return arguments | {"group_size": group_size} if group_size else arguments


def _sections(source: Source) -> list[Settings]:
    found = (find_quantization(source.config, source.config_file), read_companion(source, COMPANION))
    sections = [part.section("quantization") if part.has("quantization") else part for part in found if part]
    if not sections:
        raise damaged("file-missing", "the file is missing", file=COMPANION, fix="Download it again.")
    return sections


def _is_hybrid(settings: Settings) -> bool:
    if settings.text("quant_method", "") != NATIVE_FP8:
        if settings.has("moe_quant_algo"):
            raise unsupported(settings, "moe_quant_algo", "experts that quantized_layers lists")
        return False
    sides = settings.values.get("weight_block_size")
    if sides != [128, 128]:
        raise unsupported(settings, f"hybrid with FP8 blocks of {str(sides)[:80]}", "blocks of 128 x 128")
    return True


def _layers(settings: Settings) -> dict[str, Algorithm]:
    layers = settings.section("quantized_layers")
    if not layers.values:
        raise settings.invalid(f"{layers.where} is missing, and {MIXED} needs it")
    # A model may list each of 100,000 experts, in two or three ways.
    parsed: dict[str, Algorithm] = {}
    for key, entry in layers.values.items():
        if (text := repr(entry)) not in parsed:
            parsed[text] = parse_algorithm(layers.section(key))
    return {key: parsed[repr(entry)] for key, entry in layers.values.items()}


def _relabelled(settings: Settings, source: Source) -> Settings:
    """ModelOpt says twice whether NVFP4's activations are quantized. vLLM takes either denial."""
    label, groups = settings.text("quant_algo").upper(), settings.section("config_groups")
    if label not in ("NVFP4", _WEIGHT_ONLY):
        return settings
    has_inputs = {name: groups.section(name).has("input_activations") for name in groups.values}
    for name in (name for name in has_inputs if has_inputs[name] != (label == "NVFP4")):
        message = "quant_algo and a config group disagree on whether activations are quantized"
        fix = f"Weight-only NVFP4 is labelled {_WEIGHT_ONLY}, and has no input_activations or input scales."
        source.notes.append(
            Finding("config-conflict", "error", message, settings.file, name, None, label, fix)
        )
    if not has_inputs or any(has_inputs.values()):
        return settings
    return Settings({**settings.values, "quant_algo": _WEIGHT_ONLY}, settings.file, settings.where)


def _conflict(
    source: Source, key: str, expected: str | None = None, found: str | None = None
) -> CheckpointError:
    message, fix = f"{key} differs from that in {COMPANION}", "Make the two agree."
    return damaged(
        "config-conflict", message, file=source.config_file, expected=expected, found=found, fix=fix
    )
