"""Typed access to configs and records that we did not write."""

import math
from collections.abc import Collection, Mapping
from typing import Any

from weighbridge.ir.checkpoint import Json
from weighbridge.ir.findings import CheckpointError, UnsupportedError, damaged
from weighbridge.storage import limits

_REQUIRED: Any = object()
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


def find_quantization(config: Json, file: str) -> Settings | None:
    """The section of a model config that describes its quantization, wherever loaders look for it."""
    nested = config.get("text_config")
    places = [(config, "quantization_config", ""), (nested, "quantization_config", "text_config.")]
    for section, key, prefix in (*places, (config, "compression_config", "")):
        if isinstance(section, dict) and section.get(key):
            return Settings(section[key], file, prefix + key)
    return None


def refuse_unstored_rotation(settings: Settings) -> None:
    for key in filter(settings.values.get, _ROTATION_KEYS):
        raise UnsupportedError(
            f"{settings.file}: {settings.where}.{key} is not supported: the loader rotates activations by "
            "matrices that only its own code knows, and the weights are wrong without them. "
            "Quantize the original model without a rotation."
        )


def without_quantization(config: Json) -> Json:
    result = {key: value for key, value in config.items() if key not in _QUANTIZATION_KEYS}
    if isinstance(nested := result.get("text_config"), dict):
        result["text_config"] = {key: value for key, value in nested.items() if key not in _QUANTIZATION_KEYS}
    return result
