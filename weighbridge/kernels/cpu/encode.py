"""The kernel that takes dense rows to scales and packed codes. `kernels.encode` states its arithmetic."""

from functools import cache

import numpy as np

from weighbridge.ir.dtypes import Array
from weighbridge.kernels.cpu.candidates import (
    CANDIDATE,
    CENTER,
    CODEBOOK,
    ERROR,
    FLOAT,
    INTEGER,
    INVERSE,
    STEP,
    STORED,
    ZERO,
    Settings,
    choose,
    propose,
    to_codes,
)
from weighbridge.kernels.cpu.jit import Kernel, helper, kernel
from weighbridge.kernels.cpu.lanes import (
    larger,
    narrow,
)
from weighbridge.kernels.cpu.simd import (
    Vector,
    address_of,
    bits_of,
    lane,
    load_at,
    select,
    store_floats,
    store_unsigned,
    store_words,
    to_words,
)
from weighbridge.kernels.cpu.strips import (
    LANES,
    SPARE_COLUMNS,
    VECTOR,
    ahead_of,
    aligned,
    load_floats,
    load_strip,
    load_words,
    transpose_block,
    words,
)


@kernel()
def block_extremes(patterns: Array, height: int, width: int, extremes: Array) -> None:
    """The bits of each block's lowest and highest float, zero included, from signed integers of their size.

    Floats of one sign have the order of their bits, in which infinity and NaN come last.
    """
    rows, columns = patterns.shape
    narrowed = patterns.dtype.type
    sign = narrowed(np.iinfo(patterns.dtype).min)
    for block in range(extremes.shape[0]):
        extremes[block] = 0
        for row in range(block * height, min((block + 1) * height, rows)):
            for cell in range(extremes.shape[1]):
                below, above = extremes[block, cell, 0], extremes[block, cell, 1]
                for column in range(np.uint64(cell * width), np.uint64(min((cell + 1) * width, columns))):
                    pattern = patterns[row, column]
                    below, above = max(below, narrowed(pattern ^ sign)), max(above, pattern)
                extremes[block, cell, 0], extremes[block, cell, 1] = below, above
        for cell in range(extremes.shape[1]):
            extremes[block, cell, 0] ^= sign


@helper
def _pack(strip: int, count: int, bits: int) -> None:
    """Replaces each 32 codes by `bits` words, from the start of the strip on."""
    writing = strip
    for first in range(0, count, 32):
        word, filled = words(0), 0
        for column in range(32):
            code = load_words(strip + (first + column) * VECTOR)
            word, filled = word | (code << filled), filled + bits
            if filled >= 32:
                store_words(writing, word)
                filled, writing = filled - 32, writing + VECTOR
                word = code >> (bits - filled) if filled else words(0)


@helper
def _scatter(address: int, stride: int, size: int, values: Vector) -> None:
    """One number of `size` bytes into each of sixteen rows."""
    if size == 1:
        for row in range(LANES):
            store_unsigned(address + row * stride, 1, lane(values, row))
    elif size == 2:
        for row in range(LANES):
            store_unsigned(address + row * stride, 2, lane(values, row))
    elif size == 4:
        for row in range(LANES):
            store_unsigned(address + row * stride, 4, lane(values, row))


