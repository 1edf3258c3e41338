"""Quantization that looks at activations: GPTQ, the WUSH transform, and static activation scales."""

from weighbridge.converters.planning.plan import Plan
from weighbridge.converters.quantizing.nearest import NewWeights
from weighbridge.converters.quantizing.spool import Spool


def calibrate(plan: Plan, spool: Spool) -> NewWeights:
    """New weights for the plan's recipes, and activation scales for its uncalibrated modules."""
    import torch

    from weighbridge.converters.quantizing.calibration.calibrator import Calibrator

    assert plan.options.calibration is not None
    before = torch.get_num_threads()
    torch.set_num_threads(plan.options.calibration.threads or before)
    try:
        return Calibrator(plan, spool).run()
    finally:
        torch.set_num_threads(before)
