"""The Triton and Humming kernels as candidates. The identity matrix makes each give up its weights."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch

from weighbridge.inference.linear import PackedLinear
from weighbridge.ir.dtypes import CONFIG_NAMES, Array
from weighbridge.ir.scheme import FP8
from weighbridge.ir.tensor import spans
from weighbridge.ir.weight import Weight
from weighbridge.verifiers.forward.layer_errors import Candidate
from weighbridge.verifiers.forward.reference.with_torch import decode_bands, to_device

_BAND_WEIGHTS = 1 << 24
_IDENTITY_ROWS = 1024


class _TorchCandidate(Candidate):
    batches = (1, 16, 256)
    neighbourhood = 1 << 21

    def __init__(self, weight: Weight, bias: Array | None, dtype: str, device: str) -> None:
        super().__init__(weight, bias)
        self.dtype, self._device = dtype, device
        self._torch_dtype: torch.dtype = getattr(torch, CONFIG_NAMES[dtype])
        self._seen: list[torch.Tensor] = []

    @abstractmethod
    def _run(self, inputs: torch.Tensor) -> torch.Tensor: ...

    def place(self, values: Array) -> torch.Tensor:
        return to_device(np.ascontiguousarray(values), self._device).double()

    def zeros(self, rows: int, columns: int) -> torch.Tensor:
        return torch.zeros((rows, columns), dtype=torch.float64, device=self._device)

    def nearest(self, values: torch.Tensor) -> torch.Tensor:
        return values.to(self._torch_dtype)

    def forward(self, inputs: torch.Tensor, batch: int) -> torch.Tensor:
        return torch.cat(
            [self._run(part) for part in self.nearest(inputs).contiguous().split(batch)]
        ).double()

    def read_back(self, start: int, stop: int) -> Iterator[torch.Tensor]:
        return (matrix[start:stop] for matrix in self._seen)

    def reference(self) -> Iterator[tuple[int, torch.Tensor]]:
        return decode_bands(self.weight, _BAND_WEIGHTS, self._device)

    def _feed_identity(self, product: Callable[[torch.Tensor], torch.Tensor]) -> None:
        rows, columns = self.weight.shape[0], self.weight.used_columns
        seen = torch.empty((rows, columns), dtype=self._torch_dtype, device=self._device)
        for start, stop in spans(0, columns, _IDENTITY_ROWS):
            ones = seen.new_zeros((stop - start, columns))
            ones.diagonal(start).fill_(1)
            seen[:, start:stop] = product(ones).T
        self._seen.append(seen)


class TritonCandidate(_TorchCandidate):
    def __init__(self, weight: Weight, bias: Array | None, dtype: str, device: str) -> None:
        from weighbridge.kernels.triton import launch

        super().__init__(weight, bias, dtype, device)
        stored, computed = None if bias is None else torch.tensor(bias), self._torch_dtype
        self._layer = PackedLinear(weight, stored, dtype=computed, device=device, quantize_activations=False)
        packed = self._layer.packed
        self._seen.append(launch.dequantize(packed, computed))
        where = self._seen[0].device
        for tiling in {launch.choose_tiling(packed.geometry, size, computed, where) for size in self.batches}:
            self._feed_identity(partial(launch.multiply, packed, tiling=tiling))

    def _run(self, inputs: torch.Tensor) -> torch.Tensor:
        return self._layer.forward(inputs, triton=True)


class HummingCandidate(_TorchCandidate):
    quantizes_inputs = True

    def __init__(self, weight: Weight, bias: Array | None, dtype: str, folder: Path) -> None:
        from weighbridge.kernels.humming import HummingKernel

        super().__init__(weight, bias, dtype, "cuda")
        self._kernel = HummingKernel(folder, weight.name)
        if (self._kernel.shape, self._kernel.dtype) != (weight.shape, self._torch_dtype):
            found = f"{self._kernel.dtype} {list(self._kernel.shape)}"
            raise ValueError(f"it loads {found} in place of {self._torch_dtype} {list(weight.shape)}")
        scheme = weight.scheme
        wide_scales = scheme.scale_dtype != dtype and not scheme.scale_dtype.startswith("F8_")
        causes = (scheme.zero == "float", wide_scales, scheme.global_scale, scheme.activations)
        self.extra_roundings = sum(map(bool, causes))
        self.weight_slack = _humming_slack(weight, dtype, self._kernel.start(self.batches).rounds_scales)
        with self._kernel.bare():
            for batch in self.batches:
                self._feed_identity(partial(self._kernel, batch=batch))

    def _run(self, inputs: torch.Tensor) -> torch.Tensor:
        return self._kernel(inputs)


def _humming_slack(weight: Weight, dtype: str, rounds_scales: bool) -> float:
    """How far Humming's own shortcuts can move a weight, however small that weight is."""
    element, activations, slack = weight.scheme.element, weight.scheme.activations, 0.0
    if rounds_scales:
        slack = element.midpoint * float(np.abs(weight.scales.read_floats()).max()) / 2048
    elif dtype == "F16" and element.exponent_bits and weight.scheme.cell_columns:
        # It holds minifloats a few binades too low until the end, so they turn subnormal that much sooner.
        binades = max(element.bits - (1 << (element.exponent_bits - 1)), 0)
        slack = 2.0 ** (binades + (8 if weight.scheme.scale_dtype == "F8_E4M3" else 0) - 25)
    elif dtype == "F16" and element.kind == "int" and activations and activations.element == FP8:
        # It reads the integers as E4M3 subnormals, and makes up those nine binades after rounding.
        slack = 2.0 ** (9 - 25)
    return slack * float(np.abs(weight.global_scale.multipliers()).max()) if weight.global_scale else slack
