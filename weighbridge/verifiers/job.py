"""What a check is given, and what it returns."""

from dataclasses import dataclass, field
from pathlib import Path

from weighbridge.execution.runner import Runner, Threads
from weighbridge.ir.checkpoint import Checkpoint
from weighbridge.ir.findings import WeighbridgeError
from weighbridge.ir.patterns import Patterns
from weighbridge.kernels.gpu.device import Gpu
from weighbridge.reports.assembly import Outcome as Outcome
from weighbridge.reports.model import Check
from weighbridge.runtimes.deployment import GPU_NEEDS_RUNTIME, Deployment
from weighbridge.storage.source import Source


@dataclass(frozen=True, kw_only=True)
class CheckOptions:
    layers: Patterns | None = None
    allow_lossy: bool = False
    backend: str = "auto"
    # Where new codes are compared with their originals. None is the CPU.
    device: Gpu | None = None
    text: Path | None = None
    max_tokens: int | None = None
    runtime: str | None = None
    runtime_path: Path | None = None
    # Whether the audit also asks the installed loader, where the runtime offers a dry load.
    dry_load: bool = True
    gpu: str | None = None
    tensor_parallel: int = 1
    kernel_source: Path | None = None

    def __post_init__(self) -> None:
        Deployment.of(self.gpu, self.tensor_parallel)
        if self.gpu is not None and self.runtime is None:
            raise WeighbridgeError(GPU_NEEDS_RUNTIME)

    @property
    def deployment(self) -> Deployment:
        return Deployment.of(self.gpu, self.tensor_parallel)

    def selects(self, module: str) -> bool:
        return self.layers is None or bool(self.layers.search(module))


@dataclass(frozen=True)
class Job:
    """`source` holds the files of `checkpoint`, and in `faults` the damage met while they were read."""

    source: Source
    checkpoint: Checkpoint
    reference: Checkpoint | None = None
    options: CheckOptions = field(default_factory=CheckOptions)
    runner: Runner = field(default_factory=Threads)


def skipped(name: str, reason: str) -> Outcome:
    return Outcome(Check(name=name, status="skipped", summary=reason))
