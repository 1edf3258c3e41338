"""Findings, and the errors that carry one."""

from dataclasses import dataclass
from typing import Literal

Severity = Literal["error", "warning", "info"]


@dataclass(frozen=True, slots=True)
class Finding:
    """One thing worth telling the user. `code` is stable; the wording is not."""

    code: str
    severity: Severity
    message: str
    file: str | None = None
    tensor: str | None = None
    expected: str | None = None
    found: str | None = None
    fix: str | None = None
    count: int = 1
    examples: tuple[str, ...] = ()

    def __str__(self) -> str:
        text = ": ".join(part for part in (self.file, self.tensor, self.message) if part)
        details = [f"expected {self.expected}"] if self.expected else []
        details += [f"found {self.found}"] if self.found else []
        if details:
            text += f" ({', '.join(details)})"
        if self.count > 1:
            text += f" [and {self.count - 1:,} more like it]"
        return f"{text}. {self.fix}" if self.fix else text


class WeighbridgeError(Exception):
    """The work could not be done. The message says why, and what to do."""


class CheckpointError(WeighbridgeError):
    """A checkpoint is damaged or contradicts itself."""

    def __init__(self, finding: Finding) -> None:
        super().__init__(finding)
        self.finding = finding


class UnsupportedError(WeighbridgeError):
    """The input may be sound, but is of a kind that Weighbridge does not read."""


class RefusedError(WeighbridgeError):
    """The conversion would lose more than the options permit. Nothing was written."""


def damaged(
    code: str,
    message: str,
    *,
    file: object = None,
    tensor: str | None = None,
    expected: object = None,
    found: object = None,
    fix: str | None = None,
) -> CheckpointError:
    return CheckpointError(
        Finding(code, "error", message, _text(file), tensor, _text(expected), _text(found), fix)
    )


def _text(value: object) -> str | None:
    return None if value is None else str(value)
