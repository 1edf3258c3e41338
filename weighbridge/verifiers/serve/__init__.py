"""The serve check: does the real runtime compute what the weights stand for?"""

from weighbridge.verifiers.serve.check import check_serve

__all__ = ["check_serve"]
