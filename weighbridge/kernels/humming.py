"""A layer of the real Humming kernel, loaded from a checkpoint's files by Humming's own loader."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Self

import torch
from humming.layer import HummingLayer
from humming.tune import get_heuristics_config

# What vLLM and SGLang pad rows and columns to.
_PADDING = (256, 128)


class HummingKernel:
    """Nothing of Weighbridge's reader reaches it: the settings, too, are those that Humming parsed.

    Building one reads the files. `start` then moves it to the GPU.
    """

    def __init__(self, folder: Path, module: str) -> None:
        self._layer = HummingLayer.from_safetensors(str(folder), module, *_PADDING)
        self.shape: tuple[int, int] = (self._layer.shape_n, self._layer.shape_k)
        self.dtype: torch.dtype = self._layer.torch_dtype
        # The layer forgets to rotate its input unless it is told again, as the servers tell it.
        self._rotation: int | None = self._layer.weight_schema.hadamard_block_size
        self._tuning: dict[int, str] = {}

    def start(self, batches: Sequence[int]) -> Self:
        """Compiles for these rising batch sizes alone. Left to itself, Humming compiles for every size."""
        self._layer.cuda().transform()
        configs = [get_heuristics_config(self._layer.humming_config, shape_m=batch) for batch in batches]
        self._tuning = dict(zip(batches, map(json.dumps, configs), strict=True))
        # Given ranges of sizes, it compiles their kernels side by side.
        ranges = list(zip((0, *batches), batches, configs, strict=False))
        self._layer(torch.ones((1, self.shape[1]), dtype=self.dtype, device="cuda"), tuning_config=ranges)
        return self

    @property
    def rounds_scales(self) -> bool:
        """Under integer activations, Humming keeps group scales as whole 1024ths of the largest."""
        return bool(self._layer.humming_config.use_int_weight_scale)

    def __call__(self, inputs: torch.Tensor, batch: int | None = None) -> torch.Tensor:
        """Runs the kernel that serves `batch` tokens, by default as many as there are."""
        outputs: torch.Tensor = self._layer(
            inputs, tuning_config=self._tuning[batch or len(inputs)], hadamard_block_size=self._rotation
        )
        return outputs

    @contextmanager
    def bare(self) -> Iterator[None]:
        """Meanwhile the layer multiplies by its stored matrix alone, and takes an input of 1 as it is."""
        neutral = {"bias": 0, "input_scale": 1, "input_scale_2": 1}
        tensors = {name: tensor for name, tensor in self._layer.named_parameters() if name in neutral}
        saved, rotation = {name: tensor.data for name, tensor in tensors.items()}, self._rotation
        try:
            self._rotation = None
            for name, tensor in tensors.items():
                tensor.data = torch.full_like(tensor, neutral[name])
            yield
        finally:
            self._rotation = rotation
            for name, tensor in tensors.items():
                tensor.data = saved[name]
