"""Quantization that looks at activations: GPTQ, the WUSH transform, and static activation scales."""

from weighbridge.converters.plan import Plan
from weighbridge.converters.requantize import NewWeights
from weighbridge.converters.spool import Spool


def calibrate(plan: Plan, spool: Spool) -> NewWeights:
    """New weights for the plan's recipes, and activation scales for its uncalibrated modules."""
    from weighbridge.converters.calibration.run import Calibrator

    return Calibrator(plan, spool).run()
