"""The `weights` check: every weight and tensor against its counterpart in a reference."""

from weighbridge.verifiers.weights.check import check_weights

__all__ = ["check_weights"]
