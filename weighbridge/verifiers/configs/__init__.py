"""Whether two model configs describe the same computation."""

from weighbridge.verifiers.configs.changes import config_changes
from weighbridge.verifiers.configs.settings import TIE, Change

__all__ = ["TIE", "Change", "config_changes"]
