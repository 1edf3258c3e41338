"""The audit of TurboQuant, QJL and PolarQuant sidecars."""

from weighbridge.formats.turboquant.sidecar import find_sidecars
from weighbridge.verifiers.job import Job, Outcome, skipped
from weighbridge.verifiers.sidecars.checks import check_sidecars
from weighbridge.verifiers.sidecars.inputs import audit_sidecar_input, is_sidecar_input
from weighbridge.verifiers.sidecars.model import Model
from weighbridge.verifiers.sidecars.weights import compare_weights

__all__ = ["audit_sidecar_input", "is_sidecar_input", "sidecar_checks"]


def sidecar_checks(job: Job, compare_values: bool = True) -> list[Outcome]:
    """The checks of the sidecars that a checkpoint of any format carries; none if it has none.

    `compare_values` also holds dense weights against the reference, for a run without the weights check.
    """
    checkpoint = job.checkpoint
    sidecars = find_sidecars(checkpoint.side_files)
    if not sidecars:
        return [skipped("sidecar-pins", "there is no sidecar")] if job.options.kernel_source else []
    has_weights = bool(checkpoint.tensors or checkpoint.weights)
    model = Model(checkpoint.config, job.source.config_file, checkpoint if has_weights else None)
    # A sidecar in `mtp/` describes the draft model, not this one.
    drafter = job.source.origin.root / "mtp"
    found = [(kind, path, Model() if path.parent == drafter else model) for kind, path in sidecars]
    outcomes = check_sidecars(found, job.options.kernel_source)
    if compare_values and job.reference is not None:
        outcomes.append(compare_weights(job, [kind for kind, _ in sidecars]))
    return outcomes
