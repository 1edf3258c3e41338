"""A weight's codes and scales as lazy tensors, which round the source's rows when they are read."""

import math
import threading
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from weighbridge.ir.dtypes import NUMPY, Array, ceil_div, round_to, round_up, to_float
from weighbridge.ir.findings import RefusedError
from weighbridge.ir.tensor import Tensor, spans
from weighbridge.ir.weight import Weight
from weighbridge.kernels.codes import recode
from weighbridge.kernels.encode import STRIP_ROWS
from weighbridge.kernels.quantize import RoundedRows, Rounder, fitted_global_scale

_BAND_WEIGHTS = 1 << 22
# A reader's tile may straddle two bands.
_BANDS_OF_CODES_KEPT = 2


@dataclass(frozen=True, eq=False)
class Bands:
    """One matrix, rounded in bands of rows. A band gives its codes and its scales at once."""

    rounder: Rounder
    # What the scales are stored as. The rounder may be held to fewer values than that.
    scale_dtype: str
    # The largest global scale that still fits the stored one, if that was not fitted to the weights.
    most_multiplier: float | None = None
    # The source's columns, in the order in which the rounder sees them.
    column_order: Array | None = None

    @property
    def height(self) -> int:
        rounding = self.rounder.rounding
        multiple = math.lcm(rounding.scheme.cell_rows or 1, STRIP_ROWS)
        return round_up(_BAND_WEIGHTS // rounding.shape[1] or 1, multiple)

    def fill(self, shell: Weight) -> Weight:
        """`shell` with these codes and cells in place of its own."""
        cell_rows = shell.scheme.cell_rows
        cells = self.height // cell_rows if cell_rows else 1
        parts = {
            name: _Part(self, name, cells, tensor)
            for name in ("scales", "zeros", "centers")
            if (tensor := getattr(shell, name)) is not None
        }
        codes = replace(shell.codes, tensor=_Part(self, "stream", self.height, shell.codes.tensor))
        return replace(shell, codes=codes, **parts)  # type: ignore[arg-type]

    def part(self, name: str, index: int) -> Array:
        if _kept.owner is not self:
            _kept.owner, _kept.cells, _kept.streams = self, {}, {}
        if index not in (_kept.streams if name == "stream" else _kept.cells):
            if len(_kept.streams) >= _BANDS_OF_CODES_KEPT:
                del _kept.streams[next(iter(_kept.streams))]
            band = self._round(index)
            _kept.streams[index] = band.stream
            _kept.cells[index] = {"scales": band.scales, "zeros": band.zeros, "centers": band.centers}
        values = _kept.streams[index] if name == "stream" else _kept.cells[index][name]
        assert values is not None
        return values

    def _round(self, index: int) -> RoundedRows:
        rounding, order = self.rounder.rounding, self.column_order
        scheme, (rows, columns) = rounding.scheme, rounding.shape
        start, stop = index * self.height, min((index + 1) * self.height, rows)
        band = self.rounder.rows(start, stop, None if order is None else 8)
        if band.saturated and not self._covers(start, stop):
            raise RefusedError(
                f"{rounding.name}: the weights are too large for the scales that the target stores"
            )
        if order is not None:
            codes = band.stream.take(np.argsort(order), axis=1)
            band = replace(band, stream=recode(codes, columns, 8, scheme.element.bits, 0))
        if scheme.scale_dtype != self.scale_dtype:
            band = replace(band, scales=round_to(to_float(band.scales, scheme.scale_dtype), self.scale_dtype))
        return band

    def _covers(self, start: int, stop: int) -> bool:
        """Whether a scale at the top of its dtype clips nothing. A fitted global scale puts one there."""
        rounding = self.rounder.rounding
        if rounding.scheme.scale_dtype != "F8_E4M3":
            return rounding.scheme.scale_dtype != "F16"
        if self.most_multiplier is None:
            return True
        peak = max(map(abs, rounding.extremes(start, stop)))
        return fitted_global_scale(rounding.scheme, peak) <= 1.001 * self.most_multiplier


class _Kept(threading.local):
    """Of the last matrix that this thread read: all its cells, and a few bands of its codes."""

    owner: Bands | None = None
    cells: dict[int, dict[str, Array | None]]
    streams: dict[int, Array]


_kept = _Kept()


class _Part(Tensor):
    __slots__ = ("_band_rows", "_bands", "_name")

    def __init__(self, bands: Bands, name: str, band_rows: int, like: Tensor) -> None:
        super().__init__(like.dtype, like.shape)
        self._bands, self._name, self._band_rows = bands, name, band_rows

    def read_rows(self, start: int, stop: int) -> Array:
        height = self._band_rows
        runs = [
            self._bands.part(self._name, index)[max(start - index * height, 0) : stop - index * height]
            for index in range(start // height, ceil_div(stop, height))
        ]
        if len(runs) == 1:
            return runs[0]
        return np.concatenate(runs) if runs else np.empty((0, *self.shape[1:]), NUMPY[self.dtype])

    def tiles(self, start: int = 0, stop: int | None = None) -> Iterator[Array]:
        for run in spans(start, self.row_count if stop is None else stop, self._band_rows):
            yield self.read_rows(*run)
