"""Compiles the programs of `--device cuda` for an H100, with no GPU, and prints their PTX.

Triton's interpreter accepts code that its compiler does not, and one process cannot have both.
"""

import sys
from contextlib import nullcontext

import numpy as np

from tests.support.weights import random_weight
from weighbridge.converters.planning.named_schemes import parse_scheme
from weighbridge.ir.tensor import InMemory
from weighbridge.kernels.decode import Decoded
from weighbridge.kernels.gpu import device
from weighbridge.kernels.gpu.driver import compile_program
from weighbridge.kernels.gpu.streams import Card
from weighbridge.kernels.quantize import Rounding


class CompilingDriver:
    def __init__(self):
        self._blocks = []

    def allocate(self, size):
        self._blocks.append(np.zeros(size, np.uint8))
        return self._blocks[-1].ctypes.data

    allocate_pinned = allocate

    def load(self, program, types, constants):
        print(compile_program(program, types, constants, 90).asm["ptx"])

    def __getattr__(self, name):
        return lambda *arguments: nullcontext()


if __name__ == "__main__":
    device.open_card = lambda: Card(CompilingDriver())
    gpu, source = device.Gpu(), InMemory("BF16", np.ones((32, 64)))
    for scheme in map(parse_scheme, sys.argv[1:]):
        weight = random_weight(scheme, source.shape)
        gpu.rounder(Rounding("layer", source, scheme).rounder()).rows(0, 32)
        gpu.decoded(Decoded(weight, "BF16")).read()
        gpu.screen(weight, source, 32)
    assert "torch" not in sys.modules
