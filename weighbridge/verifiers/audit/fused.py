"""Rules for the projections that servers run as one matrix."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import cache

from weighbridge.families import family_of
from weighbridge.formats.common.naming import dense_matrices
from weighbridge.ir.checkpoint import Checkpoint, Json
from weighbridge.ir.findings import Finding
from weighbridge.ir.scheme import Scheme
from weighbridge.verifiers.audit.loaders import SERVERS, for_loaders

# No server loads these, so nothing of theirs is ever fused.
_NEVER_SERVED = ("rotorquant", "nvfp4")


def check_fused_schemes(checkpoint: Checkpoint, runtime: str | None) -> Iterator[Finding]:
    """Only members that exist are compared, so one that is absent by design is no mismatch."""
    family = family_of(checkpoint.config)
    if checkpoint.format in _NEVER_SERVED or not checkpoint.weights:
        return
    units: dict[str, dict[Scheme | None, str]] = defaultdict(dict)
    # These two always store zero points, and a scheme says only whether they are all the midpoint.
    unseen: Json = {"zero": None} if checkpoint.format in ("gptq", "awq") else {}
    served = cache(lambda scheme: replace(scheme, scale_dtype="", reordered=False, **unseen))
    for module, weight in checkpoint.weights.items():
        units[family.serving_unit(module)].setdefault(served(weight.scheme), module)
    for module in dense_matrices(checkpoint):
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
            yield for_loaders(finding, SERVERS, runtime)


def _scheme_text(checkpoint: Checkpoint, module: str) -> str:
    return str(checkpoint.weights[module].scheme) if module in checkpoint.weights else "dense"


def check_fused_scales(
    checkpoint: Checkpoint, global_scales: dict[tuple[str, str], float], runtime: str | None
) -> Iterator[Finding]:
    """The worst set comes first, so that it is the one shown when these findings fold."""
    family = family_of(checkpoint.config)
    # Servers give each part of a fused Humming layer its own scale, or refuse it.
    if checkpoint.format in (*_NEVER_SERVED, "humming"):
        return
    sets: dict[tuple[str, str], list[float]] = defaultdict(list)
    for (module, side), scale in global_scales.items():
        if unit := family.fused_name(module):
            sets[unit, side].append(scale)
    ratios = [(max(scales) / min(scales), *key) for key, scales in sets.items() if min(scales) < max(scales)]
    for ratio, unit, side in sorted(ratios, key=lambda entry: -entry[0]):
        message = f"fused projections have different {side} global scales, and servers keep only one"
        fix = "Quantize the set under one global scale: `weighbridge convert SRC DST --to FORMAT --scheme S`."
        found = f"a ratio of {ratio:.8g}"
        finding = Finding("fused-scale-mismatch", "warning", message, None, unit, "equal scales", found, fix)
        yield for_loaders(finding, SERVERS, runtime)
