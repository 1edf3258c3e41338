"""Reading a tensor from one end to the other, for a scan that keeps nothing."""

from collections.abc import Iterator

from weighbridge.ir.dtypes import Array
from weighbridge.ir.tensor import RUN_BYTES, Tensor
from weighbridge.storage.containers.stored import StoredTensor


def runs_of(tensor: Tensor, start: int = 0, stop: int | None = None) -> Iterator[Array]:
    """The bytes of some rows, in runs of whole elements."""
    stop, row_bytes = tensor.row_count if stop is None else stop, tensor.row_bytes
    if not isinstance(tensor, StoredTensor):
        return tensor.tiles(start, stop)
    if (stop - start) * row_bytes <= RUN_BYTES:
        return iter([tensor.read_bytes(start * row_bytes, stop * row_bytes)])
    return tensor.view("U8", (tensor.nbytes,)).runs(start * row_bytes, stop * row_bytes, RUN_BYTES)
