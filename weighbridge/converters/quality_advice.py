"""What `convert` can say of the quality of new codes, without running the model."""

import statistics
from collections.abc import Iterator

from weighbridge.converters.planning.plan import Plan
from weighbridge.families import is_text_generator
from weighbridge.ir.findings import Finding
from weighbridge.ir.scheme import Fidelity, bits_in
from weighbridge.reports.commands import WITHOUT_MODEL_CHECK, measuring_advice
from weighbridge.reports.model import Report
from weighbridge.reports.wording import layer_error

# docs/gate.md has the measurements. GPTQ moves weights further than rounding does, to spare the outputs.
_RUINOUS_ERROR, _RUINOUS_GPTQ_ERROR = 0.19, 0.4
_RUINOUS_BITS = 2
_RUINOUS_SHARE = 0.25


def quality_findings(plan: Plan, report: Report, was_written: bool) -> Iterator[Finding]:
    if not (plan.recipes and report.passed):
        return
    calibration = plan.options.calibration
    is_gptq = calibration is not None and calibration.method == "gptq"
    if cause := _cause_of_ruin(report, _RUINOUS_GPTQ_ERROR if is_gptq else _RUINOUS_ERROR):
        message = "the new codes are so coarse that the model may be useless"
        fix = "Use more bits, smaller groups or --calibration, or --exclude the layers that suffer most."
        yield Finding("quality-doubtful", "warning", message, found=cause, fix=fix)
    if was_written:
        message = "the codes are new, and the quality of the model was not measured"
        fix = measuring_advice(report, base=plan.source.base and plan.source.base.label)
        if not is_text_generator(plan.source.config):
            fix = WITHOUT_MODEL_CHECK
        yield Finding("quality-unmeasured", "info", message, fix=fix)


def _cause_of_ruin(report: Report, limit: float) -> str | None:
    # Where nothing was read back, the plan lists the layers, without their errors.
    layers = [layer for check in report.checks if check.name in ("plan", "weights") for layer in check.layers]
    many = max(_RUINOUS_SHARE * len(layers), 1)
    errors = [error for layer in layers if (error := layer_error(layer) or 0) > limit]
    if len(errors) >= many:
        return f"a relative error of about {statistics.median(errors):.2g} in {len(errors):,} layers"
    widths = [bits_in(layer.scheme) for layer in layers if layer.fidelity == Fidelity.LOSSY]
    coarse = sum(bits is not None and bits <= _RUINOUS_BITS for bits in widths)
    return f"{_RUINOUS_BITS} bits in {coarse:,} layers" if coarse >= many else None
