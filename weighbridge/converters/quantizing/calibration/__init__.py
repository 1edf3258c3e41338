"""Quantization that looks at activations: GPTQ, the WUSH transform, and static activation scales."""

from weighbridge.converters.planning.plan import Plan
from weighbridge.converters.quantizing.nearest import NewWeights
from weighbridge.converters.quantizing.spool import Spool


def calibrate(plan: Plan, spool: Spool) -> NewWeights:
    """New weights for the plan's recipes, and activation scales for its uncalibrated modules."""
    from weighbridge.converters.quantizing.calibration.calibrator import Calibrator

    return Calibrator(plan, spool).run()
