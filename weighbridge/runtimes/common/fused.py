"""Rules for the projections that servers run as one matrix."""

from collections import defaultdict
from collections.abc import Iterator

from weighbridge.ir.findings import Finding
from weighbridge.runtimes.deployment import Deployment
from weighbridge.runtimes.problems import Effect, Problem
from weighbridge.runtimes.stored import Stored


def one_global_scale(stored: Stored, deployment: Deployment) -> Iterator[Problem]:
    """The worst set comes first, so that it is the one shown when these findings fold."""
    family = stored.family
    sets: dict[tuple[str, str], list[float]] = defaultdict(list)
    for (module, side), scale in stored.global_scales.items():
        if unit := family.fused_name(module):
            sets[unit, side].append(scale)
    ratios = [(max(scales) / min(scales), *key) for key, scales in sets.items() if min(scales) < max(scales)]
    for ratio, unit, side in sorted(ratios, key=lambda entry: -entry[0]):
        message = f"fused projections have different {side} global scales, and servers keep only one"
        fix = "Quantize the set under one global scale: `weighbridge convert SRC DST --to FORMAT --scheme S`."
        found = f"a ratio of {ratio:.8g}"
        finding = Finding("fused-scale-mismatch", "warning", message, None, unit, "equal scales", found, fix)
        yield Problem(Effect.UNAPPLIED, finding)
