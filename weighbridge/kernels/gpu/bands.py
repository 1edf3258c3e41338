"""A band of a weight on the GPU as it is stored, and its dense rows."""

from collections.abc import Iterator

import numpy as np

from weighbridge.ir.dtypes import CONFIG_NAMES, Array, ceil_div, round_up, to_float
from weighbridge.ir.scheme import FP8, FP8_E5M2
from weighbridge.ir.tensor import Tensor, spans
from weighbridge.ir.weight import Packing, Weight
from weighbridge.kernels.codes import read_stream
from weighbridge.kernels.decode import Decoded, read_group_index
from weighbridge.kernels.gpu.device import Gpu, Work
from weighbridge.kernels.gpu.streams import Buffer, Stream
from weighbridge.kernels.triton.bands import Storage, decode_program
from weighbridge.kernels.triton.numbers import WIDENED, DtypeName

BLOCK = 1024
# Programs index a band with 32 bits.
MOST_COLUMNS = 1 << 22
_DECODED_WEIGHTS = 1 << 22
_FIRST_NAN = {FP8: 0x7F, FP8_E5M2: 0x7C}


def upload_band(stream: Stream, weight: Weight, start: int, stop: int) -> tuple[list[Buffer | int], Storage]:
    """The arguments with which the programs of `triton/bands.py` begin. Codes stand in for absent parts."""
    scheme, element, (rows, columns) = weight.scheme, weight.scheme.element, weight.shape
    if weight.codes.packing is Packing.STREAM:
        stored = weight.codes.tensor
        codes = stream.upload_rows(stored.view("U8", (rows, stored.row_bytes)), start, stop)
    else:
        codes = stream.upload(read_stream(weight.codes, start, stop), "U8")
    height = scheme.cell_rows or rows
    cells = [
        part and _upload_cells(stream, part, start // height, ceil_div(stop, height))
        for part in (weight.scales, weight.zeros, weight.centers)
    ]
    use, factors = "none", codes
    if (factor := weight.global_scale) is not None:
        values = np.broadcast_to(factor.values.read_floats(), rows)[start:stop]
        use = "divides" if factor.divides else "multiplies"
        if factor.applied_last or weight.centers is not None:
            use, values = "last", 1 / values if factor.divides else values
        factors = stream.upload(values, "F32")
    codebook = codes if weight.codebook is None else stream.upload(weight.codebook.read_floats(), "F32")
    scale, zero, center = (DtypeName(part.dtype if part else "") for part in cells)
    numbers = (element.kind, element.bits, element.exponent_bits, element.mantissa_bits)
    sizes = [codes.shape[1], columns, start % height, height, scheme.cell_columns or columns]
    return (
        [codes, *(part or codes for part in cells), factors, codebook, *sizes, weight.scales.shape[1]],
        Storage(*numbers, _FIRST_NAN.get(element, 0), scale, zero, center, use),
    )


def _upload_cells(stream: Stream, cells: Tensor, start: int, stop: int) -> Buffer:
    if cells.dtype in WIDENED:
        return stream.upload_rows(cells, start, stop)
    return stream.upload(to_float(cells.read_rows(start, stop), cells.dtype), "F32")


def decode_rows(stream: Stream, weight: Weight, start: int, stop: int, dtype: str) -> Array | None:
    """None if a value is not finite: a GPU gives NaN other bits than a CPU does."""
    arguments, form = upload_band(stream, weight, start, stop)
    index, columns = read_group_index(weight), weight.shape[1]
    target, not_finite = stream.empty(dtype, stop - start, columns), stream.zeros("I32", 1)
    stream.run(
        decode_program,
        (stop - start) * ceil_div(columns, BLOCK),
        *arguments,
        not_finite if index is None else stream.upload(index.astype(np.int32), "I32"),
        target,
        not_finite,
        form=form,
        indexed=index is not None,
        dtype=dtype,
        block=BLOCK,
    )
    values, failed = stream.download(target, not_finite)
    return None if failed[0] else values


def decodes_on_gpu(weight: Weight, dtype: str) -> bool:
    """Transforms and residuals are matrix products, whose last bits depend on the order of their sums."""
    return weight.is_plain and dtype in CONFIG_NAMES and weight.shape[1] <= MOST_COLUMNS


class DecodedOnGpu(Tensor):
    """`Decoded`, bit for bit."""

    __slots__ = ("_gpu", "_on_cpu")

    def __init__(self, on_cpu: Decoded, gpu: Gpu) -> None:
        super().__init__(on_cpu.dtype, on_cpu.shape)
        self._on_cpu, self._gpu = on_cpu, gpu

    def read_rows(self, start: int, stop: int) -> Array:
        return np.concatenate([tile.copy() for tile in self.tiles(start, stop)])

    def tiles(self, start: int = 0, stop: int | None = None) -> Iterator[Array]:
        weight, gpu = self._on_cpu.weight, self._gpu
        step = round_up(_DECODED_WEIGHTS // self.shape[1] - 7, 8)
        for first, last in spans(start, self.shape[0] if stop is None else stop, step):
            values = None
            if decodes_on_gpu(weight, self.dtype):
                with gpu.stream() as stream:
                    values = decode_rows(stream, weight, first, last, self.dtype)
            gpu.record(Work.DEQUANTIZING, weight.name, values is not None)
            yield from self._on_cpu.tiles(first, last) if values is None else (values,)
