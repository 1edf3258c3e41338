"""The weights check: every tensor, in the shards and beside them, against a reference."""

from weighbridge.verifiers.job import Job, Outcome
from weighbridge.verifiers.weights import check
from weighbridge.verifiers.weights.side_weights import with_side_weights


def check_weights(job: Job) -> Outcome:
    return with_side_weights(job, check.check_weights(job))
