"""The Triton and Humming kernels as candidates. The identity matrix makes each give up its weights."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch

from weighbridge.execution.runner import Threads
from weighbridge.ir.dtypes import CONFIG_NAMES, Array, round_up
from weighbridge.ir.tensor import spans
from weighbridge.ir.weight import Weight
from weighbridge.kernels.decode import load_band
from weighbridge.runtime.linear import PackedLinear
from weighbridge.verifiers.forward.trial import Candidate, in_memory, plain_tiles

_BAND_WEIGHTS = 1 << 22

Product = Callable[[torch.Tensor], torch.Tensor]


class _TorchCandidate(Candidate):
    # The identity is fed in slices of each size but the first, so it meets the kernels that serve them.
    batches = (1, 16, 256)

    def __init__(self, weight: Weight, bias: Array | None, dtype: str, device: str, threads: Threads) -> None:
        super().__init__(weight, bias)
        self.dtype, self._device, self._threads = dtype, device, threads
        self._torch_dtype: torch.dtype = getattr(torch, CONFIG_NAMES[dtype])
        self._seen: list[torch.Tensor] = []

    @abstractmethod
    def _run(self, inputs: torch.Tensor) -> torch.Tensor: ...

    @abstractmethod
    def _decode(self, span: tuple[int, int]) -> Array: ...

    def place(self, values: Array) -> torch.Tensor:
        return torch.from_numpy(np.require(values, requirements="CW")).to(self._device).double()

    def nearest(self, values: torch.Tensor) -> torch.Tensor:
        return values.to(self._torch_dtype)

    def forward(self, inputs: torch.Tensor, batch: int) -> torch.Tensor:
        return torch.cat([self._run(part) for part in self.nearest(inputs).split(batch)]).double()

    def read_back(self, start: int, stop: int) -> Iterator[torch.Tensor]:
        return (matrix[start:stop] for matrix in self._seen)

    def reference(self) -> Iterator[tuple[int, Array]]:
        bands = list(spans(0, self.weight.shape[0], _BAND_WEIGHTS // self.weight.used_columns))
        return zip((start for start, _ in bands), self._threads.map(self._decode, bands), strict=True)

    def _feed_identity(self, product: Product) -> None:
        columns = self.weight.used_columns
        for batch in self.batches[1:]:
            # Many slices are made at once: a decode step takes no longer than a call into torch.
            outputs = []
            for start, stop in spans(0, round_up(columns, batch), 128 * batch):
                ones = torch.zeros((stop - start, columns), dtype=self._torch_dtype, device=self._device)
                ones.diagonal(start).fill_(1)
                outputs += [product(part) for part in ones.split(batch)]
            self._seen.append(torch.cat(outputs)[:columns].T)


class TritonCandidate(_TorchCandidate):
    def __init__(self, weight: Weight, bias: Array | None, dtype: str, device: str, threads: Threads) -> None:
        from weighbridge.kernels.triton import launch

        super().__init__(in_memory(weight), bias, dtype, device, threads)
        self._layer = PackedLinear(
            self.weight,
            None if bias is None else self.place(bias),
            dtype=self._torch_dtype,
            device=device,
            quantize_activations=False,
        )
        packed = self._layer.packed
        self._seen.append(launch.dequantize(packed, self._torch_dtype))
        self._feed_identity(lambda inputs: launch.multiply(packed, inputs))

    def _run(self, inputs: torch.Tensor) -> torch.Tensor:
        return self._layer.forward(inputs, triton=True)

    def _decode(self, span: tuple[int, int]) -> Array:
        return np.concatenate([tile for _, tile in plain_tiles(self.weight, *span)], dtype=np.float32)


class HummingCandidate(_TorchCandidate):
    quantizes_inputs = True

    def __init__(
        self, weight: Weight, bias: Array | None, dtype: str, folder: Path, threads: Threads
    ) -> None:
        from weighbridge.kernels.humming import HummingKernel

        super().__init__(weight, bias, dtype, "cuda", threads)
        self._kernel = HummingKernel(folder, weight.name)
        if (self._kernel.shape, self._kernel.dtype) != (weight.shape, self._torch_dtype):
            found = f"{self._kernel.dtype} {list(self._kernel.shape)}"
            raise ValueError(f"it loads {found} in place of {self._torch_dtype} {list(weight.shape)}")
        scheme = weight.scheme
        wide_scales = scheme.scale_dtype not in (dtype, "F8_E4M3", "F8_E5M2", "F8_E5M3", "F8_E8M0")
        causes = (scheme.zero == "float", wide_scales, scheme.global_scale, scheme.activations)
        self.extra_roundings = sum(map(bool, causes))
        if self._kernel.rounds_scales:
            factor = np.abs(weight.global_scale.multipliers()).max() if weight.global_scale else 1
            largest = np.abs(weight.scales.read_floats()).max() * factor
            self.weight_slack = float(scheme.element.midpoint * largest / 2048)
        with self._kernel.bare():
            self._feed_identity(self._kernel)

    def _run(self, inputs: torch.Tensor) -> torch.Tensor:
        return self._kernel(inputs)

    def _decode(self, span: tuple[int, int]) -> Array:
        # Humming shares no code with any decoder here, so the fast one can be the witness.
        return load_band(self.weight, *span).decode(0, span[1] - span[0])
