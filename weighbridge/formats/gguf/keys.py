"""Taking the model's keys from a GGUF header, each with its type checked."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from weighbridge.ir.findings import CheckpointError, damaged
from weighbridge.storage.containers.gguf import Metadata

_LARGEST_SIZE = 1 << 31


def as_float32(value: Any) -> float:
    """The shortest decimal that is the same float32, so that 1e-6 reads back as 1e-6."""
    with np.errstate(over="ignore"):
        return float(str(np.float32(value)))


class Keys:
    """Those under `ARCHITECTURE.`. What nobody took is a setting that is not understood."""

    def __init__(self, metadata: Metadata, architecture: str, file: str) -> None:
        self.file, self._prefix = file, f"{architecture}."
        self._values = {
            key.removeprefix(self._prefix): value
            for key, value in metadata.items()
            if key.startswith(self._prefix)
        }
        self._taken: set[str] = set()

    def take(self, key: str) -> Any:
        self._taken.add(key)
        return self._values.get(key)

    def size(self, key: str, default: int | None = None, least: int = 1, most: int = _LARGEST_SIZE) -> int:
        value = self.take(key)
        if value is None and default is not None:
            return default
        if not isinstance(value, np.integer) or not least <= value <= most:
            raise self.invalid(key, f"a whole number from {least} to {most:,}")
        return int(value)

    def number(self, key: str, default: float | None = None) -> float:
        """llama.cpp takes a zero for a key that was left out."""
        value = self.take(key)
        if default is not None and (value is None or (isinstance(value, np.floating) and value == 0)):
            return default
        if not isinstance(value, np.floating) or not 0 < as_float32(value) < np.inf:
            raise self.invalid(key, "a positive float")
        return as_float32(value)

    def text(self, key: str, default: str) -> str:
        value = self.take(key)
        if value is not None and not isinstance(value, str):
            raise self.invalid(key, "a string")
        return default if value is None else value

    def ignore(self, key: str) -> None:
        self._taken.add(key)

    def allow(self, neutral: Mapping[str, float]) -> None:
        """Keys that change nothing while they have these values."""
        for key, usual in neutral.items():
            if isinstance(value := self._values.get(key), np.number) and as_float32(value) == usual:
                self._taken.add(key)

    def untaken(self) -> dict[str, str]:
        rest = {key: value for key, value in self._values.items() if key not in self._taken}
        return {self._prefix + key: str(value)[:200] for key, value in rest.items()}

    def invalid(self, key: str, expected: str) -> CheckpointError:
        return damaged(
            "config-invalid",
            "a key of the model is missing or invalid",
            file=self.file,
            tensor=self._prefix + key,
            expected=expected,
            found=repr(self._values[key])[:60] if key in self._values else "no such key",
            fix="Convert the model again.",
        )
