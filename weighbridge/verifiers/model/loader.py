"""The model check's short trial in transformers: the serve check's comparison, in this process."""

import contextlib
import os
from dataclasses import dataclass, field
from importlib.util import find_spec

import torch

from weighbridge.ir.findings import Finding, Severity
from weighbridge.runtimes.deployment import Deployment
from weighbridge.runtimes.engines.interface import cause_of
from weighbridge.runtimes.problems import Effect
from weighbridge.runtimes.stored import Stored
from weighbridge.runtimes.transformers import RUNTIME
from weighbridge.runtimes.transformers.engine import LIBRARIES, score_here
from weighbridge.verifiers.job import Job
from weighbridge.verifiers.serve.agreement import NotFiniteError, Reference
from weighbridge.verifiers.serve.check import make_request

_TOKENS = 64
_BYTES_A_PARAMETER = 6


@dataclass(frozen=True)
class Trial:
    # Empty where the trial's outcome is not the check's.
    summary: str
    findings: list[Finding] = field(default_factory=list)
    figures: dict[str, float] = field(default_factory=dict)


def try_real_loader(job: Job, window: torch.Tensor, device: torch.device) -> Trial:
    checkpoint, label, windows = job.checkpoint, job.checkpoint.origin.label, [window[:_TOKENS]]
    # Only someone who serves with transformers is stopped by its known limits.
    is_wanted = job.options.runtime == "transformers"
    limit: Severity = "error" if is_wanted else "warning"
    if obstacle := _obstacle(job, device):
        message = "--runtime names transformers, and the checkpoint was not tried in it"
        untried = Finding("loader-untried", "warning", message, label, found=obstacle)
        return Trial(f"real loader not tried: {obstacle}", [untried] if is_wanted else [])
    request = make_request(job, windows)
    try:
        scores = score_here(request)
    except Exception as error:  # whatever the libraries raise is the result of the trial
        message = "the installed transformers cannot load and run this checkpoint"
        fix = "`verify --checks serve --runtime NAME` shows whether another runtime can."
        failed = Finding("loader-failed", limit, message, label, found=cause_of(error), fix=fix)
        return Trial("transformers cannot load it" if is_wanted else "", [failed])
    try:
        agreement = Reference(checkpoint, windows, device).compare(scores)
    except NotFiniteError:
        message = "the model's logits are not finite in its own dtype"
        return Trial(message, [Finding("model-not-finite", "error", message, label)])
    figures = {"loader_kl": agreement.kl}
    if agreement.excess is None:
        return Trial("transformers agrees", scores.findings, figures)
    if any(weight.input_transform or weight.output_transform for weight in checkpoint.weights.values()):
        message = "transformers loads this without its transforms, and gives wrong logits with no error"
        fix = "Serve it with a runtime that applies them, or fold them in with `convert --to dense`."
        fault = Finding("loader-ignores-transform", limit, message, label, None, *agreement.excess, fix)
    else:
        message = "transformers gives other logits than these weights stand for"
        fix = "`weighbridge audit --runtime transformers` may name the cause."
        severity = limit if _known_limits(job, Effect.UNSUPPORTED) else "error"
        fault = Finding("loader-disagrees", severity, message, label, None, *agreement.excess, fix)
    summary = "transformers gives other logits" if fault.severity == "error" else ""
    return Trial(summary, [*scores.findings, fault], figures)


def _obstacle(job: Job, device: torch.device) -> str | None:
    checkpoint = job.checkpoint
    library = LIBRARIES.get(checkpoint.format)
    if library is None:
        return f"transformers has none for {checkpoint.format}"
    if find_spec(library) is None:
        return f"{library} is not installed"
    if not checkpoint.origin.root.is_dir():
        return "transformers loads only folders"
    # The audit reports a known limit to whoever serves with transformers. It is no fault of the checkpoint.
    if job.options.runtime != RUNTIME.name and (limits := _known_limits(job, Effect.UNAPPLIED)):
        return limits[0].message
    parameters = sum(weight.size for weight in checkpoint.weights.values())
    parameters += sum(tensor.size for tensor in checkpoint.tensors.values())
    if parameters * _BYTES_A_PARAMETER > _free_memory(device):
        return "it holds the whole model, which does not fit in memory"
    return None


def _known_limits(job: Job, effect: Effect) -> list[Finding]:
    problems = RUNTIME.problems(Stored(job.source, job.checkpoint), Deployment())
    return [each.finding for each in problems if (each.effect, each.finding.code) == (effect, "loader-limit")]


def _free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    free = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    # A container may have less than its machine.
    for path in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError), open(path) as limit:
            free = min(free, int(limit.read()) // 2)
    return free
