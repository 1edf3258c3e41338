"""Comparing two tensors value by value."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import starmap

import numpy as np

from weighbridge.ir.dtypes import DENSE_FLOATS, Array, round_to, same_bytes, to_float
from weighbridge.ir.tensor import RUN_BYTES, TILE_BYTES, Tensor
from weighbridge.ir.weight import Weight
from weighbridge.kernels.decode import Decoded, compare_decoded
from weighbridge.kernels.dense import Difference, convert, difference
from weighbridge.storage.containers.stored import StoredTensor


@dataclass(frozen=True, slots=True)
class Place:
    """The largest of `count` differences."""

    index: tuple[int, ...]
    found: float
    wanted: float
    count: int

    def __str__(self) -> str:
        where = (
            "row {}, column {}".format(*self.index) if len(self.index) == 2 else f"index {list(self.index)}"
        )
        others = f", and {self.count - 1:,} smaller differences" if self.count > 1 else ""
        return f"{self.found:.9g} at {where}{others}"


def as_values(side: Weight | Tensor) -> Tensor:
    return Decoded(side) if isinstance(side, Weight) else side


def identical(first: Tensor, second: Tensor) -> bool:
    """Whether two tensors of the same size hold the same bytes."""
    if first is second:
        return True
    if (size := first.nbytes) != second.nbytes:
        return False
    if 0 < size <= RUN_BYTES:
        return same_bytes(first.read_bytes(0, size), second.read_bytes(0, size))
    if first.row_count != second.row_count or first.row_bytes > TILE_BYTES:
        first, second = (tensor.view("U8", (tensor.nbytes,)) for tensor in (first, second))
    rows = 0, first.row_count, max(RUN_BYTES // max(first.row_bytes, 1), 1)
    return all(starmap(same_bytes, zip(first.runs(*rows), second.runs(*rows), strict=True)))


def measure(found: Tensor, wanted: Tensor) -> Difference:
    has_runs = isinstance(found, StoredTensor) or (
        isinstance(found, Decoded) and found.weight.is_plain and found.nbytes > RUN_BYTES
    )
    is_fused = (
        has_runs and found.shape == wanted.shape and found.row_bytes <= RUN_BYTES and wanted.dtype == "F32"
    )
    if is_fused and isinstance(wanted, Decoded) and wanted.weight.is_plain:
        return compare_decoded(found, wanted.weight)
    total = Difference()
    for _, ours, theirs in _paired_tiles(found, wanted):
        total += difference(ours, found.dtype, _widened(theirs, wanted.dtype))
    return total


def float_tiles(found: Tensor, wanted: Tensor) -> Iterator[tuple[Array, Array]]:
    for _, ours, theirs in _paired_tiles(found, wanted):
        yield convert(ours, found.dtype, "F32"), convert(theirs, wanted.dtype, "F32")


def locate(found: Tensor, wanted: Tensor, noise: float = 0.0) -> Place | None:
    """Where `found` is not the nearest number to `wanted`, give or take `noise` times the row's largest."""
    worst, count = None, 0
    for start, ours, theirs in _paired_tiles(found, wanted):
        if (
            found.dtype in DENSE_FLOATS
            and not difference(ours, found.dtype, _widened(theirs, wanted.dtype)).not_nearest
        ):
            continue
        values, exact = to_float(ours, found.dtype, np.float64), to_float(theirs, wanted.dtype, np.float64)
        with np.errstate(invalid="ignore"):
            if found.dtype in DENSE_FLOATS:
                slack = noise * np.nan_to_num(np.abs(exact), posinf=0).max(axis=-1, keepdims=True)
                low, high = (
                    to_float(round_to(x, found.dtype), found.dtype, np.float64)
                    for x in (exact - slack, exact + slack)
                )
                wrong = ~((low <= values) & (values <= high)) | (np.isinf(values) & np.isfinite(exact))
            else:
                wrong = ours != theirs if found.dtype == wanted.dtype else values != exact
            wrong &= ~(np.isnan(values) & np.isnan(exact))
            errors = np.where(wrong, np.nan_to_num(np.abs(values - exact), nan=np.inf), -1).reshape(-1)
        if wrong.any():
            count += int(wrong.sum())
            at = int(errors.argmax())
            if worst is None or errors[at] > worst[0]:
                offset = start * (errors.size // len(values)) + at
                worst = (errors[at], offset, float(values.reshape(-1)[at]), float(exact.reshape(-1)[at]))
    if worst is None:
        return None
    return Place(tuple(map(int, np.unravel_index(worst[1], found.shape or (1,)))), worst[2], worst[3], count)


def _paired_tiles(found: Tensor, wanted: Tensor) -> Iterator[tuple[int, Array, Array]]:
    """The same rows of both. Each side is read in the tiles that suit it."""
    found, wanted = found.in_short_rows(), wanted.in_short_rows()
    if found.shape != wanted.shape:  # rows of the narrower dtype may fit a tile where the other's do not
        found, wanted = found.reshape(found.size), wanted.reshape(wanted.size)
    ours, theirs = found.tiles(), wanted.tiles()
    left = right = np.empty(0)
    start = 0
    while start < found.row_count and found.size:
        left, right = left if len(left) else next(ours), right if len(right) else next(theirs)
        rows = min(len(left), len(right))
        yield start, left[:rows], right[:rows]
        left, right, start = left[rows:], right[rows:], start + rows


def _widened(values: Array, dtype: str) -> Array:
    return values if dtype == "F64" else convert(values, dtype, "F32")