@cache
def encode_kernel(element_kind: str, centered: bool) -> Kernel:
    """Returns the bits of the largest magnitude, and of the largest scale, if there are trials.

    `source` holds the bytes of at least sixteen rows. A cell's candidates are its entry in `given`, if
    that is not empty, and one for each of `trials`. `given` is [scale bits, step, zero, center] by [row of
    cells, cell]. A trial is a gain and a factor. `levels` is a codebook and its borders. The outputs are
    bytes by row, and those without columns are left out. Whole vectors are written to `stream`.
    """
    kind = {"int": INTEGER, "float": FLOAT, "codebook": CODEBOOK}[element_kind]

    @kernel(element_kind, centered)
    def encode(
        source: Array,
        settings: Settings,
        given: Array,
        trials: Array,
        levels: Array,
        stream: Array,
        scales: Array,
        zeros: Array,
        centers: Array,
        errors: Array,
    ) -> tuple[int, int]:
        columns, width, run, bits = settings.columns, settings.width, settings.run, settings.bits
        cells, codebook = (columns + width - 1) // width, address_of(levels)
        scale_size, rivals = scales.shape[1] // cells, min(given.shape[1], 1)
        candidates = rivals + len(trials)
        table_size, cells_of_run = candidates * CANDIDATE, (run + width - 1) // width
        buffer = np.zeros((run + SPARE_COLUMNS + 2) * VECTOR + cells_of_run * table_size, np.uint8)
        picks = aligned(buffer)
        tables = picks + VECTOR
        strip = tables + cells_of_run * table_size
        peak, top_scale = words(0), words(0)
        for group in range(0, len(source), LANES):
            # A few rows at the end are filled up with earlier ones.
            top = min(group, len(source) - LANES)
            rows = address_of(source) + top * source.shape[1]
            for row in range(LANES * rivals):
                given_row = min((top + row) // settings.height, given.shape[1] - 1)
                store_unsigned(picks + 4 * row, 4, given_row * given.shape[2])
            for left in range(0, columns, run):
                length, first = min(run, columns - left), left // width
                present = (length + width - 1) // width
                load_strip(rows, source.shape[1], settings.source_kind, left, length, strip)
                ahead, pace = ahead_of(rows, source.shape[1], settings.source_kind, left)
                # Each step goes over all cells of the run, so that the CPU overlaps their divisions.
                for index in range(present * rivals):
                    table, at = tables + index * table_size, 4 * min(first + index, given.shape[2] - 1)
                    for part in range(4):
                        entries = load_at(address_of(given) + part * given.strides[0] + at, load_words(picks))
                        store_floats(table + part * VECTOR, entries)
                    step = load_floats(table + STEP)
                    store_floats(table + INVERSE, select(step == 0.0, 0.0, 1.0 / step))
                for index in range(present if len(trials) else 0):
                    cell, count = strip + index * width * VECTOR, min(width, length - index * width)
                    table = tables + index * table_size + rivals * CANDIDATE
                    peak = larger(
                        propose(cell, count, table, trials, codebook, kind, centered, settings), peak
                    )
                for index in range(present if candidates > 1 or errors.shape[1] else 0):
                    cell, count = strip + index * width * VECTOR, min(width, length - index * width)
                    choose(
                        cell,
                        count,
                        tables + index * table_size,
                        candidates,
                        ahead + pace * index * width,
                        pace,
                        codebook,
                        kind,
                        centered,
                        settings,
                    )
                for index in range(present):
                    table, place = tables + index * table_size, top * cells + first + index
                    stored = load_words(table + STORED)
                    top_scale = larger(stored, top_scale)
                    _scatter(address_of(scales) + place * scale_size, scales.shape[1], scale_size, stored)
                    if zeros.shape[1]:
                        _scatter(address_of(zeros) + place, cells, 1, to_words(load_floats(table + ZERO)))
                    if centered:
                        center = load_floats(table + CENTER)
                        stored = bits_of(center) if scale_size == 4 else narrow(center, settings.scale_kind)
                        _scatter(
                            address_of(centers) + place * scale_size, scales.shape[1], scale_size, stored
                        )
                    if errors.shape[1]:
                        _scatter(address_of(errors) + 4 * place, 4 * cells, 4, load_words(table + ERROR))
                if not bits:
                    continue
                for index in range(present):
                    cell, count = strip + index * width * VECTOR, min(width, length - index * width)
                    to_codes(
                        cell,
                        count,
                        tables + index * table_size,
                        ahead + pace * index * width,
                        pace,
                        codebook,
                        kind,
                        centered,
                        settings,
                    )
                for column in range(length, (length + 31) & -32):
                    store_words(strip + column * VECTOR, words(0))
                # As constants, the usual widths unroll.
                if bits == 4:
                    _pack(strip, length, 4)
                elif bits == 8:
                    _pack(strip, length, 8)
                else:
                    _pack(strip, length, bits)
                target = address_of(stream) + top * stream.shape[1] + left * bits // 8
                for word in range(0, (length * bits + 31) // 32, LANES):
                    transpose_block(strip + word * VECTOR, VECTOR, target + 4 * word, stream.shape[1])
        buffer[0] = 0  # keeps the buffer alive while it is read by address
        largest_magnitude = largest_scale = 0
        for row in range(LANES):
            largest_magnitude = max(largest_magnitude, lane(peak, row))
            largest_scale = max(largest_scale, lane(top_scale, row))
        return largest_magnitude, largest_scale

    return encode
