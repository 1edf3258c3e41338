"""A record's codes: one flat stream of 3-bit fields, in which a row need not begin on a byte."""

from collections.abc import Iterable
from functools import partial
from itertools import islice

import numpy as np

from weighbridge.ir.dtypes import Array, ceil_div, to_float
from weighbridge.ir.tensor import Computed, Tensor
from weighbridge.ir.weight import Codes, Packing, Weight
from weighbridge.kernels.codes import as_stream, read_stream
from weighbridge.kernels.fields import pack_fields, unpack_fields

BITS = 3
_SAMPLED_RECORDS = 16
_SAMPLED_BLOCKS = 256
# With fewer blocks, chance alone could make another order fit twice as well.
_LEAST_BLOCKS = 24
_CLEARLY_BETTER = 2.0
_REVERSED_BYTES = np.packbits(np.unpackbits(np.arange(256, dtype=np.uint8), bitorder="little"))
_REVERSED_CODES = np.array([0, 4, 2, 6, 1, 5, 3, 7])


def stream_bytes(count: int) -> int:
    return ceil_div(count * BITS, 8)


def read_codes(flat: Tensor, rows: int, columns: int) -> Codes:
    width = stream_bytes(columns)
    if columns % 8 == 0 or rows == 1:
        return Codes(flat.reshape(rows, width), Packing.STREAM, BITS, rows, columns)

    def produce(start: int, stop: int) -> Array:
        first = start - start % 8
        run = flat.read_rows(stream_bytes(first * columns), stream_bytes(stop * columns))
        fields = unpack_fields(run[None], BITS, (stop - first) * columns).reshape(-1, columns)
        return pack_fields(fields[start - first :], BITS, width)

    return Codes(Computed("U8", (rows, width), produce), Packing.STREAM, BITS, rows, columns)


def write_codes(codes: Codes) -> Tensor:
    size = stream_bytes(codes.rows * codes.columns)
    if codes.columns % 8 == 0:
        return as_stream(codes, "U8", codes.stream_bytes).reshape(size)
    return Computed("U8", (size,), partial(_joined_bytes, codes))


def better_bit_order(weights: Iterable[Weight]) -> str | None:
    """Another order of the bits that clearly fits the data better than lowest first, if there is one.

    Upstream's packer centres each block, so under the right order its levels average to nearly zero.
    Other packers need not, so that order must also do clearly better than chance.
    """
    samples = list(islice(filter(None, map(_block_levels, weights)), _SAMPLED_RECORDS))
    if sum(len(sample[None]) for sample in samples) < _LEAST_BLOCKS:
        return None
    blocks = {order: np.concatenate([sample[order] for sample in samples]) for order in samples[0]}
    spread = {order: float(np.sqrt(np.mean(levels.mean(1) ** 2))) for order, levels in blocks.items()}
    best = min(spread, key=spread.__getitem__)
    by_chance = float(np.sqrt(blocks[best].var(1).mean() / blocks[best].shape[1]))
    return best if spread[best] * _CLEARLY_BETTER < min(spread[None], by_chance) else None


def _block_levels(weight: Weight) -> dict[str | None, Array] | None:
    """The levels of some blocks under each order; None is the order that Weighbridge reads."""
    assert weight.codebook is not None and weight.centers is not None
    block, levels = weight.scheme.cell_columns, weight.codebook.read_floats(np.float64)
    whole_blocks = min(weight.shape[1] // block, _SAMPLED_BLOCKS)
    rows = (
        min(weight.shape[0], _SAMPLED_BLOCKS // max(whole_blocks, 1)) if weight.codes.columns % 8 == 0 else 1
    )
    centers, scales = (
        to_float(cells.read_rows(0, rows), cells.dtype)[:, :whole_blocks]
        for cells in (weight.centers, weight.scales)
    )
    # Integer codes that were moved into a package are not centred, and a constant block shows nothing.
    if not centers.any() or not np.isfinite(levels).all() or (levels == np.rint(levels)).all():
        return None
    varied = np.abs(scales) > 1e-3 * np.abs(scales).max()
    stream = read_stream(weight.codes, 0, rows)
    plain, mirrored = (
        unpack_fields(run, BITS, whole_blocks * block) for run in (stream, _REVERSED_BYTES[stream])
    )
    orders = {
        None: plain,
        "the highest bit first": _REVERSED_CODES[mirrored],
        "bytes filled from their highest bit": mirrored,
        "codes written from their highest bit": _REVERSED_CODES[plain],
    }
    return {order: levels[codes].reshape(rows, -1, block)[varied] for order, codes in orders.items()}


def _joined_bytes(codes: Codes, start: int, stop: int) -> Array:
    # Eight rows always end on a byte.
    run_bytes = codes.columns * BITS
    first, last = start // run_bytes, ceil_div(stop, run_bytes)
    fields = unpack_fields(read_stream(codes, 8 * first, min(8 * last, codes.rows)), BITS, codes.columns)
    joined = pack_fields(fields.reshape(1, -1), BITS, (last - first) * run_bytes)[0]
    return np.asarray(joined[start - first * run_bytes : stop - first * run_bytes])
