"""Typed access to configs and records that we did not write."""

import math
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from pprint import pformat
from typing import Any

from weighbridge.ir.checkpoint import Checkpoint, Json, text_sections, with_text_sections
from weighbridge.ir.findings import CheckpointError, Finding, UnsupportedError, damaged
from weighbridge.storage import limits

_REQUIRED: Any = object()
_ANYWHERE = ("quant_method", "comment", "_comment")
_QUANTIZATION_KEYS = ("quantization_config", "compression_config")
# GPTQModel and AutoRound add these to other formats' configs, and rebuild the matrices as they load.
_ROTATION_KEYS = ("rotation", "rotation_config", "spinquant_config")


class Settings:
    """A mapping whose getters name the file and the key when a value is wrong. Null counts as absent."""

    def __init__(self, values: object, file: str, where: str) -> None:
        self.file, self.where = file, where
        if not isinstance(values, Mapping):
            raise self.invalid(f"{where} must be a mapping", found=values)
        self.values: Mapping[Any, Any] = values

    def has(self, key: str) -> bool:
        return self.values.get(key) is not None

    def invalid(self, message: str, found: object = None) -> CheckpointError:
        shown = None if found is None else repr(found)[:80]
        fix = "Correct it, or export the model again."
        return damaged("config-invalid", message, file=self.file, found=shown, fix=fix)

    def text(self, key: str, default: str = _REQUIRED, choices: Collection[str] = ()) -> str:
        """A keyword, in lower case."""
        value: str = self._get(key, default, str, "text").strip().lower()
        if choices and value not in choices:
            raise self.invalid(f"{self.where}.{key} must be one of {', '.join(choices)}", value)
        return value

    def integer(
        self, key: str, default: int = _REQUIRED, least: int = 0, most: int = limits.DIMENSION
    ) -> int:
        value = self._get(key, default, (int, float), "a whole number")
        if isinstance(value, bool) or not least <= value <= most or value != int(value):
            raise self.invalid(f"{self.where}.{key} must be a whole number from {least} to {most}", value)
        return int(value)

    def number(self, key: str, default: float = _REQUIRED) -> float:
        value = self._get(key, default, (int, float), "a number")
        if isinstance(value, bool) or not abs(value) < 1e38 or math.isnan(value):
            raise self.invalid(f"{self.where}.{key} must be a finite number", value)
        return float(value)

    def flag(self, key: str, default: bool = _REQUIRED) -> bool:
        return bool(self._get(key, default, bool, "true or false"))

    def names(self, key: str) -> list[str]:
        value = self._get(key, [], (list, str), "a list of names")
        value = [value] if isinstance(value, str) else value
        if not all(isinstance(entry, str) for entry in value):
            raise self.invalid(f"{self.where}.{key} must be a list of names", value)
        return list(value)

    def section(self, key: str) -> "Settings":
        return Settings(self._get(key, {}, Mapping, "a mapping"), self.file, f"{self.where}.{key}")

    def sections(self, key: str) -> list["Settings"]:
        entries = self._get(key, [], list, "a list")
        return [
            Settings(entry, self.file, f"{self.where}.{key}[{index}]") for index, entry in enumerate(entries)
        ]

    def _get(self, key: str, default: Any, kind: Any, description: str) -> Any:
        value = self.values.get(key)
        if value is None:
            if default is _REQUIRED:
                raise self.invalid(f"{self.where}.{key} is missing")
            return default
        if not isinstance(value, kind):
            raise self.invalid(f"{self.where}.{key} must be {description}", value)
        return value


class KnownKeys:
    """The keys of a quantization config that a reader acts on, or that no output depends on.

    Paths are separated by spaces, as in `KnownKeys("bits meta groups.*.size data_type=int")`. A `*` stands
    for any name, and lists are looked through. A path covers all that lies below it, unless a longer path
    goes on from it. `=` limits a key to one value, and may be repeated.
    """

    def __init__(self, paths: str = "") -> None:
        self._paths = paths.split()
        self._tree: Json = {}
        for path in self._paths:
            node = self._tree
            for name in path.split("."):
                node = node.setdefault(name, {})

    def __or__(self, other: "KnownKeys") -> "KnownKeys":
        return KnownKeys(" ".join(self._paths + other._paths))

    def under(self, *sections: str) -> "KnownKeys":
        return KnownKeys(" ".join(f"{section}.{path}" for section in sections for path in self._paths))

    def note_others(self, checkpoint: Checkpoint, places: Iterable[Settings]) -> None:
        """Record every other key in the checkpoint. One that is null or empty says nothing."""
        message = "this quantization setting is not understood, and no check takes it into account"
        fix = "Find out what reads it, and remove it if nothing does."
        for settings in places:
            for key, value in _unknown(settings.values, self._tree, ""):
                if checkpoint.unknown_settings.setdefault(key, value) != value:
                    checkpoint.unknown_settings[key] += f" or {value}"
                checkpoint.notes.append(
                    Finding("setting-unknown", "warning", message, settings.file, key, None, value[:80], fix)
                )


def _unknown(value: object, known: Json, prefix: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, list):
        for index, entry in enumerate(value):
            yield from _unknown(entry, known, f"{prefix}{index}.")
    elif isinstance(value, Mapping):
        for key, entry in value.items():
            if key in _ANYWHERE or entry in (None, "", [], {}) or getattr(entry, "size", 1) == 0:
                continue
            if below := known.get(key, known.get("*")):
                yield from _unknown(entry, below, f"{prefix}{key}.")
            elif below is None and f"{key}={entry}".lower() not in known:
                yield f"{prefix}{key}", pformat(entry, width=sys.maxsize)


def quantization_sections(config: Json, file: str) -> Iterator[Settings]:
    """The sections of a model config that describe its quantization, in the order that loaders look."""
    for key in _QUANTIZATION_KEYS:
        for prefix, section in text_sections(config).items():
            if section.get(key):
                yield Settings(section[key], file, prefix + key)


def find_quantization(config: Json, file: str) -> Settings | None:
    return next(quantization_sections(config, file), None)


def refuse_unstored_rotation(settings: Settings) -> None:
    for key in filter(settings.values.get, _ROTATION_KEYS):
        raise UnsupportedError(
            f"{settings.file}: {settings.where}.{key} is not supported: the loader rotates activations by "
            "matrices that only its own code knows, and the weights are wrong without them. "
            "Quantize the original model without a rotation."
        )


def without_quantization(config: Json) -> Json:
    return with_text_sections(
        config,
        lambda section: {key: value for key, value in section.items() if key not in _QUANTIZATION_KEYS},
    )
