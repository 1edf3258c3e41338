"""Weights to dense rows, through the fused kernel."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from weighbridge.ir.dtypes import CONFIG_NAMES, NUMPY, Array, ceil_div, round_up, to_float
from weighbridge.ir.findings import damaged
from weighbridge.ir.tensor import RUN_BYTES, TILE_BYTES, Tensor, spans
from weighbridge.ir.weight import Weight
from weighbridge.kernels.codes import band_rows, read_stream
from weighbridge.kernels.dense import Difference, convert, difference, native
from weighbridge.kernels.fields import fit_width

# Loading a band takes a dozen small steps, for each of which threads queue.
_BAND_WEIGHTS = 4 * RUN_BYTES
_SHORT_SCALES = ("BF16", "F16", "F8_E4M3", "F8_E5M2", "F8_E5M3", "F8_E8M0")


@dataclass(frozen=True, slots=True)
class Band:
    """Rows of Q in memory: the codes still packed, and float32 cell parameters with one row a matrix row."""

    weight: Weight
    stream: Array
    scales: Array
    zeros: Array
    centers: Array | None
    row_factors: Array | None
    codebook: Array
    cell_of_column: Array | None

    def decode(self, start: int, stop: int, dtype: str = "F32") -> Array:
        """Rows of Q, counted from the band's first, without the columns that never reach W."""
        columns = self.weight.used_columns
        target = np.empty((len(self.stream[start:stop]), round_up(columns, 8)), NUMPY[dtype])
        self._run_kernel(start, target, dtype, compares=False)
        return fit_width(target, columns)

    def compare(self, start: int, found: Array, dtype: str) -> Difference:
        """How rows of `dtype` differ from the band's, from `start` on, which are never written out."""
        columns, stop = self.weight.used_columns, start + len(found)
        if (
            columns % 8 == 0
            and dtype in CONFIG_NAMES
            and found.shape == (len(self.stream[start:stop]), columns)
        ):
            sums = self._run_kernel(start, found, dtype, compares=True)
            if finite := Difference.from_sums(found.size, sums):
                return finite
        tiles = spans(0, len(found), TILE_BYTES // (4 * columns))
        parts = (difference(found[a:b], dtype, self.decode(start + a, start + b)) for a, b in tiles)
        return sum(parts, Difference())

    def _run_kernel(self, start: int, target: Array, dtype: str, compares: bool) -> tuple[float, ...]:
        from weighbridge.kernels.cpu.decode import decode_kernel

        weight, rows, width = self.weight, slice(start, start + len(target)), target.shape[1]
        indexed, finished = self.cell_of_column is not None, self.row_factors is not None
        sums: tuple[float, ...] = decode_kernel(weight.scheme.element, dtype, indexed, finished, compares)(
            self.stream[rows],
            self.scales[rows],
            self.zeros[rows],
            self.scales[rows] if self.centers is None else self.centers[rows],
            self.codebook if self.row_factors is None else self.row_factors[rows],
            self.codebook,
            _NO_INDEX if self.cell_of_column is None else self.cell_of_column,
            round_up(weight.scheme.cell_columns or weight.codes.columns, 8),
            native(target),
            np.empty(width, np.float32),
            np.empty(width * weight.codes.bits // 8 + 4, np.uint8),
            np.empty((self.scales.shape[1], 2), np.float32),
        )
        return sums

    def unscaled(self) -> "Band":
        """A band that decodes to `level - zero` alone."""
        return replace(self, scales=np.ones_like(self.scales), centers=None, row_factors=None)


_NO_INDEX = np.zeros(8, np.uint32)


def load_band(weight: Weight, start: int, stop: int) -> Band:
    scheme = weight.scheme
    scales = cell_values(weight, weight.scales, start, stop)
    centers = None if weight.centers is None else cell_values(weight, weight.centers, start, stop)
    row_factors = None
    if (factor := weight.global_scale) is not None:
        values = factor.values.read_floats()
        values = values[start:stop] if scheme.global_scale == "row" else np.repeat(values, stop - start)
        # Each order of operations is that of the format's own library, down to the last bit.
        if factor.applied_last or centers is not None:
            row_factors = np.ascontiguousarray(1 / values if factor.divides else values)
        else:
            with np.errstate(all="ignore"):
                scales = scales / values[:, None] if factor.divides else scales * values[:, None]
    if centers is not None and row_factors is None:
        row_factors = np.ones(stop - start, np.float32)
    if centers is None and row_factors is not None:
        centers = np.full_like(scales, -0.0)
    if weight.zeros is not None:
        zeros = cell_values(weight, weight.zeros, start, stop)
    else:
        zeros = np.full_like(scales, scheme.element.midpoint) if scheme.element.kind == "int" else scales
    codebook = np.zeros(max(1 << scheme.element.bits, 8), np.float32)
    if weight.codebook is not None:
        codebook[: weight.codebook.size] = weight.codebook.read_floats()
    stream = np.ascontiguousarray(read_stream(weight.codes, start, stop))
    return Band(weight, stream, scales, zeros, centers, row_factors, codebook, _cell_of_column(weight))


def cell_values(weight: Weight, cells: Tensor, start: int, stop: int) -> Array:
    """Scales, zero points or centers as float32, repeated so that each matrix row has its own."""
    height = weight.scheme.cell_rows or weight.shape[0]
    first = start // height
    values = to_float(cells.read_rows(first, ceil_div(stop, height)), cells.dtype)
    return np.ascontiguousarray(values if height == 1 else values[np.arange(start, stop) // height - first])


def read_group_index(weight: Weight) -> Array | None:
    """Each column's cell, checked against the scales."""
    if weight.group_index is None:
        return None
    index = weight.group_index.read()
    if index.min() < 0 or index.max() >= weight.scales.shape[1]:
        raise damaged(
            "group-index-invalid",
            "g_idx points outside the scales",
            file=weight.group_index.file,
            tensor=weight.name,
            expected=f"0 to {weight.scales.shape[1] - 1}",
            found=f"{index.min()} to {index.max()}",
            fix="Export the model again.",
        )
    return index


def decodes_exactly(weight: Weight) -> bool:
    """Whether float32 arithmetic gives every weight without rounding."""
    scheme = weight.scheme
    return (
        weight.is_plain
        and scheme.scale_dtype in _SHORT_SCALES
        and scheme.element.kind != "codebook"
        and not (scheme.global_scale or scheme.centered or scheme.zero == "float")
    )


class Decoded(Tensor):
    """W as a dense tensor, transforms and residual included."""

    __slots__ = ("weight",)

    def __init__(self, weight: Weight, dtype: str = "F32") -> None:
        super().__init__(dtype, weight.shape)
        self.weight = weight

    def read_rows(self, start: int, stop: int) -> Array:
        tiles = list(self._decode(start, stop, stop - start))
        return tiles[0] if len(tiles) == 1 else np.concatenate(tiles)

    def tiles(self, start: int = 0, stop: int | None = None) -> Iterator[Array]:
        # Float32 goes on into arithmetic, whose temporaries have to fit the cache as well.
        is_final = self.dtype != "F32" and self.weight.is_plain
        rows = RUN_BYTES // self.row_bytes if is_final else TILE_BYTES // (4 * self.shape[1])
        return self._decode(start, self.shape[0] if stop is None else stop, rows)

    def runs(self, start: int, stop: int, step: int) -> Iterator[Array]:
        if not self.weight.is_plain or step * self.row_bytes > RUN_BYTES:
            return super().runs(start, stop, step)
        return (
            band.decode(a, b, self.dtype) for band, a, b in _runs_in_bands(self.weight, start, stop, step)
        )

    def _decode(self, start: int, stop: int, tile_rows: int) -> Iterator[Array]:
        weight = self.weight
        block = weight.output_transform.size if weight.output_transform else 1
        finish = None if weight.is_plain else _Finisher(weight)
        for first, last in spans(
            start - start % block, round_up(stop, block), round_up(_band_height(weight), block)
        ):
            band = load_band(weight, first, last)
            for top, bottom in spans(first, last, round_up(max(tile_rows, 1), block)):
                if finish is None:
                    yield band.decode(top - first, bottom - first, self.dtype)
                else:
                    values = finish(band.decode(top - first, bottom - first), top, bottom)
                    yield convert(values[max(start - top, 0) : stop - top], "F32", self.dtype)


def compare_decoded(found: Tensor, weight: Weight) -> Difference:
    """How a dense matrix differs from the float32 values of a plain weight."""
    rows = 0, found.row_count, max(RUN_BYTES // found.row_bytes, 1)
    pairs = zip(found.runs(*rows), _runs_in_bands(weight, *rows), strict=True)
    return sum((band.compare(top, run, found.dtype) for run, (band, top, _) in pairs), Difference())


def _runs_in_bands(weight: Weight, start: int, stop: int, step: int) -> Iterator[tuple[Band, int, int]]:
    """For each `step` rows, their band and their place in it."""
    for first, last in spans(start, stop, round_up(_band_height(weight), step)):
        band = load_band(weight, first, last)
        yield from ((band, *run) for run in spans(0, last - first, step))


def _band_height(weight: Weight) -> int:
    """Small cells shorten a band, since their parameters become floats."""
    most = _BAND_WEIGHTS * min(weight.scheme.cell_columns or 32, 32) // 32
    return max(band_rows(weight.codes), most // weight.codes.columns)


class _Finisher:
    """Takes rows of Q to rows of W."""

    def __init__(self, weight: Weight) -> None:
        self.weight = weight
        self.inputs, self.outputs = (
            None if transform is None else transform.matrices().astype(np.float32)
            for transform in (weight.input_transform, weight.output_transform)
        )
        self.residual = None if weight.residual is None else [part.read_floats() for part in weight.residual]

    def __call__(self, values: Array, start: int, stop: int) -> Array:
        with np.errstate(invalid="ignore", over="ignore"):
            if self.inputs is not None:
                values = fit_width(multiply_blocks(values, self.inputs), self.weight.shape[1])
            if self.outputs is not None:
                blocks = values.reshape(-1, self.outputs.shape[-1], values.shape[1])
                values = (self.outputs[0] @ blocks).reshape(values.shape)
            if self.residual is not None:
                values += self.residual[0][start:stop] @ self.residual[1]
        return values


def multiply_blocks(values: Array, matrices: Array) -> Array:
    """Each run of columns times its matrix, in float32. A stack of one matrix serves every run."""
    size = matrices.shape[-1]
    if size == 1:
        return np.asarray(values * matrices[:, 0, 0])
    if len(matrices) == 1:
        return np.asarray(values.reshape(-1, size) @ matrices[0]).reshape(values.shape)
    result = np.empty_like(values)
    blocked = (len(values), len(matrices), size)
    np.matmul(
        values.reshape(blocked).transpose(1, 0, 2), matrices, out=result.reshape(blocked).transpose(1, 0, 2)
    )
    return result


def _cell_of_column(weight: Weight) -> Array | None:
    index, width = read_group_index(weight), weight.scheme.cell_columns
    if index is None and width % 8 == 0:
        return None
    index = np.arange(weight.used_columns) // width if index is None else index
    return fit_width(index.astype(np.uint32)[None], round_up(weight.used_columns, 8)).reshape(-1)
