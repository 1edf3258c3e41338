"""Zero points that are stored in a way that loaders do not agree on."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from weighbridge.execution.runner import Runner, batches
from weighbridge.formats.common.packed_words import V1
from weighbridge.formats.gptq.config import Config
from weighbridge.ir.checkpoint import Checkpoint
from weighbridge.ir.findings import Finding
from weighbridge.ir.tensor import Tensor
from weighbridge.kernels.fields import unpack_fields
from weighbridge.storage.containers.stored import reading_ahead
from weighbridge.storage.source import Source

_TASK_BYTES = 4 << 20


def check_wrapped_zeros(source: Source, checkpoint: Checkpoint, runner: Runner) -> Iterator[Finding]:
    """GPTQ version 1 stores a zero point less one, so a zero point of 0 wraps around to all ones."""
    if checkpoint.format != "gptq" or Config(replace(source, notes=[])).version != V1:
        return
    stored = [
        (f"{module}.qzeros", source.tensors[f"{module}.qzeros"], weight.scheme.element.bits)
        for module, weight in checkpoint.weights.items()
        if weight.scheme.zero
    ]
    for findings in runner.map(_find_wrapped, batches(stored, lambda entry: entry[1].nbytes, _TASK_BYTES)):
        yield from findings


@reading_ahead()
def _find_wrapped(stored: list[tuple[str, Tensor, int]]) -> list[Finding]:
    findings = []
    for name, words, bits in stored:
        fields = (unpack_fields(tile, bits, words.shape[1] * 32 // bits) for tile in words.tiles())
        if wrapped := sum(int(np.count_nonzero(tile == (1 << bits) - 1)) for tile in fields):
            message = (
                "zero points of 0 wrapped around when stored less one, and kernels decode them differently"
            )
            fix = "Write version 2 from the original: `weighbridge convert SRC DST --to gptq`."
            findings.append(
                Finding("zero-point-wrapped", "warning", message, words.file, name, None, f"{wrapped:,}", fix)
            )
    return findings
