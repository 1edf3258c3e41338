"""Rules for the projections that servers run as one matrix."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import cache

from weighbridge.ir.checkpoint import Checkpoint, Json
from weighbridge.ir.findings import Finding
from weighbridge.ir.scheme import Scheme
from weighbridge.runtimes.deployment import Deployment
from weighbridge.runtimes.problems import Effect, Problem
from weighbridge.runtimes.stored import Stored


def one_scheme(stored: Stored, deployment: Deployment) -> Iterator[Problem]:
    """Only members that exist are compared, so one that is absent by design is no mismatch."""
    checkpoint, family = stored.checkpoint, stored.family
    if not checkpoint.weights:
        return
    units: dict[str, dict[Scheme | None, str]] = defaultdict(dict)
    # These two always store zero points, and a scheme says only whether they are all the midpoint.
    unseen: Json = {"zero": None} if checkpoint.format in ("gptq", "awq") else {}
    served = cache(lambda scheme: replace(scheme, scale_dtype="", reordered=False, **unseen))
    for module, weight in checkpoint.weights.items():
        units[family.serving_unit(module)].setdefault(served(weight.scheme), module)
    for module in stored.dense_matrices:
        units[family.serving_unit(module)].setdefault(None, module)
    for unit, members in units.items():
        if len(members) > 1:
            found = "; ".join(
                f"{module.removeprefix(unit.rpartition('.')[0] + '.')} {_scheme_text(checkpoint, module)}"
                for module in list(members.values())[:3]
            )
            message = "projections that servers fuse have different schemes, so the model fails to build"
            fix = "Quantize the whole set alike: `weighbridge convert SRC DST --to FORMAT --scheme SCHEME`."
            finding = Finding(
                "fused-scheme-mismatch", "warning", message, None, unit, "one scheme", found, fix
            )
            yield Problem(Effect.REJECTED, finding)


def _scheme_text(checkpoint: Checkpoint, module: str) -> str:
    return str(checkpoint.weights[module].scheme) if module in checkpoint.weights else "dense"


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
