"""What a check is given, and what it returns."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from weighbridge.execution.runner import Runner, Threads
from weighbridge.ir.checkpoint import Checkpoint
from weighbridge.ir.findings import Finding, WeighbridgeError
from weighbridge.ir.scheme import Fidelity
from weighbridge.reports.model import Check
from weighbridge.storage.source import Source


@dataclass(frozen=True, kw_only=True)
class CheckOptions:
    layers: re.Pattern[str] | None = None
    allow_lossy: bool = False
    backend: str = "auto"
    text: Path | None = None
    max_tokens: int | None = None
    runtime: str | None = None
    tensor_parallel: int = 1
    kernel_source: Path | None = None

    def selects(self, module: str) -> bool:
        return self.layers is None or self.layers.search(module) is not None


@dataclass(frozen=True)
class Job:
    """`source` holds the files of `checkpoint`, and in `faults` the damage met while they were read."""

    source: Source
    checkpoint: Checkpoint
    reference: Checkpoint | None = None
    options: CheckOptions = field(default_factory=CheckOptions)
    runner: Runner = field(default_factory=Threads)


@dataclass(frozen=True)
class Outcome:
    check: Check
    findings: list[Finding] = field(default_factory=list)
    # From a check that compared the weights with a reference, and passed.
    fidelity: Fidelity | None = None


def skipped(name: str, reason: str) -> Outcome:
    return Outcome(Check(name=name, status="skipped", summary=reason))


def compile_pattern(pattern: str | None, option: str) -> re.Pattern[str] | None:
    try:
        return None if pattern is None else re.compile(pattern)
    except re.error as error:
        raise WeighbridgeError(f"{option} {pattern!r} is not a regular expression: {error}") from error
