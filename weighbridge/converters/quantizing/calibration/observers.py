"""What is measured at the inputs of a block's Linears."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
from torch import nn

from weighbridge.ir.transform import Transform
from weighbridge.kernels.hessian import Hessian

Observer = Callable[[str, torch.Tensor], None]

# The histogram of log2 |x|.
_BINS, _LOWEST_POWER, _HIGHEST_POWER = 2048, -24, 24
_BINS_AN_OCTAVE = _BINS / (_HIGHEST_POWER - _LOWEST_POWER)


class Moments:
    """A Hessian for each module that has had an input. Modules that are given the same tensor share one."""

    def __init__(self) -> None:
        self.hessians: dict[str, Hessian] = {}
        self._latest: tuple[torch.Tensor, Hessian] | None = None

    def __call__(self, module: str, inputs: torch.Tensor) -> None:
        latest = self._latest
        if latest and latest[0] is inputs and self.hessians.setdefault(module, latest[1]) is latest[1]:
            return
        if module not in self.hessians:
            self.hessians[module] = Hessian(inputs.shape[-1], inputs.device)
        self.hessians[module].add(inputs)
        self._latest = inputs, self.hessians[module]


class Peaks:
    """How large each module's inputs get behind its transform: their maximum, or a quantile of them."""

    def __init__(self, transforms: Mapping[str, Transform | None], quantile: float | None) -> None:
        self._quantile = None if quantile == 1 else quantile
        self._blocks = {
            module: torch.from_numpy(transform.matrices().astype(np.float32))
            for module, transform in transforms.items()
            if transform is not None
        }
        self._largest: dict[str, torch.Tensor] = {}
        self._counts: dict[str, torch.Tensor] = {}

    def __call__(self, module: str, inputs: torch.Tensor) -> None:
        if module in self._blocks:
            blocks = self._blocks[module] = self._blocks[module].to(inputs.device)
            size = blocks.shape[-1]
            rows = nn.functional.pad(inputs.float(), (0, -inputs.shape[-1] % size))
            inputs = rows.reshape(-1, rows.shape[-1] // size, size).transpose(0, 1) @ blocks.mT
        magnitudes = inputs.abs().float()
        largest = magnitudes.amax()
        self._largest[module] = torch.maximum(self._largest.get(module, largest), largest)
        if self._quantile is not None:
            bins = (
                magnitudes.log2_()
                .sub_(_LOWEST_POWER)
                .mul_(_BINS_AN_OCTAVE)
                .nan_to_num_()
                .clamp_(0, _BINS - 1)
            )
            counts = torch.bincount(bins.flatten().int(), minlength=_BINS)
            self._counts[module] = counts + self._counts.get(module, 0)

    def results(self) -> dict[str, float]:
        """For the modules that have had an input. A quantile is the upper edge of its bin."""
        peaks = {module: float(largest) for module, largest in self._largest.items()}
        for module, counts in self._counts.items():
            below = np.cumsum(counts.cpu().numpy())
            holder = int(np.searchsorted(below, below[-1] * (self._quantile or 1)))
            if math.isfinite(peaks[module]) and holder < _BINS - 1:
                peaks[module] = min(peaks[module], 2 ** (_LOWEST_POWER + (holder + 1) / _BINS_AN_OCTAVE))
        return peaks


@contextmanager
def observing(layers: Mapping[str, nn.Module], observer: Observer) -> Iterator[None]:
    def watch(module: str) -> Callable[[nn.Module, tuple[torch.Tensor, ...]], None]:
        return lambda layer, inputs: observer(module, inputs[0]) if inputs[0].numel() else None

    with ExitStack() as hooks:
        for module, layer in layers.items():
            hooks.enter_context(layer.register_forward_pre_hook(watch(module)))
        yield
