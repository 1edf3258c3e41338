"""Rounding a band on the GPU, to the bytes that the CPU gives."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from weighbridge.ir.dtypes import CONFIG_NAMES, ceil_div, round_up, to_float
from weighbridge.ir.tensor import spans
from weighbridge.kernels.encode import SCALE_RANGE, largest_level, search_factors, search_trials
from weighbridge.kernels.gpu.bands import MOST_COLUMNS
from weighbridge.kernels.gpu.device import Gpu, Work
from weighbridge.kernels.gpu.streams import Buffer, Stream
from weighbridge.kernels.quantize import RoundedRows, Rounder, Rounding
from weighbridge.kernels.triton.numbers import DtypeName
from weighbridge.kernels.triton.rounding import Grid, codes_program, scales_program

_BAND_WEIGHTS = 1 << 25
# A search has a thread for each cell. Without one, the threads share the columns of a few cells.
_SEARCHING, _SCANNING = {"block": 128, "lanes": 8}, {"block": 4, "lanes": 256}
_RUNS = 128


def rounds_on_gpu(rounding: Rounding) -> bool:
    scheme, element = rounding.scheme, rounding.scheme.element
    is_minifloat = element.kind == "float" and element.exponent_bits > 0 and not scheme.centered
    return (
        (element.kind == "int" or is_minifloat)
        and rounding.source.dtype in CONFIG_NAMES
        and rounding.transform is None
        and rounding.rival is None
        and scheme.cell_columns % 8 == 0
        and (scheme.cell_rows <= 1 or len(search_factors(scheme)) == 1)
        and rounding.shape[1] * max(scheme.cell_rows, 1) <= MOST_COLUMNS
    )


@dataclass(frozen=True, slots=True)
class RounderOnGpu(Rounder):
    gpu: Gpu

    def bands(self, start: int, stop: int, bits: int, measure: bool = False) -> Iterator[RoundedRows]:
        rounding, height = self.rounding, self.rounding.scheme.cell_rows or 1
        is_served = rounds_on_gpu(rounding) and not (measure or start % height)
        self.gpu.record(Work.ROUNDING, rounding.name, is_served)
        if not is_served:
            yield from Rounder.bands(self, start, stop, bits, measure)
            return
        for first, last in spans(start, stop, round_up(_BAND_WEIGHTS // rounding.shape[1], height)):
            with self.gpu.stream() as stream:
                band = _round(stream, self, first, last, bits)
            yield band


def _round(stream: Stream, rounder: Rounder, start: int, stop: int, bits: int) -> RoundedRows:
    rounding, scheme, element = rounder.rounding, rounder.rounding.scheme, rounder.rounding.scheme.element
    rows, columns, multiplier = stop - start, rounding.shape[1], float(np.float32(rounder.multiplier))
    height, width = scheme.cell_rows or rounding.shape[0], min(scheme.cell_columns or columns, columns)
    grid = scheme.grid(rows, columns)
    geometry = (rows, columns, height, width, grid[1])
    form = Grid(
        DtypeName(rounding.source.dtype),
        element.kind == "int",
        element.bits,
        element.exponent_bits,
        element.mantissa_bits,
        largest_level(element),
        DtypeName(scheme.scale_dtype),
        bool(scheme.zero),
        scheme.is_affine,
    )
    source, not_finite = stream.upload_rows(rounding.source, start, stop), stream.zeros("I32", 1)
    dtypes = {"scales": scheme.scale_dtype}
    dtypes |= {"zeros": "U8"} if scheme.zero else {}
    dtypes |= {"centers": scheme.scale_dtype} if scheme.is_affine else {}
    cells: dict[str, Buffer] = {
        part: stream.upload(getattr(rounder.shared, part).reshape(grid), dtype)
        if rounder.shared
        else stream.empty(dtype, *grid)
        for part, dtype in dtypes.items()
    }
    pointers = [cells.get(part, not_finite) for part in ("scales", "zeros", "centers")]
    if not rounder.shared:
        trials = search_trials(scheme, rounder.multiplier, None)[: None if rounder.search else 1]
        tiling = _SEARCHING if len(trials) > 1 or width < 128 else _SCANNING
        stream.run(
            scales_program,
            ceil_div(grid[0] * grid[1], tiling["block"]),
            source,
            stream.upload(trials, "F32"),
            *pointers,
            *geometry,
            grid[0] * grid[1],
            len(trials),
            multiplier,
            *SCALE_RANGE[scheme.scale_dtype],
            form=form,
            **tiling,
        )
    packed = stream.empty("U8", rows, ceil_div(columns * bits, 8))
    stream.run(
        codes_program,
        ceil_div(rows * ceil_div(columns, 8), _RUNS),
        source,
        *pointers,
        packed,
        not_finite,
        *geometry,
        multiplier,
        form=form,
        field_bits=bits,
        block=_RUNS,
    )
    failed, codes, *parts = stream.download(not_finite, packed, *cells.values())
    if failed[0]:
        raise rounding.not_finite()
    # The caller may keep these until the matrix is done, which pinned memory is too dear for.
    kept = {name: part.copy() for name, part in zip(cells, parts, strict=True)}
    scales = kept["scales"]
    top = scales.view(f"u{scales.itemsize}").max(keepdims=True).view(scales.dtype)
    saturated = to_float(top, scheme.scale_dtype).item() == SCALE_RANGE[scheme.scale_dtype][1]
    return RoundedRows(
        start, codes, start // height, scales, kept.get("zeros"), kept.get("centers"), saturated
    )
