"""Static activation scales, from the peaks that were measured."""

from collections import defaultdict
from collections.abc import Mapping

from weighbridge.converters.quantizing.calibration.curvature import fits_transform
from weighbridge.families import Family
from weighbridge.formats.adapter import Adapter
from weighbridge.ir.findings import Finding, RefusedError
from weighbridge.ir.scheme import Activations, Scheme
from weighbridge.ir.weight import Factor, StaticScale, Weight
from weighbridge.kernels.encode import largest_level

_LARGEST_GROUP_SCALE = 448.0
# Inputs that are always zero suit any scale, but a loader must be able to divide by it.
_LEAST_PEAK = 2.0**-24


def needs_scale(scheme: Scheme) -> bool:
    return scheme.activations is not None and scheme.activations.static and scheme.activations.peak is None


def complete_peaks(
    family: Family, schemes: Mapping[str, Scheme], measured: Mapping[str, float], findings: list[Finding]
) -> dict[str, float]:
    """A peak for each module. Fused siblings that see the same numbers get the same one."""
    in_bank: dict[tuple[str | None, str], float] = defaultdict(float)
    for module, peak in measured.items():
        if family.expert_bank(module):
            in_bank[_role(family, module)] = max(in_bank[_role(family, module)], peak)
    shared: dict[str, float] = defaultdict(lambda: _LEAST_PEAK)
    units = {
        module: (not fits_transform(scheme) and family.fused_name(module)) or module
        for module, scheme in schemes.items()
    }
    for module, unit in units.items():
        if module not in measured:
            if _role(family, module) not in in_bank:
                raise RefusedError(
                    f"{module}: calibration cannot measure this layer's inputs, so it has no scale for them. "
                    "Leave it out with --exclude, or choose a scheme without static activations."
                )
            message = (
                "no token reached this expert, so it gets the largest activation scale of its neighbours"
            )
            fix = "Calibrate on more, or more varied, text."
            findings.append(Finding("activation-scale-borrowed", "warning", message, tensor=module, fix=fix))
        shared[unit] = max(
            shared[unit], measured[module] if module in measured else in_bank[_role(family, module)]
        )
    return {module: shared[unit] for module, unit in units.items()}


def static_scale(peak: float, activations: Activations, adapter: Adapter) -> StaticScale:
    divides, reach = adapter.global_scale_divides(activations), _reach(activations)
    return StaticScale(Factor.of(reach / peak if divides else peak / reach, divides))


def covered_peak(weight: Weight) -> float:
    """The largest input that the weight's static scale does not clip."""
    assert weight.input_scale is not None and weight.scheme.activations is not None
    return float(weight.input_scale.scale.multipliers().max()) * _reach(weight.scheme.activations)


def _reach(activations: Activations) -> float:
    """The largest value that a scale of one can express."""
    element = activations.element
    top = largest_level(element) / (2 if element.kind == "int" else 1)
    return top * (_LARGEST_GROUP_SCALE if activations.granularity == "group" else 1)


def _role(family: Family, module: str) -> tuple[str | None, str]:
    return family.expert_bank(module), module.rpartition(".")[2]
