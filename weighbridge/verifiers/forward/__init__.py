"""The forward check: each layer is run by a kernel that computes from its packed weights."""

from weighbridge.verifiers.forward.check import check_forward, compiling_ahead

__all__ = ["check_forward", "compiling_ahead"]
