"""The two orders of a head's rows: RoPE turns row i with row i + half the head, or with row i + 1."""

from collections.abc import Iterator, Sequence

import numpy as np

from weighbridge.ir.dtypes import Array, round_up
from weighbridge.ir.tensor import Tensor


def reorder_heads(rows: Array, head_rows: int, to_pairs: bool) -> Array:
    """Whole heads, from transformers' two halves to adjacent pairs, or back."""
    sides = (2, head_rows // 2) if to_pairs else (head_rows // 2, 2)
    return rows.reshape(-1, *sides, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)


class ReorderedHeads(Tensor):
    """Only whole rows move, so this serves packed blocks as well as values."""

    __slots__ = ("head_rows", "source", "to_pairs")

    def __init__(self, source: Tensor, head_rows: int, to_pairs: bool) -> None:
        super().__init__(source.dtype, source.shape)
        self.source, self.head_rows, self.to_pairs = source, head_rows, to_pairs

    @property
    def file(self) -> str | None:
        return self.source.file

    def read_rows(self, start: int, stop: int) -> Array:
        first = start - start % self.head_rows
        heads = self.source.read_rows(first, round_up(stop, self.head_rows))
        return reorder_heads(heads, self.head_rows, self.to_pairs)[start - first : stop - first]

    def runs(self, start: int, stop: int, step: int) -> Iterator[Array]:
        if any(row % self.head_rows for row in (start, stop, step)):
            return super().runs(start, stop, step)
        heads = self.source.runs(start, stop, step)
        return (reorder_heads(run, self.head_rows, self.to_pairs) for run in heads)

    def pick_rows(self, rows: Sequence[int]) -> Array:
        origins = reorder_heads(np.arange(self.row_count), self.head_rows, self.to_pairs)
        return self.source.pick_rows(origins[list(rows)].tolist())

    def tiles(self, start: int = 0, stop: int | None = None) -> Iterator[Array]:
        """In the source's own tiles, which may be much cheaper than other runs of its rows."""
        stop = self.row_count if stop is None else stop
        at, rest = start - start % self.head_rows, None
        for tile in self.source.tiles(at, round_up(stop, self.head_rows)):
            rows = np.concatenate([rest, tile]) if rest is not None and len(rest) else tile
            whole = len(rows) - len(rows) % self.head_rows
            if whole:
                heads = reorder_heads(rows[:whole], self.head_rows, self.to_pairs)
                yield heads[max(start - at, 0) : stop - at]
            at, rest = at + whole, rows[whole:]
