"""Launching the codec's Triton kernels."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from weighbridge.ir.dtypes import Array, ceil_div
from weighbridge.kernels.kv.quantizer import Quantizer
from weighbridge.kernels.kv.triton_source import decode_kernel, encode_kernel, scores_kernel
from weighbridge.kernels.kv.vectorised import TorchKernels, product

# Up to this many queries a head, plain sums beat a product that is padded to 16.
_FEW_QUERIES = 2


class Code(NamedTuple):
    """What the kernels are compiled for. `width` is `dim`, padded to a size that Triton can multiply."""

    dim: int
    width: int
    bits: int
    index_bytes: int
    msb_first: bool
    norm_bytes: int
    norm_is_half: bool
    norm_floor: float
    norm_offset: float
    has_remainder: bool
    decode_gain: float


class TritonKernels(TorchKernels):
    name = "triton"

    def __init__(self, quantizer: Quantizer, device: torch.device) -> None:
        super().__init__(quantizer, device)
        width = max(1 << (self.dim - 1).bit_length(), 32)
        # Both factors are scaled to a peak of one, where float16 is precise and a Hadamard matrix exact.
        matrix_peak = float(np.abs(quantizer.matrix).max())
        self._level_peak = float(np.abs(quantizer.levels).max())
        halves = _padded_halves(quantizer.matrix.astype(np.float64) / matrix_peak, width)
        self._backward = torch.from_numpy(halves).to(device)
        self._forward = self._backward.mT.contiguous()
        self._scaled_edges = self._edges / matrix_peak
        self._scaled_levels = self._levels / self._level_peak
        self._transposed = self.matrix.T
        self._code = Code(
            self.dim,
            width,
            quantizer.bits,
            quantizer.index_bytes,
            quantizer.msb_first,
            quantizer.norm_dtype.itemsize,
            quantizer.norm_dtype == torch.float16,
            quantizer.norm_floor,
            quantizer.norm_offset,
            has_remainder=bool(halves[1].any()),
            decode_gain=matrix_peak * self._level_peak,
        )
        self._rows = 64 if width <= 128 else 8192 // width
        self._columns = min(width, 8192 // width)

    def encode(self, vectors: Tensor) -> Tensor:
        count = vectors.numel() // self.dim
        records = vectors.new_empty((*vectors.shape[:-1], self.record_bytes), dtype=torch.uint8)
        tables = (self._forward, self._scaled_edges)
        programs = ceil_div(count, self._rows)
        self._launch(encode_kernel, programs, self._columns, vectors.contiguous(), records, *tables, count)
        return records

    def decode(self, records: Tensor, dtype: torch.dtype) -> Tensor:
        stride = self.record_bytes
        vectors = records.new_empty((*records.shape[:-1], self.dim), dtype=dtype)
        if not records.is_contiguous():
            records = _with_adjacent_bytes(records.reshape(-1, self.record_bytes))
            stride = records.stride(0)
        count = vectors.numel() // self.dim
        tables = (self._backward, self._scaled_levels)
        programs = ceil_div(count, self._rows)
        self._launch(decode_kernel, programs, self._columns, records, vectors, *tables, count, stride)
        return vectors

    def scores(self, queries: Tensor, records: Tensor, scale: float) -> Tensor:
        records = _with_adjacent_bytes(records)
        heads, tokens, _ = records.shape
        count = queries.shape[1]
        rotated = product(queries.detach().float(), self._transposed)
        result = rotated.new_empty((heads, count, tokens))
        self._launch(
            scores_kernel,
            heads * ceil_div(tokens, self._rows),
            1 if count <= _FEW_QUERIES else 16,
            *(rotated, records, result, self._scaled_levels),
            *(count, tokens, records.stride(0), records.stride(1), scale * self._level_peak),
        )
        return result

    def _launch(self, kernel: Any, programs: int, tile: int, *arguments: object) -> None:
        if not programs:
            return
        # Triton launches on the current device, wherever the tensors are.
        if self.device.type == "cuda" and self.device.index != torch.cuda.current_device():
            with torch.cuda.device(self.device):
                return self._launch(kernel, programs, tile, *arguments)
        kernel[(programs,)](*arguments, self._code, self._rows, tile, num_stages=1)


def _padded_halves(matrix: Array, width: int) -> Array:
    halves = np.zeros((2, width, width), np.float16)
    used = halves[:, : len(matrix), : len(matrix)]
    used[0] = matrix
    used[1] = matrix - used[0]
    return halves


def _with_adjacent_bytes(records: Tensor) -> Tensor:
    return records if records.stride(-1) == 1 else records.contiguous()
