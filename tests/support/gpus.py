"""`--device cuda` on the GPU where there is one, and elsewhere on a driver that runs Triton's interpreter."""

import ctypes
import os
import threading
from collections import defaultdict
from contextlib import contextmanager, nullcontext
from functools import partial

import numpy as np
import pytest
import torch

from weighbridge.kernels.gpu import device
from weighbridge.kernels.gpu.streams import Card

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
SIZES = ["few", pytest.param("millions", marks=pytest.mark.gpu)]
_DTYPES = {"*fp32": torch.float32, "*i32": torch.int32, "*u16": torch.uint16, "*u8": torch.uint8}


class InterpretingDriver:
    """Nothing runs until its stream is waited for, so reusing a buffer too early gives wrong results."""

    name = "Triton's interpreter"
    # The interpreter patches Triton's language while it runs.
    _interpreting = threading.Lock()

    def __init__(self):
        self.blocks, self.loaded, self._queues = {}, [], defaultdict(list)

    def attached(self):
        return nullcontext()

    def new_stream(self):
        return object()

    def allocate(self, size):
        block = np.full(size, 0xA5, np.uint8)
        self.blocks[block.ctypes.data] = block
        return block.ctypes.data

    def free(self, address):
        del self.blocks[address]

    allocate_pinned, free_pinned = allocate, free

    def copy(self, stream, target, source, size):
        self._queues[stream].append(partial(ctypes.memmove, target, source, size))

    def clear(self, stream, address, size):
        self._queues[stream].append(partial(ctypes.memset, address, 0, size))

    def wait(self, stream):
        for step in self._queues.pop(stream, ()):
            step()

    def load(self, program, types, constants):
        self.loaded.append((program, types, constants))
        return self.loaded[-1]

    def launch(self, stream, function, programs, arguments):
        self._queues[stream].append(partial(self._interpret, *function, programs, arguments))

    def _interpret(self, program, types, constants, programs, arguments):
        values = [
            torch.from_numpy(self.blocks[value]).view(_DTYPES[kind]) if kind in _DTYPES else value
            for kind, value in zip(types.values(), arguments, strict=True)
        ]
        with self._interpreting, np.errstate(all="ignore"):
            program[(programs,)](*values, **constants)


@contextmanager
def any_gpu():
    """Within it, `--device cuda` works. Gives the card."""
    pytest.importorskip("triton")
    if not INTERPRETED:
        yield device.open_card()
        return
    card = Card(InterpretingDriver())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(device, "open_card", lambda: card)
        patch.setattr(device, "load_compiler", lambda: None)
        yield card
