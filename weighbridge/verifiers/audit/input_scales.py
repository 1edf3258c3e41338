"""Static activation scales that no calibration gives. Each is read as the largest input it has room for."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from weighbridge.families import Family, family_of
from weighbridge.ir.checkpoint import Checkpoint
from weighbridge.ir.findings import CheckpointError, Finding
from weighbridge.ir.name_order import block_of, first_of_its_kind

_LEAST_PEAK, _MOST_PEAK = 1e-3, 65504.0
# Against the same Linear of the other blocks. A few have inputs thousands of times the usual ones.
_BELOW_PEERS, _ABOVE_PEERS, _FEWEST_PEERS = 200.0, 1e5, 4
# A norm's output is about as large as its weight, and has its peak well above that.
_BELOW_NORM = 32.0
_TOO_SMALL = "the input scale expects tiny activations, so ordinary ones are clipped"
_TOO_LARGE = "the input scale expects huge activations, so ordinary ones round to zero"


def check_input_peaks(checkpoint: Checkpoint, peaks: dict[str, float]) -> Iterator[Finding]:
    if not peaks:
        return
    family = family_of(checkpoint.config)
    norms = _norm_sizes(checkpoint, family)
    alike: dict[str, list[str]] = defaultdict(list)
    for module in peaks:
        alike[first_of_its_kind(module)].append(module)
    for modules in alike.values():
        values = [peaks[module] for module in modules]
        most = min(_MOST_PEAK, _ABOVE_PEERS * max(statistics.median_low(values), _LEAST_PEAK))
        usual = statistics.median(values) if len(values) >= _FEWEST_PEERS else 0.0
        for module in modules:
            weight, least = checkpoint.weights[module], max(_LEAST_PEAK, min(usual, most) / _BELOW_PEERS)
            # Linears that servers fuse read a norm.
            if family.fused_name(module) or family.fused_parts(module):
                least = max(least, norms.get((block_of(module), weight.shape[1]), 0.0) / _BELOW_NORM)
            if not least <= (peak := peaks[module]) <= most:
                yield Finding(
                    "magnitude-implausible",
                    "warning",
                    _TOO_SMALL if peak < least else _TOO_LARGE,
                    weight.input_scale.scale.values.file if weight.input_scale else None,
                    f"{module} (input scale)",
                    f"room for inputs up to between {least:.3g} and {most:.3g}",
                    f"up to {peak:.3g}",
                    "Check that it is not stored as its reciprocal, or calibrate again.",
                )


def _norm_sizes(checkpoint: Checkpoint, family: Family) -> dict[tuple[str | None, int], float]:
    """By block and width, the typical output of the norm that has the smallest."""
    sizes: dict[tuple[str | None, int], float] = {}
    for name, tensor in checkpoint.tensors.items():
        if len(tensor.shape) == 1 and tensor.size and (offset := family.norm_offset(name)) is not None:
            with suppress(CheckpointError):  # the scan has reported it
                size = float(np.sqrt(np.square(tensor.read_floats(np.float64) + offset).mean()))
                key = block_of(name), tensor.size
                sizes[key] = min(sizes.get(key, math.inf), size if math.isfinite(size) else 0.0)
    return sizes
