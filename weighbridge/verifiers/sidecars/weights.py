"""The weights beside a sidecar against their source: identical, equal after a cast, or different."""

from collections.abc import Iterable
from dataclasses import replace

from weighbridge.formats.turboquant.json_schemas import POLARQUANT, Kind
from weighbridge.verifiers.job import Job, Outcome, skipped

_NAME = "sidecar-weights"


def compare_weights(job: Job | None, kinds: Iterable[Kind]) -> Outcome:
    if job is None or job.source.faults or not job.checkpoint.tensors:
        return skipped(_NAME, "there are no sound weights to compare with the reference")
    if job.source.headers_only:
        return skipped(_NAME, "--headers-only reads no weights")
    if job.checkpoint.weights:
        return skipped(_NAME, "the weights are quantized: the weights check of `verify` compares those")
    if POLARQUANT in kinds:
        return skipped(_NAME, "PolarQuant changes the weights on purpose: use `verify --checks model`")
    from weighbridge.verifiers.weights import check_weights

    outcome = check_weights(job)
    return replace(outcome, check=outcome.check.model_copy(update={"name": _NAME}))
