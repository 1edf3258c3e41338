"""A weight's codes and scales as lazy tensors, which round the source's rows when they are read."""

import math
import threading
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from weighbridge.ir.dtypes import NUMPY, Array, as_bytes, ceil_div, round_to, round_up, to_float
from weighbridge.ir.findings import CheckpointError, RefusedError
from weighbridge.ir.tensor import RUN_BYTES, Tensor, spans
from weighbridge.ir.weight import Weight
from weighbridge.kernels.codes import recode, stream_runs
from weighbridge.kernels.encode import STRIP_ROWS
from weighbridge.kernels.quantize import RoundedRows, Rounder, fitted_global_scale
from weighbridge.kernels.scales import PowersOfTwo

_BAND_WEIGHTS = 2 * RUN_BYTES
_CELLS = ("scales", "zeros", "centers")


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
    # Of each band that this process has rounded.
    checksums: dict[int, int] = field(default_factory=dict)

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
            for name in _CELLS
            if (tensor := getattr(shell, name)) is not None
        }
        # Float16 lacks the smallest of them.
        if self.rounder.rounding.scheme.scale_dtype == "F8_E8M0" and self.scale_dtype != "F16":
            parts["scales"] = _Exponents(self, "scales", cells, shell.scales)
        codes = replace(shell.codes, tensor=_Part(self, "stream", self.height, shell.codes.tensor))
        return replace(shell, codes=codes, **parts)  # type: ignore[arg-type]

    def part(self, name: str, index: int) -> Array:
        if _kept.owner is not self:
            _kept.owner, _kept.cells, _kept.streams = self, {}, {}
        if index not in (_kept.streams if name == "stream" else _kept.cells):
            _kept.streams.clear()
            band = self._round(index)
            _kept.streams[index] = band.stream
            _kept.cells[index] = {name: getattr(band, name) for name in _CELLS}
            self.checksums[index] = _checksum([band.stream, *_kept.cells[index].values()])
        values = _kept.streams[index] if name == "stream" else _kept.cells[index][name]
        assert values is not None
        return values

    def gave(self, found: Weight, cells: list[Tensor]) -> bool:
        """Whether the codes of `found`, and these tensors of its cells, have the checksum of every band."""
        codes, height = found.codes, self.rounder.rounding.scheme.cell_rows or found.shape[0]
        streams = stream_runs(codes, 0, codes.rows, self.height)
        for index, (rows, stream) in enumerate(zip(spans(0, codes.rows, self.height), streams, strict=True)):
            parts = [part.read_rows(rows[0] // height, ceil_div(rows[1], height)) for part in cells]
            # Only after the reads, which wait for the writer.
            if _checksum([stream[:, : codes.stream_bytes], *parts]) != self.checksums.get(index):
                return False
        return True

    def _round(self, index: int) -> RoundedRows:
        return self.rows(index * self.height, min((index + 1) * self.height, self.rounder.rounding.shape[0]))

    def rows(self, start: int, stop: int) -> RoundedRows:
        rounding, order = self.rounder.rounding, self.column_order
        scheme, columns = rounding.scheme, rounding.shape[1]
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


def without_rounding_again(planned: Weight, found: Weight) -> Weight:
    """`planned` with the codes and cells of `found`, if those are the bytes that were rounded for it.

    Otherwise it stays as it is, and a comparison rounds it again and says what differs.
    """
    stream = planned.codes.tensor
    cells = {name: getattr(found, name) for name in _CELLS if getattr(planned, name) is not None}
    if not isinstance(stream, _Part) or _form(planned, cells) != _form(found, cells):
        return planned
    try:
        is_same = stream.bands.gave(found, list(cells.values()))
    except CheckpointError:  # the comparison reports it
        return planned
    return replace(planned, codes=found.codes, **cells) if is_same else planned


def _form(weight: Weight, cells: Iterable[str]) -> list[object]:
    parts, codes = (getattr(weight, name) for name in cells), weight.codes
    return [
        weight.shape,
        codes.bits,
        codes.rows,
        codes.columns,
        *(part and part.describe() for part in parts),
    ]


def _checksum(parts: Iterable[Array | None]) -> int:
    checksum = 0
    for part in parts:
        if part is not None:
            checksum = zlib.crc32(as_bytes(part).data, checksum)
    return checksum


class _Kept(threading.local):
    """Of the last matrix that this thread read: all its cells, and one band of its codes."""

    owner: Bands | None = None
    cells: dict[int, dict[str, Array | None]]
    streams: dict[int, Array]


_kept = _Kept()


class _Part(Tensor):
    __slots__ = ("_band_rows", "_name", "bands")

    def __init__(self, bands: Bands, name: str, band_rows: int, like: Tensor) -> None:
        super().__init__(like.dtype, like.shape)
        self.bands, self._name, self._band_rows = bands, name, band_rows

    def read_rows(self, start: int, stop: int) -> Array:
        height = self._band_rows
        runs = [
            self.bands.part(self._name, index)[max(start - index * height, 0) : stop - index * height]
            for index in range(start // height, ceil_div(stop, height))
        ]
        if len(runs) == 1:
            return runs[0]
        return np.concatenate(runs) if runs else np.empty((0, *self.shape[1:]), NUMPY[self.dtype])

    def pick_rows(self, rows: Sequence[int]) -> Array:
        """Rounds these rows and not their bands, if they share no cell with others."""
        if self.bands.rounder.rounding.scheme.cell_rows != 1:
            return super().pick_rows(rows)
        return np.concatenate([getattr(self.bands.rows(row, row + 1), self._name) for row in rows])

    def tiles(self, start: int = 0, stop: int | None = None) -> Iterator[Array]:
        for run in spans(start, self.row_count if stop is None else stop, self._band_rows):
            yield self.read_rows(*run)


class _Exponents(_Part, PowersOfTwo):
    __slots__ = ()
