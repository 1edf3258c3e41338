"""Which kernel vLLM gives experts of weight-only integers, in any format."""

from weighbridge.families.sizes import count
from weighbridge.ir.checkpoint import text_config
from weighbridge.ir.scheme import WHOLE
from weighbridge.runtimes.deployment import HOPPER, Deployment
from weighbridge.runtimes.stored import Use

MARLIN_GROUPS = (WHOLE, 32, 64, 128)
_MARLIN_HIDDEN_MULTIPLE = 128


def fits_marlin(use: Use) -> bool:
    hidden_size = count(text_config(use.config), "hidden_size")
    return use.scheme.cell_columns in MARLIN_GROUPS and hidden_size % _MARLIN_HIDDEN_MULTIPLE == 0


def prefers_humming(deployment: Deployment) -> bool:
    """There Humming goes before Marlin, and fails on experts with one scale a row."""
    return deployment.gpu.capability == HOPPER
