"""`kernels.screening` on the GPU. It adds in another order, so the last digits of its sums differ."""

import numpy as np

from weighbridge.ir.dtypes import CONFIG_NAMES
from weighbridge.ir.tensor import Tensor, spans
from weighbridge.ir.weight import Weight
from weighbridge.kernels.dense import converted
from weighbridge.kernels.encode import largest_level
from weighbridge.kernels.gpu.bands import BLOCK, MOST_COLUMNS, upload_band
from weighbridge.kernels.gpu.device import Gpu, Work
from weighbridge.kernels.screening import MOST_ERROR, SLACK, RowSums, can_screen, rounding_shares, screen
from weighbridge.kernels.triton.bands import screen_program

_BAND_WEIGHTS = 1 << 24
_FEWEST_LANES = 16


def screen_on_gpu(gpu: Gpu, weight: Weight, original: Tensor, stop: int) -> RowSums:
    scheme, columns = weight.scheme, weight.shape[1]
    if not (can_screen(weight) and original.shape == weight.shape and stop <= weight.shape[0]):
        raise ValueError(f"{weight.name} cannot be screened against {original.describe()}")
    if columns > MOST_COLUMNS:
        gpu.record(Work.COMPARING, weight.name, False)
        return screen(weight, original, stop)
    original = original if original.dtype in CONFIG_NAMES else converted(original, "F32")
    lanes = min(max(1 << ((scheme.cell_columns or columns) - 1).bit_length(), _FEWEST_LANES), BLOCK)
    sums = np.empty((len(RowSums._fields), stop), np.float32)
    for first, last in spans(0, stop, max(_BAND_WEIGHTS // columns // 8 * 8, 1)):
        with gpu.stream() as stream:
            arguments, form = upload_band(stream, weight, first, last)
            found = stream.empty("F32", last - first, len(sums))
            stream.run(
                screen_program,
                last - first,
                *arguments,
                stream.upload_rows(original, first, last),
                found,
                *map(float, (largest_level(scheme.element), SLACK, MOST_ERROR, *rounding_shares(scheme))),
                form=form,
                dtype=original.dtype,
                block=BLOCK // lanes,
                lanes=lanes,
            )
            sums[:, first:last] = stream.download(found)[0].T
    return RowSums(*sums)
