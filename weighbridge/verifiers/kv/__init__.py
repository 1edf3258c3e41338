"""The kv check: what the cache that a sidecar describes costs this model, and what it saves."""

from weighbridge.formats.turboquant.sidecar import find_recipe
from weighbridge.ir.findings import UnsupportedError
from weighbridge.verifiers.job import Job, Outcome, skipped


def check_kv(job: Job) -> Outcome:
    found = find_recipe(job.checkpoint.side_files)
    if found is None:
        return skipped("kv", "the checkpoint has no TurboQuant sidecar with cache settings")
    from weighbridge.verifiers.kv.measure import measure_cache

    try:
        return measure_cache(job, found[0])
    except UnsupportedError as error:  # the other checks need no model that runs, and must still be reported
        return skipped("kv", str(error))
