"""Findings, and the errors that carry one."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal

Severity = Literal["error", "warning", "info"]

_EXAMPLES_KEPT = 8
_SEVERITY_ORDER = {"error": 0, "warning": 1, "info": 2}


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

    # The Report of the checks that did run, if one that could not is the cause.
    report: Any = None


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


def fold_findings(findings: Iterable[Finding]) -> list[Finding]:
    """Merge findings that differ only in where they are, and put the gravest first."""
    alike: dict[tuple[str, str, str], list[Finding]] = {}
    distinct = dict.fromkeys(findings)
    errors = {(each.code, each.tensor) for each in distinct if each.severity == "error" and each.tensor}
    for finding in distinct:
        if finding.severity != "error" and (finding.code, finding.tensor) in errors:
            continue  # another check found the same, and holds it graver
        alike.setdefault((finding.code, finding.severity, finding.message), []).append(finding)
    folded = []
    for first, *others in alike.values():
        places = (*first.examples, *(other.tensor or other.file or "" for other in others[:_EXAMPLES_KEPT]))
        count = first.count + sum(other.count for other in others)
        folded.append(replace(first, count=count, examples=tuple(filter(None, places))[:_EXAMPLES_KEPT]))
    return sorted(folded, key=lambda finding: _SEVERITY_ORDER[finding.severity])


def _text(value: object) -> str | None:
    return None if value is None else str(value)
