"""The three modes. Each turns `[..., dim]` vectors into `[..., record_bytes]` bytes, and back."""

import math
import os
from abc import ABC, abstractmethod
from functools import lru_cache
from importlib.util import find_spec
from typing import NamedTuple

import torch
from torch import Tensor

from weighbridge.ir.findings import WeighbridgeError
from weighbridge.kernels.kv.quantizer import Quantizer, make_quantizer, make_sign_sketch
from weighbridge.kernels.kv.vectorised import TorchKernels, product

MODES = ("mse", "paper", "mixed")
# A wider rotation does not fit a GPU's shared memory.
_LARGEST_TRITON_DIM = 512
_OUTLIER_BITS = 8
_FEWEST_ROTATED_OUTLIERS = 3


def triton_runs_on(device: torch.device) -> bool:
    is_interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    return (device.type == "cuda" or is_interpreted) and find_spec("triton") is not None


@lru_cache(maxsize=1024)
def kernels_for(quantizer: Quantizer, device: torch.device, triton: bool | None = None) -> TorchKernels:
    """By default Triton on a GPU, and torch elsewhere."""
    if triton is None:
        triton = device.type == "cuda" and triton_runs_on(device)
    # The tables outlive the call, so they must not be tensors that only inference mode may use.
    with torch.inference_mode(False):
        if not triton or quantizer.dim > _LARGEST_TRITON_DIM:
            return TorchKernels(quantizer, device)
        from weighbridge.kernels.kv.triton_kernels import TritonKernels

        return TritonKernels(quantizer, device)


