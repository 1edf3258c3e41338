"""Runs a checkpoint and its reference on the same tokens, and judges the difference."""

import math

from weighbridge.families import is_text_generator
from weighbridge.inference.assembly import choose_device, describe_device
from weighbridge.inference.blocks import BlockRunner
from weighbridge.inference.loading import unapplied_settings
from weighbridge.ir.checkpoint import Checkpoint
from weighbridge.ir.findings import CheckpointError, Finding, UnsupportedError, WeighbridgeError, damaged
from weighbridge.reports.model import Check
from weighbridge.verifiers.job import Job, Outcome
from weighbridge.verifiers.model.divergence import Divergence, exceeds, kl_limit
from weighbridge.verifiers.model.loader import try_real_loader
from weighbridge.verifiers.model.text import choose_sample

# A model that has lost this share of what the text tells its reference is broken, whatever its scheme.
_BROKEN_SHARE = 0.5


def compare_models(job: Job, reference: Checkpoint) -> Outcome:
    checkpoint = job.checkpoint
    device = choose_device("cpu" if job.options.backend == "cpu" else None)
    sample = choose_sample(checkpoint, reference, job.options)
    try:
        original = BlockRunner(reference, sample.windows, device=device)
    except CheckpointError as error:
        if is_text_generator(reference.config):
            raise
        message = f"{reference.origin.label}: only decoder-only models that generate text can be run"
        raise UnsupportedError(message) from error
    try:
        tested = BlockRunner(checkpoint, sample.windows, device=device)
    except CheckpointError as error:
        return _failed("the checkpoint does not fill its config's model", error.finding)
    divergence = Divergence()
    with original, tested:
        for tokens, wanted, found in zip(original.batches, original.logits(), tested.logits(), strict=True):
            if found.shape != wanted.shape:
                message = "the two models have vocabularies of different sizes"
                fault = damaged(
                    "vocabulary-differs", message, expected=wanted.shape[-1], found=found.shape[-1]
                )
                return _failed(message, fault.finding)
            divergence.add(tokens, wanted, found)
    figures = divergence.figures()
    if math.isnan(figures["reference_perplexity"]):
        raise WeighbridgeError(f"{reference.origin.label}: the reference's logits are not finite")
    findings = [*sample.findings, *tested.assembly.notes, *unapplied_settings(checkpoint)]
    findings += _judge(figures, checkpoint.origin.label)
    summary = (
        f"KL {figures['kl']:.3g} ± {figures['kl_stderr']:.2g}, "
        f"top-1 agreement {figures['top1_agreement']:.1%}, "
        f"perplexity ratio {figures['perplexity_ratio']:.4g}, on {figures['tokens']:,.0f} {sample.kind}"
    )
    if math.isfinite(figures["kl"]):
        trial = try_real_loader(job, sample.windows[0], device)
        summary, findings, figures = (
            f"{summary}; {trial.summary}" if trial.summary else summary,
            findings + trial.findings,
            figures | trial.figures,
        )
    check = Check(
        name="model",
        status="failed" if any(finding.severity == "error" for finding in findings) else "passed",
        summary=summary,
        backend="triton" if device.type == "cuda" else "cpu",
        device=describe_device(device),
        figures={name: value if math.isfinite(value) else None for name, value in figures.items()},
        runs=divergence.runs(),
    )
    return Outcome(check, findings)


def _judge(figures: dict[str, float], label: str) -> list[Finding]:
    fix = "`verify --checks audit,weights` names the layers."
    if not math.isfinite(figures["kl"]):
        return [Finding("model-not-finite", "error", "the model's logits are not finite", label, fix=fix)]
    if not exceeds(figures, _BROKEN_SHARE):
        return []
    message = "the model's predictions have little to do with the reference's"
    expected = f"KL under {kl_limit(figures, _BROKEN_SHARE):.3g}"
    return [Finding("model-diverges", "error", message, label, None, expected, f"{figures['kl']:.3g}", fix)]


def _failed(summary: str, finding: Finding) -> Outcome:
    return Outcome(Check(name="model", status="failed", summary=summary), [finding])
