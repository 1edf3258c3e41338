"""One tensor that holds the same matrices of every expert of a layer."""

from collections.abc import Sequence
from dataclasses import dataclass

from weighbridge.ir.rearranged import Concatenated, every_nth_row, interleaved, transposed
from weighbridge.ir.tensor import Tensor


@dataclass(frozen=True, slots=True)
class Stack:
    """`[experts, outputs, inputs]`, where the outputs are those of each member, one after the other.

    `name` and `bias` are relative to the block that holds the experts, such as `model.layers.0.mlp`.
    Split, member m of expert e is the module `<block>.experts.<e>.<m>`.
    """

    name: str
    members: tuple[str, ...]
    # Stored as `[experts, inputs, outputs]`.
    transposed: bool = False
    # The members' outputs alternate.
    interleaved: bool = False
    bias: str | None = None

    @property
    def module(self) -> str:
        return self.name.removesuffix(".weight")

    def expert(self, stacked: Tensor, index: int) -> Tensor:
        """One expert's share of a stack or of its bias, with the outputs along the first axis."""
        own = stacked.slice_rows(index, index + 1).reshape(*stacked.shape[1:])
        return transposed(own) if self.transposed and len(own.shape) == 2 else own

    def member(self, fused: Tensor, index: int) -> Tensor:
        """The rows that belong to one member."""
        count = len(self.members)
        if count == 1:
            return fused
        if self.interleaved:
            return every_nth_row(fused, index, count)
        height = fused.row_count // count
        return fused.slice_rows(index * height, (index + 1) * height)

    def join(self, experts: Sequence[Sequence[Tensor]]) -> Tensor:
        """The stack, or its bias, from each expert's members. All must have one shape and dtype."""
        parts = [self._fuse(members) for members in experts]
        return Concatenated((len(parts), *parts[0].shape), parts)

    def _fuse(self, members: Sequence[Tensor]) -> Tensor:
        if self.interleaved:
            fused = interleaved(members)
        else:
            fused = Concatenated((len(members) * members[0].row_count, *members[0].shape[1:]), members)
        return transposed(fused) if self.transposed and len(fused.shape) == 2 else fused
