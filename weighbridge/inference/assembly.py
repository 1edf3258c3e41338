"""Filling a transformers model with a checkpoint's weights, whole or a part at a time."""

import re
from collections.abc import Collection
from functools import cache, partial

import numpy as np
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from weighbridge.families.experts import expert_layout
from weighbridge.formats.common.experts import dense_stacks, split_blocks, split_stacks
from weighbridge.inference.architecture import empty_model
from weighbridge.inference.linear import PackedEmbedding, PackedGroupedLinear, PackedLinear
from weighbridge.inference.placement import (
    Placement,
    Rearranged,
    is_grouped_linear,
    is_plain_linear,
    is_scaled_embedding,
)
from weighbridge.ir.checkpoint import Checkpoint
from weighbridge.ir.dtypes import Array
from weighbridge.ir.findings import WeighbridgeError
from weighbridge.ir.tensor import Tensor
from weighbridge.ir.weight import Weight
from weighbridge.kernels.decode import Decoded


class ScaledEmbedding(nn.Module):
    def __init__(self, table: nn.Module, scale: torch.Tensor) -> None:
        super().__init__()
        self.table, self.num_embeddings = table, table.num_embeddings
        self.scale = nn.Buffer(scale, persistent=False)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        rows: torch.Tensor = self.table(tokens)
        return rows * self.scale.to(rows.dtype)


class Assembly:
    """A part is a module of `model`, by its name there. A parameter has no elements until it is filled."""

    def __init__(self, checkpoint: Checkpoint, dtype: torch.dtype, device: torch.device) -> None:
        checkpoint = _with_whole_banks(checkpoint)
        self.checkpoint, self.dtype, self.device = checkpoint, dtype, device
        self.model = empty_model(checkpoint, dtype)
        self._placement = Placement(checkpoint, self.model)
        self.notes = self._placement.notes
        self._blank_modules = dict(self.model.named_modules(remove_duplicate=False))
        self._blank_values = self.model.state_dict(keep_vars=True)
        self._float32 = list(self.model._get_dtype_plan(dtype))
        for module in self.model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(device))
        self.empty()

    def fill(self, part: str = "", without: Collection[str] = ()) -> None:
        placement = self._placement
        values: dict[tuple[str, torch.dtype], nn.Parameter] = {}
        rearrange = cache(partial(Rearranged.apply, model=placement.outline, read=self._read))
        excluded = tuple(f"{name}." for name in without)
        for name, source in placement.sources.items():
            owner, _, leaf = name.rpartition(".")
            if not _within(name, part) or name.startswith(excluded):
                continue
            if owner in placement.packed:
                if leaf == "weight":
                    self.pack(owner, self.checkpoint.weights[placement.packed[owner]], self._bias(owner))
                continue
            blank = self._blank_values[name]
            widened = blank.is_floating_point() and any(re.search(pattern, name) for pattern in self._float32)
            dtype = torch.float32 if widened else blank.dtype
            key = (source if isinstance(source, str) else name, dtype)
            if key not in values:
                value = self._read(source) if isinstance(source, str) else rearrange(source)[name]
                value = value.to(self.device, dtype).reshape(blank.shape).contiguous()
                values[key] = nn.Parameter(value, requires_grad=False)
            is_parameter = isinstance(blank, nn.Parameter)
            setattr(self._blank_modules[owner], leaf, values[key] if is_parameter else values[key].data)

    def empty(self, part: str = "") -> None:
        for name, module in self._blank_modules.items():
            if name and _within(name, part):
                self.model.set_submodule(name, module)
        for name, blank in self._blank_values.items():
            if _within(name, part) and blank.is_meta:
                owner, _, leaf = name.rpartition(".")
                setattr(self._blank_modules[owner], leaf, self._nothing(blank.dtype))

    def pack(self, part: str, weight: Weight, bias: Tensor | None) -> None:
        """Put a module that runs on `weight` in the place of a Linear or an Embedding."""
        blank = self._blank_modules[part]
        module: nn.Module
        if isinstance(blank, nn.Embedding):
            module = PackedEmbedding(weight, dtype=self.dtype, device=self.device)
            if is_scaled_embedding(blank):
                module = ScaledEmbedding(module, torch.as_tensor(blank.embed_scale, device=self.device))
        else:
            values = None if bias is None else to_torch(bias.read())
            kind = PackedGroupedLinear if is_grouped_linear(blank) else PackedLinear
            module = kind(weight, values, dtype=self.dtype, device=self.device)
        # Some models ask a layer's weight for its dtype or its device.
        module.weight = nn.Buffer(self._nothing(self.dtype).data, persistent=False)
        self.model.set_submodule(part, module)
        blank.weight = self._nothing(self.dtype)

    def _bias(self, part: str) -> Tensor | None:
        """A Linear's stored bias. One that the config does not know of counts too."""
        sources = self._placement.sources
        name = sources.get(f"{part}.bias") or str(sources[f"{part}.weight"]).removesuffix("weight") + "bias"
        return self.checkpoint.tensors.get(str(name))

    def linears(self, part: str) -> dict[str, str]:
        """The Linears in a part: the model's name for each, by the checkpoint's."""
        return {
            source.removesuffix(".weight"): name.removesuffix(".weight")
            for name, source in self._placement.sources.items()
            if _within(name, part)
            and name.endswith(".weight")
            and isinstance(source, str)
            and (
                is_plain_linear(module := self._blank_modules[name.removesuffix(".weight")])
                or isinstance(module, Conv1D)
            )
        }

    def _nothing(self, dtype: torch.dtype) -> nn.Parameter:
        """Computing with this always fails, whereas a meta tensor can give arbitrary numbers."""
        return nn.Parameter(torch.empty(0, dtype=dtype, device=self.device), requires_grad=False)

    def _read(self, name: str) -> torch.Tensor:
        if name in self.checkpoint.tensors:
            return to_torch(self.checkpoint.effective_tensor(name).read())
        weight = self.checkpoint.weights[name.removesuffix(".weight")]
        values = to_torch(Decoded(weight).read())
        return values.T if weight.transposed else values


def _with_whole_banks(checkpoint: Checkpoint) -> Checkpoint:
    """Splits the stacks that lie beside split experts, and those that transformers may read the wrong way."""
    stacks = dense_stacks(checkpoint)
    blocks = split_blocks(checkpoint) if stacks else {}
    layout = expert_layout(checkpoint.config)
    is_doubtful = layout.either_way and layout.is_known
    return split_stacks(
        checkpoint,
        [dense for dense in stacks if dense.block in blocks or (is_doubtful and dense.stack.transposed)],
    )


def to_torch(values: Array) -> torch.Tensor:
    """Shares the array's memory where it can. NumPy's own types lack bfloat16 and the 8-bit floats."""
    values = np.require(values, requirements=["C", "W"])
    if values.dtype.isbuiltin == 1:
        return torch.from_numpy(values)
    return torch.from_numpy(values.view(f"i{values.itemsize}")).view(getattr(torch, values.dtype.name))


def choose_device(wanted: str | torch.device | None = None) -> torch.device:
    """The GPU if there is one, unless the caller says otherwise."""
    if wanted is None or wanted == "auto":
        wanted = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(wanted)
    except RuntimeError:
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise WeighbridgeError(
            f"{wanted!r} is not a device that packed weights run on: use cpu, cuda or cuda:N"
        )
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise WeighbridgeError(
            f"there is no device {wanted}: torch sees {torch.cuda.device_count()} CUDA devices"
        )
    return device


def describe_device(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"


def _within(name: str, part: str) -> bool:
    return not part or name == part or name.startswith(f"{part}.")
