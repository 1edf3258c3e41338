"""The one report that `convert`, `verify` and `audit` return."""

from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PrivateAttr, model_validator

from weighbridge.ir.findings import Finding
from weighbridge.ir.scheme import Fidelity
from weighbridge.storage.sightings import Sighting, sight

Status = Literal["passed", "failed", "skipped"]
# A figure that is NaN or infinite is stored as null, since JSON has no such numbers.
Figures = dict[str, float | None]


class _Record(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True)


class Layer(_Record):
    """What one check measured on one module."""

    module: str
    scheme: str
    status: Status
    fidelity: Fidelity | None = None
    figures: Figures = {}
    note: str | None = None


_ALL_OF_A_LAYER = set(Layer.model_fields)


def compact_layer(
    module: str, scheme: str, fidelity: Fidelity | None, figures: Figures, note: str | None
) -> Layer:
    """A layer that passed if it has a fidelity. A set of its own fields' names would triple its size."""
    status = "passed" if fidelity else "failed"
    return Layer.model_construct(
        _ALL_OF_A_LAYER,
        module=module,
        scheme=scheme,
        status=status,
        fidelity=fidelity,
        figures=figures,
        note=note,
    )


class Engine(_Record):
    """The runtime that the serve check started. The check's `backend` is its name, and `device` the GPU."""

    version: str
    # What the runtime chose for its layers, under its own names.
    kernels: list[str] = []


class Runs(_Record):
    """The model or kv check's means over runs of neighbouring tokens. Two reports are compared run by run."""

    model_config = ConfigDict(allow_inf_nan=False)

    tokens_sha256: str
    kl: list[float]
    top1_agreement: list[float]
    log_perplexity_ratio: list[float]

    @model_validator(mode="after")
    def _are_of_one_length(self) -> Self:
        if not len(self.kl) == len(self.top1_agreement) == len(self.log_perplexity_ratio):
            raise ValueError("the runs' lists differ in length")
        return self


class Profile(_Record):
    """What an audit without errors learned of a checkpoint. A model card is written from it."""

    parameters: int
    # Of the stored tensors.
    bytes: int
    bits_per_weight: float | None
    bits_per_quantized_weight: float | None
    # The Hub id of the original, by the checkpoint's provenance record.
    base_model: str | None
    # The runtimes that should load it on this GPU and in this many parts, each with the release of its rules.
    runtimes: dict[str, str]
    gpu: str
    tensor_parallel: int


class Check(_Record):
    """A check that ran, or the reason why it did not."""

    name: str
    status: Status
    summary: str
    backend: str | None = None
    device: str | None = None
    engine: Engine | None = Field(default=None, exclude_if=lambda engine: engine is None)
    # How many modules the check applies to. `layers` lists those that it looked at.
    layers_total: int = 0
    figures: Figures = {}
    layers: list[Layer] = []
    runs: Runs | None = Field(default=None, exclude_if=lambda runs: runs is None)
    profile: Profile | None = Field(default=None, exclude_if=lambda profile: profile is None)


class Subject(_Record):
    """A checkpoint that the report is about."""

    path: str
    format: str | None
    hub_commit: str | None = None
    # SHA-256 by relative path. Empty unless the report was written to a file.
    files: dict[str, str] = {}
    _sighting: Sighting = PrivateAttr(default_factory=Sighting)

    @property
    def sighting(self) -> Sighting:
        return self._sighting

    def sight_at(self, root: Path) -> None:
        self._sighting = sight(root)


class Report(_Record):
    """The verdict of `convert`, `verify` or `audit`, and the evidence for it."""

    schema_version: Literal[1] = 1
    command: Literal["convert", "verify", "audit"]
    verdict: Literal["pass", "fail"]
    # Of the checkpoint against the reference. None where the two were not compared.
    fidelity: Fidelity | None = None
    checkpoint: Subject
    reference: Subject | None = None
    # The model that supplied what a state dict or a package lacks.
    base: Subject | None = None
    checks: list[Check]
    findings: list[Finding]
    versions: dict[str, str] = {}
    # From a conversion for a runtime: the shell command that serves the result.
    serve_command: str | None = Field(default=None, exclude_if=lambda command: command is None)
    # From an audit of several checkpoints: the report of each. `checks` then has a line for each of them.
    members: list["Report"] = Field(default=[], exclude_if=lambda members: not members)

    @property
    def passed(self) -> bool:
        return self.verdict == "pass"

    def check(self, name: str) -> Check | None:
        return next((check for check in self.checks if check.name == name), None)
