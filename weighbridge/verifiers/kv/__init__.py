"""The kv check: what the cache that a sidecar describes costs this model, and what it saves."""

from weighbridge.formats.turboquant.sidecar import find_recipe
from weighbridge.verifiers.job import Job, Outcome, skipped


def check_kv(job: Job) -> Outcome:
    found = find_recipe(job.checkpoint.side_files)
    if found is None:
        return skipped("kv", "the checkpoint has no TurboQuant sidecar with cache settings")
    from weighbridge.verifiers.kv.measure import measure_cache

    return measure_cache(job, found[0])
