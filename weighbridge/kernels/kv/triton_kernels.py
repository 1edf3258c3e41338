"""Launching the codec's Triton kernels."""

from typing import Any

import numpy as np
import torch
import triton.language as tl
from torch import Tensor

from weighbridge.ir.dtypes import Array, ceil_div
from weighbridge.kernels.kv.quantizer import Quantizer
from weighbridge.kernels.kv.triton_source import decode_kernel, encode_kernel, rotate_kernel, scores_kernel
from weighbridge.kernels.kv.vectorised import TorchKernels

# Up to this many queries a head, plain sums beat a product that is padded to a tile.
_FEW_QUERIES = 8
_QUERY_TILE = 16
# The widest load that addresses allow, by their last two bits.
_UNITS = (tl.uint32, tl.uint8, tl.uint16, tl.uint8)
_NORM_TYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}


class TritonKernels(TorchKernels):
    name = "triton"

    def __init__(self, quantizer: Quantizer, device: torch.device) -> None:
        super().__init__(quantizer, device)
        # Triton multiplies only tiles whose sides are powers of two.
        width = max(1 << (self.dim - 1).bit_length(), 32)
        # Both factors are scaled to a peak of one, where float16 is precise and a Hadamard matrix exact.
        matrix_peak = float(np.abs(quantizer.matrix).max())
        self._level_peak = float(np.abs(quantizer.levels).max())
        halves = _padded_halves(quantizer.matrix.astype(np.float64) / matrix_peak, width)
        self._backward = torch.from_numpy(halves).to(device)
        self._forward = self._backward.mT.contiguous()
        self._scaled_edges = self._edges / matrix_peak
        self._scaled_levels = self._levels / self._level_peak
        self._compiled: dict[tuple[object, ...], Any] = {}
        # Hopper's fast product needs 64 rows, which for the widest heads no longer fit.
        self._rows = 64 if width <= 256 else 16
        layout = (
            quantizer.bits,
            quantizer.index_bytes,
            quantizer.msb_first,
            _NORM_TYPES[quantizer.norm_dtype],
        )
        # What the kernels are compiled for, in the order of their parameters.
        self._code = (self.dim, width, *layout, self._rows)
        self._rotation = (min(width, 8192 // width), bool(halves[1].any()))
        self._gain = matrix_peak * self._level_peak
        self._query_code = (self.dim, width, _QUERY_TILE, *self._rotation, matrix_peak)
        self._alignment = quantizer.bits | quantizer.index_bytes

    def encode(self, vectors: Tensor) -> Tensor:
        vectors, count = vectors.contiguous(), vectors.numel() // self.dim
        records = vectors.new_empty((*vectors.shape[:-1], self.record_bytes), dtype=torch.uint8)
        self._launch(
            encode_kernel,
            ("encode", vectors.dtype, vectors.data_ptr() % 16),
            ceil_div(count, self._rows),
            *(vectors, records, self._forward, self._scaled_edges, count),
            *(*self._code, _UNITS[self._misalignment(self.record_bytes)], *self._rotation),
            *(self.quantizer.norm_floor, self.quantizer.norm_offset),
        )
        return records

    def decode(self, records: Tensor, dtype: torch.dtype) -> Tensor:
        stride = self.record_bytes
        vectors = records.new_empty((*records.shape[:-1], self.dim), dtype=dtype)
        if not records.is_contiguous():
            records = _with_adjacent_bytes(records.reshape(-1, self.record_bytes))
            stride = records.stride(0)
        count, misalignment = vectors.numel() // self.dim, self._misalignment(records.data_ptr() | stride)
        self._launch(
            decode_kernel,
            ("decode", dtype, misalignment),
            ceil_div(count, self._rows),
            *(records, vectors, self._backward, self._scaled_levels, count, stride),
            *(*self._code, _UNITS[misalignment], *self._rotation, self._gain),
        )
        return vectors

    def scores(self, queries: Tensor, records: Tensor, scale: float) -> Tensor:
        queries, records = queries.contiguous(), _with_adjacent_bytes(records)
        (heads, tokens, _), (head_stride, stride, _) = records.shape, records.stride()
        count = queries.shape[1]
        rotated = torch.empty_like(queries, dtype=torch.float32)
        self._launch(
            rotate_kernel,
            ("rotate", queries.dtype, queries.data_ptr() % 16),
            ceil_div(heads * count, _QUERY_TILE),
            *(queries, rotated, self._forward, heads * count, *self._query_code),
        )
        result = rotated.new_empty((heads, count, tokens))
        misalignment = self._misalignment(records.data_ptr() | head_stride | stride)
        query_tile = 1 if count <= _FEW_QUERIES else _QUERY_TILE
        self._launch(
            scores_kernel,
            ("scores", misalignment, query_tile),
            heads * ceil_div(tokens, self._rows),
            *(rotated, records, result, self._scaled_levels),
            *(count, tokens, head_stride, stride, float(scale) * self._level_peak),
            *(*self._code, _UNITS[misalignment], query_tile),
        )
        return result

    def _misalignment(self, address_bits: int) -> int:
        return (address_bits | self._alignment) & 3

    def _launch(self, kernel: Any, variant: tuple[object, ...], programs: int, *arguments: object) -> None:
        """`variant` must hold whatever differs between calls and changes the compiled code.

        For one token, Triton takes longer to find that out from the arguments than the kernel takes to run.
        """
        if not programs:
            return
        # Triton launches on the current device, wherever the tensors are.
        if self.device.type == "cuda" and self.device.index != torch.cuda.current_device():
            with torch.cuda.device(self.device):
                self._launch(kernel, variant, programs, *arguments)
        elif (compiled := self._compiled.get(variant)) is not None:
            compiled[programs, 1, 1](*arguments)
        else:
            self._compiled[variant] = kernel[programs, 1, 1](*arguments, num_stages=1)


def _padded_halves(matrix: Array, width: int) -> Array:
    halves = np.zeros((2, width, width), np.float16)
    used = halves[:, : len(matrix), : len(matrix)]
    used[0] = matrix
    used[1] = matrix - used[0]
    return halves


def _with_adjacent_bytes(records: Tensor) -> Tensor:
    return records if records.stride(-1) == 1 else records.contiguous()
