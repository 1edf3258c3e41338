"""ModelOpt's algorithms, and the two files that name one."""

import fnmatch
import re
from dataclasses import dataclass, replace

from weighbridge.formats.common.companion import read_companion
from weighbridge.formats.common.exclusions import dense_names
from weighbridge.formats.common.settings import Settings, find_quantization
from weighbridge.formats.common.substrings import Substrings
from weighbridge.ir.checkpoint import Checkpoint, Json
from weighbridge.ir.findings import UnsupportedError, damaged
from weighbridge.ir.scheme import (
    FP4,
    FP8,
    FP8_DYNAMIC,
    FP8_STATIC,
    NVFP4_ACTIVATIONS,
    WHOLE,
    Activations,
    Element,
    Scheme,
)
from weighbridge.storage.source import Source

COMPANION = "hf_quant_config.json"
# The one algorithm whose modules may scale each input column.
SMOOTHED = "NVFP4_AWQ"
_NVFP4 = Scheme(FP4, 1, 16, "F8_E4M3", global_scale="tensor")
ALGORITHMS = {
    "NVFP4": replace(_NVFP4, activations=NVFP4_ACTIVATIONS),
    "W4A16_NVFP4": _NVFP4,
    SMOOTHED: replace(_NVFP4, activations=NVFP4_ACTIVATIONS),
    "FP8": Scheme(FP8, WHOLE, WHOLE, "F32", activations=FP8_STATIC),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme(FP8, 1, WHOLE, "F32", activations=FP8_DYNAMIC),
    "FP8_PB_WO": Scheme(FP8, 128, 128, "F32", activations=Activations(FP8, "group", 128)),
    "MXFP8": Scheme(FP8, 1, 32, "F8_E8M0", activations=Activations(FP8, "group", 32, scale_dtype="F8_E8M0")),
}
# Loaders know the format by this name. The version is that of the release whose layout is written.
_PRODUCER = {"name": "modelopt", "version": "0.49.0"}


@dataclass(frozen=True, slots=True)
class Config:
    algorithm: str
    has_kv_cache: bool
    exclusions: Substrings
    wildcards: re.Pattern[str] | None

    def excludes(self, module: str) -> bool:
        """As vLLM decides it: an entry is a substring, or a shell wildcard."""
        is_wild = self.wildcards is not None and self.wildcards.match(module) is not None
        return is_wild or self.exclusions.match(module)


def read_config(source: Source) -> Config:
    found = (find_quantization(source.config, source.config_file), read_companion(source, COMPANION))
    sections = [part.section("quantization") if part.has("quantization") else part for part in found if part]
    if not sections:
        raise damaged("file-missing", "the file is missing", file=COMPANION, fix="Download it again.")
    # Some exports name only the method in config.json.
    sections = [section for section in sections if section.has("quant_algo")] or sections
    config, *others = map(_parse, sections)
    if others and others[0].algorithm != config.algorithm:
        raise damaged(
            "config-conflict",
            f"quant_algo differs from that in {COMPANION}",
            file=source.config_file,
            expected=others[0].algorithm,
            found=config.algorithm,
            fix="Make the two agree.",
        )
    is_weight_only = config.algorithm == "NVFP4" and _denies_activations(sections[0])
    return replace(
        config,
        algorithm="W4A16_NVFP4" if is_weight_only else config.algorithm,
        has_kv_cache=any(part.has_kv_cache for part in (config, *others)),
    )


def write_config(checkpoint: Checkpoint, algorithm: str) -> tuple[Json, Json]:
    """The section of `config.json`, and the companion file."""
    scheme, has_cache = ALGORITHMS[algorithm], checkpoint.kv_cache is not None
    # `mlp.gate` as a substring would catch `mlp.gate_proj`; the wildcard `mlp.gat[e]` does not.
    excluded = [
        f"{name[:-1]}[{name[-1]}]" if collides else name for name, collides in dense_names(checkpoint).items()
    ]
    shared: Json = {"quant_algo": algorithm}
    if scheme.granularity == "group":
        shared["group_size"] = scheme.cell_columns
    section = {"quant_method": "modelopt", "producer": _PRODUCER, **shared, "ignore": excluded}
    own = {**shared, "kv_cache_quant_algo": "FP8" if has_cache else None, "exclude_modules": excluded}
    if algorithm == SMOOTHED:
        own |= {"has_zero_point": False, "pre_quant_scale": True}
    elif algorithm in ("NVFP4", "W4A16_NVFP4", "FP8"):
        group = {"weights": _arguments(scheme.element, scheme.cell_columns), "targets": ["Linear"]}
        if scheme.activations:
            group["input_activations"] = _arguments(scheme.element, scheme.activations.group_size)
        section["config_groups"] = {"group_0": group}
    if has_cache:
        section["kv_cache_scheme"] = _arguments(FP8, 0)
    return section, {"producer": _PRODUCER, "quantization": own}


def _arguments(element: Element, group_size: int) -> Json:
    arguments = {"dynamic": False, "num_bits": element.bits, "type": "float"}
    return arguments | {"group_size": group_size} if group_size else arguments


def _parse(settings: Settings) -> Config:
    algorithm = settings.text("quant_algo").upper()
    if algorithm not in ALGORITHMS:
        raise _unsupported(settings, f"quant_algo {algorithm[:80]}", ", ".join(ALGORITHMS))
    scheme = ALGORITHMS[algorithm]
    if scheme.element == FP4 and (size := settings.integer("group_size", 16)) != scheme.cell_columns:
        raise _unsupported(settings, f"NVFP4 with group_size {size}", "groups of 16")
    if settings.has("weight_scale_encoding"):
        raise _unsupported(settings, "weight_scale_encoding", "plain scales")
    exclusions = (*settings.names("ignore"), *settings.names("exclude_modules"))
    wildcards = [fnmatch.translate(entry) for entry in exclusions if any(mark in entry for mark in "*?[")]
    pattern = re.compile("|".join(wildcards)) if wildcards else None
    return Config(algorithm, _has_kv_cache(settings), Substrings(exclusions), pattern)


def _denies_activations(settings: Settings) -> bool:
    """Some weight-only exports say NVFP4. vLLM knows them by their config groups."""
    groups = settings.section("config_groups")
    return bool(groups.values) and not any(
        groups.section(name).has("input_activations") for name in groups.values
    )


def _has_kv_cache(settings: Settings) -> bool:
    if isinstance(settings.values.get("kv_cache_scheme"), dict):
        cache = settings.section("kv_cache_scheme")
        kind = f"{cache.text('type')}{cache.integer('num_bits')}".replace("float", "fp")
    else:
        kind = settings.text("kv_cache_scheme", "") or settings.text("kv_cache_quant_algo", "none")
    if kind not in ("fp8", "none"):
        raise _unsupported(settings, f"KV cache of {kind[:80].upper()}", "FP8")
    return kind == "fp8"


def _unsupported(settings: Settings, what: str, supported: str) -> UnsupportedError:
    return UnsupportedError(
        f"{settings.file}: ModelOpt's {what} is not supported. Weighbridge reads {supported}."
    )
