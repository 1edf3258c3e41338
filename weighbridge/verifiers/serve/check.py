"""Starts the runtime on the check's tokens, and judges its scores."""

import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from weighbridge.inference.assembly import choose_device
from weighbridge.inference.tokenizer import context_length, tokenizer_folder
from weighbridge.ir.checkpoint import Checkpoint
from weighbridge.ir.findings import Finding, WeighbridgeError
from weighbridge.reports.model import Check, Engine
from weighbridge.runtimes.engines.interface import EngineError, Request, Scores
from weighbridge.runtimes.engines.process import TIME_LIMIT_VARIABLE
from weighbridge.runtimes.registry import find_runtime
from weighbridge.runtimes.stored import Stored
from weighbridge.verifiers.job import Job, Outcome
from weighbridge.verifiers.model.text import Sample, choose_sample
from weighbridge.verifiers.serve.agreement import Agreement, NotFiniteError, Reference
from weighbridge.verifiers.serve.token_ids import TokenIds

_DEFAULT_TOKENS = 1024
# A router that flips early moves the rest of its window, so there are several.
_WINDOW_TOKENS = 128
_TOP = 20
_SECONDS, _BYTES_A_SECOND = 900, 50e6


def check_serve(job: Job) -> Outcome:
    assert job.options.runtime is not None
    runtime, checkpoint = find_runtime(job.options.runtime), job.checkpoint
    sample = _sample(job)
    request = make_request(job, sample.windows)
    token_ids = TokenIds(job, runtime.own_vocabulary_size(request.stored))
    request = replace(request, texts=token_ids.texts)
    device = choose_device(None if request.use_gpu else "cpu")
    reference = Reference(checkpoint, sample.windows, device, runtime.input_rounding(request.stored))
    if device.type == "cuda":
        torch.cuda.empty_cache()  # earlier checks' memory is the engine's now
    try:
        scores = runtime.score(request)
        _check_form(runtime.name, scores, request)
    except EngineError as error:
        return _outcome(runtime.name, error.answer, error.finding.message, [error.finding])
    try:
        agreement = reference.compare(scores)
    except NotFiniteError:
        finding = Finding("model-not-finite", "error", "the model's logits are not finite")
        return _outcome(runtime.name, vars(scores), finding.message, [finding])
    faults = list(_judge(runtime.name, agreement, checkpoint))
    summary = (
        f"{runtime.name} {scores.version} {'gives other logprobs' if agreement.excess else 'agrees'}: "
        f"distance {agreement.distance:.3g}, limit {agreement.limit:.3g}, "
        f"on {agreement.tokens:,} {sample.kind}"
    )
    figures = agreement.figures()
    id_faults = list(token_ids.findings(runtime.name, scores.text_tokens))
    if token_ids.count:
        summary += f"; its token ids {'differ' if id_faults else 'agree'}"
        figures["token_ids"] = token_ids.count
    findings = [*sample.findings, *reference.notes, *scores.findings, *faults, *id_faults]
    return _outcome(runtime.name, vars(scores), summary, findings, figures)


def make_request(job: Job, windows: list[torch.Tensor]) -> Request:
    size = sum(tensor.nbytes for tensor in job.source.tensors.values())
    given = os.environ.get(TIME_LIMIT_VARIABLE)
    try:
        seconds = float(given) if given else round(_SECONDS + size / _BYTES_A_SECOND)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < math.inf:
        raise WeighbridgeError(f"{TIME_LIMIT_VARIABLE} must be a positive number of seconds, not {given!r}")
    return Request(
        stored=Stored(job.source, job.checkpoint),
        windows=[window.tolist() for window in windows],
        top=_TOP,
        runtime_path=job.options.runtime_path,
        tensor_parallel=job.options.tensor_parallel,
        use_gpu=job.options.backend != "cpu",
        has_tokenizer=tokenizer_folder(job.checkpoint) is not None,
        seconds=seconds,
    )


def _sample(job: Job) -> Sample:
    """Each window leaves room for the one token that an engine insists on generating."""
    checkpoint, options = job.checkpoint, job.options
    count = _DEFAULT_TOKENS if options.max_tokens is None else options.max_tokens
    length = max(context_length(checkpoint, _WINDOW_TOKENS + 1) - 1, 2)
    return choose_sample(checkpoint, checkpoint, replace(options, max_tokens=count), length)


def _check_form(name: str, scores: Scores, request: Request) -> None:
    following = [token for window in request.windows for token in window[1:]]
    tokens, logprobs = scores.tokens, scores.logprobs
    if tokens.ndim != 2 or tokens.shape != logprobs.shape or tokens[:, 0].tolist() != following:
        finding = Finding("serve-failed", "error", f"{name} did not score the tokens that it was given")
    elif np.isnan(logprobs).any() or not np.isfinite(logprobs[:, 1]).all():
        finding = Finding("serve-disagrees", "error", f"{name} gives logprobs that are not finite")
    else:
        return
    raise EngineError(finding, vars(scores))


def _judge(name: str, agreement: Agreement, checkpoint: Checkpoint) -> Iterator[Finding]:
    if agreement.excess:
        message = f"{name} gives other logprobs than these weights stand for"
        fix = f"`weighbridge audit --runtime {name}` may name the cause."
        yield Finding(
            "serve-disagrees", "error", message, checkpoint.origin.label, None, *agreement.excess, fix
        )
    elif agreement.signal <= agreement.limit:
        message = (
            "the text moves this model's logprobs by less than the limit, so the comparison shows little"
        )
        found = f"{agreement.signal:.3g} against a limit of {agreement.limit:.3g}"
        yield Finding("serve-insensitive", "warning", message, checkpoint.origin.label, found=found)


def _outcome(
    name: str,
    facts: Mapping[str, Any],
    summary: str,
    findings: list[Finding],
    figures: Mapping[str, float] | None = None,
) -> Outcome:
    """`facts` hold the runtime's version, device and kernels, as far as it got."""
    version = facts.get("version")
    check = Check(
        name="serve",
        status="failed" if any(finding.severity == "error" for finding in findings) else "passed",
        summary=summary,
        backend=name,
        device=facts.get("device"),
        engine=Engine(version=version, kernels=facts.get("kernels", [])) if version else None,
        figures=dict(figures or {}),
    )
    return Outcome(check, findings)
