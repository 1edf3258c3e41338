"""Reading a tensor from one end to the other, for a scan that keeps nothing."""

import os
from collections.abc import Iterator

import numpy as np

from weighbridge.ir.dtypes import Array
from weighbridge.ir.tensor import TILE_BYTES, Tensor, spans
from weighbridge.storage.containers.stored import StoredTensor, open_for_reading, read_range
from weighbridge.storage.text import unreadable


def runs_of(tensor: Tensor, start: int = 0, stop: int | None = None) -> Iterator[Array]:
    """The bytes of some rows, in runs of whole elements. Each run is overwritten by the next."""
    stop = tensor.row_count if stop is None else stop
    if type(tensor) is not StoredTensor or (stop - start) * tensor.row_bytes <= TILE_BYTES:
        yield from tensor.tiles(start, stop)
        return
    begin, end = (tensor.offset + row * tensor.row_bytes for row in (start, stop))
    # The kernel reads ahead for an open file, and would forget to if each tile opened it anew.
    descriptor, buffer = open_for_reading(tensor.path), np.empty(TILE_BYTES, np.uint8)
    try:
        for first, last in spans(begin, end, TILE_BYTES):
            run = buffer[: last - first]
            is_whole = os.preadv(descriptor, [run.data], first) == len(run)
            yield run if is_whole else read_range(tensor.path, first, last - first)
    except OSError as error:
        raise unreadable(tensor.path, error) from error
    finally:
        os.close(descriptor)
