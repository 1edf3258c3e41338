"""The model check: does the checkpoint still predict what its reference predicts?"""

from weighbridge.verifiers.job import Job, Outcome, skipped


def check_model(job: Job) -> Outcome:
    if job.reference is None:
        return skipped("model", "needs a reference to compare with: give --against")
    from weighbridge.verifiers.model.compare import compare_models

    return compare_models(job, job.reference)
