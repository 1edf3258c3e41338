"""The tables that define a code, as each library builds them."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch

from weighbridge.ir.dtypes import Array, ceil_div
from weighbridge.ir.findings import WeighbridgeError
from weighbridge.kernels.kv.codebooks import converged_levels, fused_table, midpoints, turbokv_levels

LIBRARY_BITS = {None: range(1, 9), "fused-turboquant": (2, 3, 4), "turbokv": (2, 4)}
LARGEST_DIM = 4096
FLOAT16_MAX = 65504.0


@dataclass(frozen=True, eq=False)
class Quantizer:
    """A vector x becomes one record: the packed indices of `matrix @ x / |x|`, then the norm's bytes.

    An index counts the edges strictly below its coordinate. Decoding gives `|x| * levels[indices] @ matrix`.
    """

    matrix: Array
    levels: Array
    edges: Array
    # Whether the first index takes a byte's top bits.
    msb_first: bool = False
    norm_dtype: torch.dtype = torch.float32
    # The divisor is `max(|x|, norm_floor) + norm_offset`.
    norm_floor: float = 1e-30
    norm_offset: float = 0.0

    @property
    def dim(self) -> int:
        return len(self.matrix)

    @property
    def bits(self) -> int:
        return len(self.levels).bit_length() - 1

    @property
    def index_bytes(self) -> int:
        return ceil_div(self.dim * self.bits, 8)

    @property
    def record_bytes(self) -> int:
        return self.index_bytes + self.norm_dtype.itemsize


@lru_cache(maxsize=1024)
def make_quantizer(
    dim: int, bits: int, seed: int = 42, library: str | None = None, dtype: torch.dtype = torch.float32
) -> Quantizer:
    """A library's own code, or with None the optimal one. `dtype` is that of the vectors."""
    check_bits(bits, library)
    check_dim(dim, bits, library)
    if library is None:
        gaussian = np.random.default_rng(seed).standard_normal((dim, dim)).astype(np.float32)
        levels = converged_levels(dim, bits)
        return Quantizer(_orthogonal(torch.from_numpy(gaussian)), *_float32(levels, midpoints(levels)))
    generator = torch.Generator().manual_seed(seed)
    if library == "turbokv":
        matrix = _orthogonal(torch.randn(dim, dim, generator=generator, dtype=torch.float32, device="cpu"))
        levels = turbokv_levels(dim, bits)
        return Quantizer(matrix, *_float32(levels, midpoints(levels)), True, dtype, norm_floor=1e-8)
    signs = torch.randint(0, 2, (dim,), generator=generator, device="cpu").numpy() * 2 - 1
    order = np.arange(dim)
    sylvester = np.where(np.bitwise_count(order[:, None] & order) % 2, -1, 1)
    matrix = (sylvester * signs / math.sqrt(dim)).astype(np.float32)
    return Quantizer(matrix, *_float32(*fused_table(dim, bits)), norm_floor=0.0, norm_offset=1e-8)


@lru_cache(maxsize=64)
def make_sign_sketch(dim: int, seed: int) -> Quantizer:
    """QJL: the signs of a Gaussian projection. Its decoding is noisy, but right on average."""
    matrix = np.random.default_rng(seed).standard_normal((dim, dim)).astype(np.float32)
    level = math.sqrt(math.pi / 2) / dim
    # The edge lies just below zero, so that zero counts as positive.
    return Quantizer(matrix, *_float32(np.array([-level, level]), np.array([-1e-30])))


def check_bits(bits: int, library: str | None) -> None:
    if library not in LIBRARY_BITS:
        raise WeighbridgeError(f"the library must be None, 'fused-turboquant' or 'turbokv', not {library!r}")
    if type(bits) is not int or bits not in LIBRARY_BITS[library]:
        widths = ", ".join(map(str, LIBRARY_BITS[library]))
        raise WeighbridgeError(f"{library or 'the codec'} takes {widths} bits, not {bits!r}")


def check_dim(dim: int, bits: int, library: str | None) -> None:
    if not 2 <= dim <= LARGEST_DIM:
        raise WeighbridgeError(f"a head must have 2 to {LARGEST_DIM} channels, not {dim}")
    if library is not None and dim * bits % 8:
        raise WeighbridgeError(f"{library} cannot pack {dim} channels of {bits} bits into whole bytes")
    if library == "fused-turboquant" and (dim & (dim - 1) or dim < 4):
        raise WeighbridgeError(f"{library} needs a head size that is a power of two, not {dim}")


def _orthogonal(gaussian: torch.Tensor) -> Array:
    """Q of a QR decomposition is uniformly distributed only once R's diagonal is made positive."""
    q, r = torch.linalg.qr(gaussian)
    return np.ascontiguousarray((q * r.diagonal().sign()).numpy())


def _float32(levels: Array, edges: Array) -> tuple[Array, Array]:
    return levels.astype(np.float32), edges.astype(np.float32)
