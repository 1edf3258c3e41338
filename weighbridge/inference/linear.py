"""Linear and embedding layers that hold only packed weights. They are for inference: no gradient flows."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch

from weighbridge.ir.dtypes import Array
from weighbridge.ir.findings import UnsupportedError
from weighbridge.ir.weight import Weight
from weighbridge.kernels.activations import ActivationQuantizer
from weighbridge.kernels.forward import CpuKernel
from weighbridge.kernels.packed import Packed, add_residual, pack_weight, transform_blocks

_DTYPE_NAMES = {torch.bfloat16: "BF16", torch.float16: "F16", torch.float32: "F32"}


class _PackedModule(torch.nn.Module):
    """Its buffers are integers, so that `.to(dtype)` changes the dtype it computes in and never a scale."""

    def __init__(self, weight: Weight, dtype: torch.dtype, device: str | torch.device) -> None:
        super().__init__()
        if dtype not in _DTYPE_NAMES:
            raise UnsupportedError(f"{weight.name}: packed layers run in bfloat16, float16 or float32")
        packed = pack_weight(weight)
        self.scheme, self.dtype, self._geometry = weight.scheme, dtype, packed.geometry
        self._holds_floats = {name: array.dtype == np.float32 for name, array in packed.arrays.items()}
        for name, array in packed.arrays.items():
            stored = torch.from_numpy(array.view(np.int32) if self._holds_floats[name] else array)
            self.register_buffer(name, stored.to(device), persistent=False)
        self._bound: tuple[torch.Tensor, Packed, dict[str, CpuKernel]] | None = None

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        self._bound, self.dtype = None, fn(torch.empty(0, dtype=self.dtype)).dtype
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        return self

    def __getstate__(self) -> dict[str, Any]:
        # A bound kernel holds addresses, which mean nothing to a copy.
        return self.__dict__ | {"_bound": None}

    def _bind(self) -> tuple[Packed, dict[str, CpuKernel]]:
        codes = self._buffers["codes"]
        assert codes is not None
        if self._bound is None or self._bound[0] is not codes:
            if codes.device.type not in ("cpu", "cuda"):
                raise UnsupportedError(f"packed layers run on a CPU or a CUDA device, not on {codes.device}")
            arrays = {
                name: self.get_buffer(name).view(torch.float32) if floats else self.get_buffer(name)
                for name, floats in self._holds_floats.items()
            }
            self._bound = codes, Packed(self._geometry, arrays), {}
        return self._bound[1:]

    @property
    def packed(self) -> Packed:
        return self._bind()[0]

    def _cpu_kernel(self, dtype: str) -> CpuKernel:
        packed, kernels = self._bind()
        if dtype not in kernels:
            kernels[dtype] = CpuKernel(packed.moved(torch.Tensor.numpy), dtype)
        return kernels[dtype]


class PackedLinear(_PackedModule):
    """`inputs @ W.T + bias`, by the native kernel on a CPU and by Triton on a GPU.

    `bias` is the tensor as the checkpoint stores it: it is added before the output transform.
    """

    bias: torch.Tensor | None

    def __init__(
        self,
        weight: Weight,
        bias: torch.Tensor | None = None,
        *,
        dtype: torch.dtype,
        device: str | torch.device = "cpu",
        quantize_activations: bool = True,
    ) -> None:
        super().__init__(weight, dtype, device)
        self.out_features, self.in_features = weight.shape
        if bias is not None and bias.shape != (self.out_features,):
            raise ValueError(f"{weight.name}: a bias of shape {list(bias.shape)} does not fit {weight.shape}")
        stored = None if bias is None else torch.nn.Parameter(bias.to(device, dtype), requires_grad=False)
        self.register_parameter("bias", stored)
        self._round_inputs, self._round_outputs = (
            ActivationQuantizer(scheme, static, width, weight.name)
            if scheme and quantize_activations
            else None
            for scheme, static, width in (
                (weight.scheme.activations, weight.input_scale, weight.used_columns),
                (weight.scheme.output_activations, weight.output_scale, self.out_features),
            )
        )

    def forward(self, inputs: torch.Tensor, *, triton: bool = False) -> torch.Tensor:
        """`triton` takes the GPU's kernel on a CPU as well, which only Triton's interpreter can run."""
        if inputs.shape[-1:] != (self.in_features,) or inputs.dtype not in _DTYPE_NAMES:
            found = f"{inputs.dtype} {list(inputs.shape)}"
            raise ValueError(f"expected floats of shape [..., {self.in_features}], not {found}")
        packed, dtype = self.packed, inputs.dtype
        if inputs.device != packed.arrays["codes"].device:
            raise ValueError(
                f"the inputs are on {inputs.device}, the layer on {packed.arrays['codes'].device}"
            )
        values = rows = inputs.detach().reshape(-1, self.in_features)
        if self.scheme.input_transform:
            padded = torch.nn.functional.pad(rows.float(), (0, self._geometry.columns - self.in_features))
            values = transform_blocks(packed, "input", padded).to(dtype)
        if self._round_inputs:
            values = self._round_inputs(values).to(dtype)
        values = self._multiply(packed, values, triton or values.is_cuda)
        if self._round_outputs:
            values = self._round_outputs(values.to(dtype))
        if self.scheme.output_transform:
            values = transform_blocks(packed, "output", values.float())
        if self.scheme.residual_rank:
            values = add_residual(packed, rows.float(), values.float())
        return values.to(dtype).reshape(*inputs.shape[:-1], self.out_features)

    def _multiply(self, packed: Packed, values: torch.Tensor, triton: bool) -> torch.Tensor:
        if triton:
            from weighbridge.kernels.triton.launch import multiply

            return multiply(packed, values, self.bias)
        # Layers that round their activations round Q as well, and the next rounding magnifies any difference.
        kernel = self._cpu_kernel(_DTYPE_NAMES[values.dtype] if self._round_inputs else "F32")
        outputs = torch.from_numpy(kernel.multiply(values.float().numpy(), torch.get_num_threads(), _matmul))
        return outputs if self.bias is None else outputs.add_(self.bias.detach())

    def extra_repr(self) -> str:
        return f"{self.in_features} -> {self.out_features}, {self.scheme}, bias={self.bias is not None}"


class PackedGroupedLinear(PackedLinear):
    """DeepSeek V4's: inputs are `[..., groups, in]`, and each group has its own share of the rows."""

    def forward(self, inputs: torch.Tensor, *, triton: bool = False) -> torch.Tensor:
        # The kernels multiply by whole matrices, so each group meets all rows and keeps its own.
        every: torch.Tensor = super().forward(inputs, triton=triton).unflatten(-1, (inputs.shape[-2], -1))
        return every.diagonal(dim1=-3, dim2=-2).mT