class Codec(ABC):
    dim: int
    record_bytes: int

    def encode(self, vectors: Tensor) -> Tensor:
        if vectors.shape[-1] != self.dim:
            raise ValueError(f"expected vectors of {self.dim} channels, not {list(vectors.shape)}")
        return self._encode(vectors)

    def decode(self, records: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        self._check_records(records)
        return self._decode(records, dtype)

    def scores(self, queries: Tensor, records: Tensor, scale: float = 1.0) -> Tensor:
        """`scale * queries @ keys.T` as float32 `[batch, query heads, queries, tokens]`, from packed keys.

        `queries` is `[batch, query heads, queries, dim]`, and `records` `[batch, KV heads, tokens, bytes]`.
        """
        self._check_records(records)
        batch, query_heads, count, dim = queries.shape
        key_batch, heads, tokens, width = records.shape
        if batch != key_batch or query_heads % heads or dim != self.dim or queries.device != records.device:
            raise ValueError(f"queries {list(queries.shape)} do not fit records {list(records.shape)}")
        grouped = queries.reshape(batch * heads, query_heads // heads * count, dim)
        result = self._scores(grouped, records.reshape(batch * heads, tokens, width), scale)
        return result.view(batch, query_heads, count, tokens)

    def _check_records(self, records: Tensor) -> None:
        if records.dtype != torch.uint8 or records.shape[-1] != self.record_bytes:
            found = f"{records.dtype} {list(records.shape)}"
            raise ValueError(f"expected records of {self.record_bytes} bytes, not {found}")

    def __deepcopy__(self, memo: object) -> "Codec":
        """A codec never changes, so the copies of a cache share it."""
        return self

    @abstractmethod
    def _encode(self, vectors: Tensor) -> Tensor: ...

    @abstractmethod
    def _decode(self, records: Tensor, dtype: torch.dtype) -> Tensor: ...

    @abstractmethod
    def _scores(self, queries: Tensor, records: Tensor, scale: float) -> Tensor: ...


class MseCodec(Codec):
    """The least squared error. Inner products come out too small by about that error."""

    def __init__(self, quantizer: Quantizer, triton: bool | None = None) -> None:
        self.quantizer, self._triton = quantizer, triton
        self.dim, self.record_bytes = quantizer.dim, quantizer.record_bytes

    def kernels(self, device: torch.device) -> TorchKernels:
        return kernels_for(self.quantizer, device, self._triton)

    def _encode(self, vectors: Tensor) -> Tensor:
        return self.kernels(vectors.device).encode(vectors)

    def _decode(self, records: Tensor, dtype: torch.dtype) -> Tensor:
        return self.kernels(records.device).decode(records, dtype)

    def _scores(self, queries: Tensor, records: Tensor, scale: float) -> Tensor:
        return self.kernels(records.device).scores(queries, records, scale)


class _Float32Codec(Codec):
    def __init__(self, dim: int) -> None:
        self.dim, self.record_bytes = dim, 4 * dim

    def _encode(self, vectors: Tensor) -> Tensor:
        return vectors.detach().float().clone(memory_format=torch.contiguous_format).view(torch.uint8)

    def _decode(self, records: Tensor, dtype: torch.dtype) -> Tensor:
        return records.clone(memory_format=torch.contiguous_format).view(torch.float32).to(dtype)

    def _scores(self, queries: Tensor, records: Tensor, scale: float) -> Tensor:
        return product(queries.detach().float(), self._decode(records, torch.float32).mT) * scale


class _Pair(Codec):
    """A record of the first codec, followed by one of the second."""

    def __init__(self, dim: int, first: Codec, second: Codec) -> None:
        self.dim, self.first, self.second = dim, first, second
        self.record_bytes = first.record_bytes + second.record_bytes

    def _parts(self, records: Tensor) -> tuple[Tensor, Tensor]:
        return records[..., : self.first.record_bytes], records[..., self.first.record_bytes :]


class PaperCodec(_Pair):
    """One bit less for the levels, and a sign sketch of what they miss. Inner products are unbiased."""

    def __init__(self, dim: int, bits: int, seed: int, triton: bool | None = None) -> None:
        quantizers = (make_quantizer(dim, bits - 1, seed), make_sign_sketch(dim, seed + 1000))
        super().__init__(dim, *(MseCodec(quantizer, triton) for quantizer in quantizers))

    def _encode(self, vectors: Tensor) -> Tensor:
        coarse = self.first.encode(vectors)
        return torch.cat([coarse, self.second.encode(vectors - self.first.decode(coarse))], -1)

    def _decode(self, records: Tensor, dtype: torch.dtype) -> Tensor:
        coarse, signs = self._parts(records)
        return self.first.decode(coarse).add_(self.second.decode(signs)).to(dtype)

    def _scores(self, queries: Tensor, records: Tensor, scale: float) -> Tensor:
        coarse, signs = self._parts(records)
        return self.first._scores(queries, coarse, scale).add_(self.second._scores(queries, signs, scale))


class MixedCodec(_Pair):
    """The outlier channels are coded apart, at 8 bits, so that they do not swamp the others."""

    def __init__(self, dim: int, bits: int, seed: int, outliers: Tensor, triton: bool | None = None) -> None:
        count = len(outliers)
        wide: Codec = _Float32Codec(count)
        if count >= _FEWEST_ROTATED_OUTLIERS:
            wide = MseCodec(make_quantizer(count, _OUTLIER_BITS, seed + 500), triton)
        super().__init__(dim, MseCodec(make_quantizer(dim - count, bits, seed), triton), wide)
        self.outliers = outliers
        is_outlier = torch.zeros(dim, dtype=torch.uint8, device=outliers.device).index_fill_(0, outliers, 1)
        self._order = is_outlier.argsort(stable=True)
        self._inverse = self._order.argsort()

    def _channels(self, vectors: Tensor) -> tuple[Tensor, Tensor]:
        ordered = vectors.detach().index_select(-1, self._order)
        return ordered[..., : self.first.dim], ordered[..., self.first.dim :]

    def _encode(self, vectors: Tensor) -> Tensor:
        rest, outliers = self._channels(vectors)
        return torch.cat([self.first.encode(rest), self.second.encode(outliers)], -1)

    def _decode(self, records: Tensor, dtype: torch.dtype) -> Tensor:
        rest, outliers = self._parts(records)
        ordered = torch.cat([self.first.decode(rest, dtype), self.second.decode(outliers, dtype)], -1)
        return ordered.gather(-1, self._inverse.expand_as(ordered))

    def _scores(self, queries: Tensor, records: Tensor, scale: float) -> Tensor:
        (rest, outliers), (rest_queries, outlier_queries) = self._parts(records), self._channels(queries)
        total = self.first._scores(rest_queries, rest, scale)
        return total.add_(self.second._scores(outlier_queries, outliers, scale))


class OutlierRule(NamedTuple):
    """An outlier's RMS is over `threshold` times the median. At most `share` of the channels are taken."""

    threshold: float = 3.0
    share: float = 0.25

    @staticmethod
    def of(mode: str, threshold: float | None, share: float | None) -> "OutlierRule":
        if mode != "mixed" and (threshold is not None or share is not None):
            raise WeighbridgeError(
                f"outlier_threshold and max_outlier_share apply to the mode 'mixed', not {mode!r}"
            )
        if threshold is not None and not 1 <= threshold < math.inf:
            raise WeighbridgeError(f"outlier_threshold must be a finite number from 1, not {threshold}")
        # No more than half can lie above the median.
        if share is not None and not 0 < share <= 0.5:
            raise WeighbridgeError(f"max_outlier_share must be above 0 and at most 0.5, not {share}")
        return OutlierRule(threshold or _USUAL_RULE.threshold, share or _USUAL_RULE.share)


_USUAL_RULE = OutlierRule()


def find_outliers(vectors: Tensor, rule: OutlierRule = _USUAL_RULE) -> Tensor:
    """In ascending order."""
    dim = vectors.shape[-1]
    rms = vectors.detach().float().reshape(-1, dim).square().mean(0).sqrt()
    median = rms.quantile(0.5)
    count = int((rms > rule.threshold * median).sum()) if median >= 1e-8 else 0
    return rms.topk(min(count, int(dim * rule.share))).indices.sort().values


def check_mode(mode: str, library: str | None) -> None:
    if mode not in MODES:
        raise WeighbridgeError(f"the mode must be one of {', '.join(MODES)}, not {mode!r}")
    if mode != "mse" and library is not None:
        raise WeighbridgeError(f"{library} has only the mode 'mse'; use library=None for {mode!r}")


def make_codec(
    sample: Tensor,
    bits: int,
    mode: str = "mse",
    seed: int = 42,
    library: str | None = None,
    triton: bool | None = None,
    outlier_rule: OutlierRule = _USUAL_RULE,
) -> Codec:
    """A codec for vectors like `sample`, from which `mixed` chooses its outlier channels once and for all."""
    check_mode(mode, library)
    dim = sample.shape[-1]
    if mode == "paper" and bits > 1:
        return PaperCodec(dim, bits, seed, triton)
    if mode == "mixed" and len(outliers := find_outliers(sample, outlier_rule)):
        return MixedCodec(dim, bits, seed, outliers, triton)
    stores_own_dtype = library == "turbokv" and sample.dtype in (torch.bfloat16, torch.float16)
    norm_dtype = sample.dtype if stores_own_dtype else torch.float32
    return MseCodec(make_quantizer(dim, bits, seed, library, norm_dtype), triton)
