"""What a runtime is asked when it is run for real, and what it answers."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from weighbridge.ir.checkpoint import Json
from weighbridge.ir.dtypes import Array
from weighbridge.ir.findings import Finding, WeighbridgeError
from weighbridge.runtimes.stored import Stored

_LONGEST_CAUSE = 400


@dataclass(frozen=True, kw_only=True)
class Request:
    stored: Stored
    # Each is one prompt, of token ids.
    windows: list[list[int]]
    # How many of the likeliest tokens to score at each position.
    top: int
    # `--runtime-path`: the runtime's own Python, or its folder of programs.
    runtime_path: Path | None = None
    tensor_parallel: int = 1
    use_gpu: bool = True
    has_tokenizer: bool
    seconds: float
    # For a runtime that has a tokenizer of its own.
    texts: list[str] = field(default_factory=list)

    @property
    def path(self) -> Path:
        return self.stored.source.origin.root


@dataclass(frozen=True, kw_only=True)
class Scores:
    """A row for each token of each window but its last: some tokens that could come next, and their logprobs.

    A row of `tokens` begins with the token that does come next, and goes on with the likeliest ones.
    """

    version: str
    device: str
    kernels: list[str]
    tokens: Array
    logprobs: Array
    # The ids of each of the request's texts, with the special tokens that the runtime puts around it.
    text_tokens: list[list[int]] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)

    @staticmethod
    def of(answer: Mapping[str, Any], findings: list[Finding] | None = None) -> "Scores":
        """From a worker's answer."""
        try:
            return Scores(
                version=answer["version"],
                device=answer["device"],
                kernels=answer["kernels"],
                tokens=np.array(answer["tokens"], np.int64),
                logprobs=np.array(answer["logprobs"], np.float64),
                text_tokens=answer.get("text_tokens", []),
                findings=findings or [],
            )
        except (KeyError, TypeError, ValueError) as error:
            message = "the runtime's answer is not a table of scores"
            raise EngineError(
                Finding("serve-failed", "error", message, found=cause_of(error)), answer
            ) from error


class EngineError(WeighbridgeError):
    """The runtime gave no scores. `answer` is what its worker had learnt by then."""

    def __init__(self, finding: Finding, answer: Mapping[str, Any] | None = None) -> None:
        super().__init__(str(finding))
        self.finding, self.answer = finding, answer or {}


@dataclass(frozen=True, slots=True)
class BuiltModel:
    # With the loader's defaults.
    config: Json
    # Of each parameter, by its name in memory.
    shapes: dict[str, tuple[int, ...]]
    # False if the server may use other code for this config.
    is_binding: bool


@dataclass(frozen=True)
class DryLoad:
    """What the installed loader made of a checkpoint's headers. `release` is None if it was not asked."""

    release: str | None
    findings: list[Finding] = field(default_factory=list)
    # The codes of written rules that only predict what this load has shown.
    settles: tuple[str, ...] = ()
    # What was done, in the words of the audit's summary.
    trial: str = "dry load"
    # Where the trial did not hold the model against the tensors.
    model: BuiltModel | None = None

    @staticmethod
    def untried(reason: str) -> "DryLoad":
        message = "the installed loader was not asked, so only the written rules apply"
        return DryLoad(None, [Finding("loader-untried", "warning", message, found=reason)])


def cause_of(error: BaseException) -> str:
    return shortened(f"{type(error).__name__}: {error}")


def shortened(cause: str) -> str:
    return " ".join(cause.split())[:_LONGEST_CAUSE]