class PackedEmbedding(_PackedModule):
    """Rows of W by token id. Only the rows that are asked for are decoded."""

    def __init__(self, weight: Weight, *, dtype: torch.dtype, device: str | torch.device = "cpu") -> None:
        super().__init__(weight, dtype, device)
        self.num_embeddings, self.embedding_dim = weight.shape

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        packed = self.packed
        wanted, places = ids.to(packed.arrays["codes"].device).unique(return_inverse=True)
        if not len(wanted):
            return torch.empty((*ids.shape, self.embedding_dim), dtype=self.dtype, device=wanted.device)
        if ids.is_floating_point() or wanted[0] < 0 or wanted[-1] >= self.num_embeddings:
            raise IndexError(f"token ids must be integers from 0 to {self.num_embeddings - 1}")
        if (transform := self.scheme.output_transform) is None:
            values = self._rows(packed, wanted)
        else:
            within = torch.arange(transform.size, device=wanted.device)
            blocks, block_of_row = (wanted // transform.size).unique(return_inverse=True)
            values = self._rows(packed, (blocks[:, None] * transform.size + within).flatten())
            values = transform_blocks(packed, "output", values.T).T
            values = values[block_of_row * transform.size + wanted % transform.size]
        values = transform_blocks(packed, "input", values, transposed=False)[:, : self.embedding_dim]
        if self.scheme.residual_rank:
            values = values + packed.arrays["residual_left"][wanted] @ packed.arrays["residual_right"]
        rows: torch.Tensor = values.to(self.dtype)[places]
        return rows

    def _rows(self, packed: Packed, rows: torch.Tensor) -> torch.Tensor:
        if rows.is_cuda:
            from weighbridge.kernels.triton.launch import dequantize

            return dequantize(packed, torch.float32, rows)
        kernel = self._cpu_kernel("F32")
        return torch.from_numpy(np.concatenate([kernel.dequantize(row, row + 1) for row in rows.tolist()]))

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, {self.scheme}"


def _matmul(left: Array, right: Array) -> Array:
    """Through torch, whose threads would otherwise compete with those of NumPy's BLAS."""
    return (torch.from_numpy(left) @ torch.from_numpy(right)).numpy()
