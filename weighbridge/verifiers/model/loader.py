"""Loads a checkpoint the way its users will, with transformers and the format's library, and compares."""

import contextlib
import io
import os
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any

import torch
import transformers

from weighbridge.inference.architecture import model_class, model_config
from weighbridge.ir.findings import Finding, Severity
from weighbridge.verifiers.job import Job
from weighbridge.verifiers.model.divergence import Divergence, exceeds

# The library through which transformers loads each format.
_LIBRARIES = {
    "dense": "transformers",
    "compressed-tensors": "compressed_tensors",
    "gptq": "gptqmodel",
    "awq": "gptqmodel",
    "fp-quant": "fp_quant",
}
# As shares of the KL of a model that ignores the text. Rounded activations amplify each last bit.
_TOLERANCE, _TOLERANCE_WITH_ACTIVATIONS = 0.02, 0.5
_BYTES_A_PARAMETER = 6
_EXAMPLES_KEPT = 8


@dataclass(frozen=True)
class Trial:
    summary: str
    findings: list[Finding] = field(default_factory=list)
    figures: dict[str, float] = field(default_factory=dict)


def try_real_loader(job: Job, tokens: torch.Tensor, logits: torch.Tensor) -> Trial:
    """`logits` are what the checkpoint's weights give for `tokens`."""
    checkpoint, label = job.checkpoint, job.checkpoint.origin.label
    if obstacle := _obstacle(job, logits.device):
        message = "--runtime names transformers, and the checkpoint was not tried in it"
        untried = Finding("loader-untried", "warning", message, label, found=obstacle)
        is_wanted = job.options.runtime == "transformers"
        return Trial(f"real loader not tried: {obstacle}", [untried] if is_wanted else [])
    # Only someone who serves with transformers is stopped by its known limits.
    limit: Severity = "error" if job.options.runtime == "transformers" else "warning"
    try:
        with _silenced(), torch.no_grad():
            loaded, info = _load_and_run(job, tokens.to(logits.device))
    except Exception as error:  # whatever the libraries raise is the result of the trial
        cause = f"{type(error).__name__}: {error}".splitlines()[0][:300]
        message = "the installed transformers cannot load and run this checkpoint"
        return Trial(
            "transformers cannot load it", [Finding("loader-failed", limit, message, label, found=cause)]
        )
    divergence = Divergence()
    divergence.add(tokens, logits, loaded)
    figures = divergence.figures()
    schemes = {weight.scheme for weight in checkpoint.weights.values()}
    rounds = checkpoint.kv_cache or any(scheme.activations or scheme.output_activations for scheme in schemes)
    findings = []
    if missing := sorted(info["missing_keys"]):
        message = "transformers does not find this tensor, and leaves it at random values"
        findings.append(Finding("loader-keys-missing", "error", message, label, **_places(missing)))
    if unexpected := sorted(info["unexpected_keys"]):
        message = "transformers does not use this tensor"
        findings.append(Finding("loader-keys-unused", "warning", message, label, **_places(unexpected)))
    differs = exceeds(figures, _TOLERANCE_WITH_ACTIVATIONS if rounds else _TOLERANCE)
    found = f"KL {figures['kl']:.3g}"
    if differs and any(scheme.input_transform or scheme.output_transform for scheme in schemes):
        message = "transformers loads this without its transforms, and gives wrong logits with no error"
        fix = "Serve it with a runtime that applies them, or fold them in with `convert --to dense`."
        findings.append(Finding("loader-ignores-transform", limit, message, label, found=found, fix=fix))
    elif differs:
        message = "transformers gives other logits than these weights stand for"
        fix = "`weighbridge audit --runtime transformers` may name the cause."
        findings.append(Finding("loader-disagrees", "error", message, label, found=found, fix=fix))
    summary = "transformers gives other logits" if differs else "transformers agrees"
    return Trial(summary, findings, {"loader_kl": figures["kl"]})


def _obstacle(job: Job, device: torch.device) -> str | None:
    checkpoint = job.checkpoint
    library = _LIBRARIES.get(checkpoint.format)
    if library is None:
        return f"transformers has none for {checkpoint.format}"
    if find_spec(library) is None:
        return f"{library} is not installed"
    if not checkpoint.origin.root.is_dir():
        return "transformers loads only folders"
    parameters = sum(weight.size for weight in checkpoint.weights.values())
    parameters += sum(tensor.size for tensor in checkpoint.tensors.values())
    if parameters * _BYTES_A_PARAMETER > _free_memory(device):
        return "it holds the whole model, which does not fit in memory"
    return None


def _free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    free = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    # A container may have less than its machine.
    for path in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError), open(path) as limit:
            free = min(free, int(limit.read()) // 2)
    return free


def _load_and_run(job: Job, tokens: torch.Tensor) -> tuple[torch.Tensor, dict[str, Any]]:
    origin = job.checkpoint.origin
    config = model_config(job.source.config, origin.label)
    model, info = model_class(config, origin.label).from_pretrained(
        origin.root,
        config=config,
        dtype="auto",
        local_files_only=True,
        output_loading_info=True,
        device_map=tokens.device if tokens.is_cuda and find_spec("accelerate") else None,
    )
    return model.to(tokens.device)(input_ids=tokens, use_cache=False).logits, info


def _places(names: list[str]) -> dict[str, Any]:
    return {"tensor": names[0], "count": len(names), "examples": tuple(names[1 : 1 + _EXAMPLES_KEPT])}


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    """The libraries' own load reports and progress bars: what they say comes back as findings."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            contextlib.redirect_stdout(io.StringIO()),
            contextlib.redirect_stderr(io.StringIO()),
        ):
            yield
    finally:
        transformers.logging.set_verbosity(verbosity)
