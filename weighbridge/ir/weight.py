"""A quantized matrix: packed codes, and what turns them into numbers."""

from dataclasses import dataclass, replace
from enum import Enum
from typing import Literal

import numpy as np

from weighbridge.ir.dtypes import Array, ceil_div, round_to, round_up
from weighbridge.ir.findings import CheckpointError, damaged
from weighbridge.ir.scheme import Scheme, affine
from weighbridge.ir.tensor import InMemory, Tensor, constant
from weighbridge.ir.transform import Transform

Transposed = Literal["conv1d", "embedding"] | None


class Packing(Enum):
    """Where code (n, k) of b bits lies in a stored matrix. Bits count from the lowest."""

    STREAM = "row n is one bit stream, with the code at bit k*b"
    PADDED_WORDS = "row n holds 32 // b codes in each 32-bit word"
    SIGNED_BYTES = "element (n, k) is the code minus 2**(b-1), as int8"
    COLUMN_STREAM = "column n of a matrix of 32-bit words is one bit stream"
    INTERLEAVED = "word (k, n // 8) holds eight nibbles, for n % 8 = 0, 2, 4, 6, 1, 3, 5, 7"


@dataclass(frozen=True, slots=True)
class Codes:
    tensor: Tensor
    packing: Packing
    bits: int
    rows: int
    columns: int

    def __post_init__(self) -> None:
        # Native kernels trust these sizes, so a mismatch must never get past this point.
        if not 1 <= self.bits <= 8 or min(self.rows, self.columns) < 1 or not self._fits():
            raise ValueError(
                f"{self.tensor.describe()} does not hold {self.rows} x {self.columns} codes "
                f"of {self.bits} bits as {self.packing.name}"
            )

    @property
    def stream_bytes(self) -> int:
        """The length of a row as a bit stream."""
        return ceil_div(self.columns * self.bits, 8)

    def _fits(self) -> bool:
        if len(self.tensor.shape) != 2:
            return False
        height, width = self.tensor.shape[0], self.tensor.row_bytes
        match self.packing:
            case Packing.STREAM:
                return height == self.rows and width >= self.stream_bytes
            case Packing.PADDED_WORDS:
                return (height, width) == (self.rows, 4 * ceil_div(self.columns, 32 // self.bits))
            case Packing.SIGNED_BYTES:
                return (height, width) == (self.rows, self.columns)
            case Packing.COLUMN_STREAM:
                return (height, width) == (ceil_div(self.stream_bytes, 4), 4 * self.rows)
            case Packing.INTERLEAVED:
                return (
                    self.bits == 4 and self.rows % 8 == 0 and (height, 2 * width) == (self.columns, self.rows)
                )


@dataclass(frozen=True, slots=True)
class Factor:
    """A one-dimensional tensor of scales, stored as multipliers or as divisors."""

    values: Tensor
    divides: bool = False
    # The number that this one is the rounded reciprocal of. Inverting twice can move the last bit.
    original: float | None = None
    # Humming multiplies by its second scale last; the other libraries fold it into the first.
    applied_last: bool = False

    @staticmethod
    def of(value: float, divides: bool = False) -> "Factor":
        return Factor(InMemory("F32", [value]), divides)

    def multipliers(self) -> Array:
        values = self.values.read_floats(np.float64)
        with np.errstate(divide="ignore"):
            return 1 / values if self.divides else values

    @property
    def inverts_exactly(self) -> bool:
        """Whether the stored number alone gives `original` back, or no finite one can be recorded."""
        inverse = float(replace(self, original=None).oriented(not self.divides).values.read_floats()[0])
        return inverse == self.original or not np.isfinite([inverse, self.original or 0]).all()

    def oriented(self, divides: bool) -> "Factor":
        """The nearest factor that is stored the given way round."""
        if divides == self.divides:
            return self
        stored = self.values.read_floats(np.float64)
        if self.original is not None:
            inverse = np.array([self.original])
        else:
            with np.errstate(divide="ignore"):
                inverse = round_to(1 / stored, "F32")
        original = float(stored[0]) if stored.size == 1 else None
        return Factor(InMemory("F32", inverse), divides, original)


@dataclass(frozen=True, slots=True)
class StaticScale:
    """The calibrated part of an activation quantizer."""

    scale: Factor
    zero: Tensor | None = None
    # True where no calibration stands behind the value.
    assumed: bool = False


@dataclass(frozen=True, slots=True)
class Weight:
    """For row n, column k and the scale cell c that holds them:

        Q[n,k] = ((level[code[n,k]] - zero[c]) * scale[c] + center[c]) * global
        W      = T_out . Q . T_in + A . B

    Integers without `zeros` use the midpoint. `codes` may be wider than W; the excess is cut after T_in.
    `scales`, `zeros` and `centers` have the shape of `scheme.grid`.
    """

    name: str
    shape: tuple[int, int]
    scheme: Scheme
    codes: Codes
    scales: Tensor
    zeros: Tensor | None = None
    centers: Tensor | None = None
    codebook: Tensor | None = None
    global_scale: Factor | None = None
    group_index: Tensor | None = None
    input_transform: Transform | None = None
    output_transform: Transform | None = None
    residual: tuple[Tensor, Tensor] | None = None
    input_scale: StaticScale | None = None
    output_scale: StaticScale | None = None
    # Double quantization: once the codes were chosen, each scale's distance from this number was rounded.
    scale_offset: float | None = None
    # Set if the model's own tensor is the transpose of W, to the kind of layer that it is.
    transposed: Transposed = None
    # Whether the codes were chosen several at a time from a table of vectors, and so are not the nearest.
    vector_coded: bool = False

    @property
    def dense_shape(self) -> tuple[int, int]:
        return (self.shape[1], self.shape[0]) if self.transposed else self.shape

    def __post_init__(self) -> None:
        scheme, (rows, columns) = self.scheme, self.shape
        grid = scheme.grid(rows, self.codes.columns)
        sound = (
            (self.codes.rows, self.codes.bits) == (rows, scheme.element.bits)
            and self.codes.columns >= self.used_columns
            and (self.scales.shape, self.scales.dtype) == (grid, scheme.scale_dtype)
            and _shape(self.zeros) == (grid if scheme.zero else None)
            and _shape(self.centers) == (grid if scheme.centered else None)
            and (scheme.zero == "int" or not scheme.is_affine)
            and _shape(self.codebook)
            == ((1 << scheme.element.bits,) if scheme.element.kind == "codebook" else None)
            and _shape(self.group_index) == ((columns,) if scheme.reordered else None)
            and _shape(self.global_scale.values if self.global_scale else None)
            == {None: None, "tensor": (1,), "row": (rows,)}[scheme.global_scale]
            and scheme.input_transform == (self.input_transform.kind if self.input_transform else None)
            and scheme.output_transform == (self.output_transform.kind if self.output_transform else None)
            and scheme.residual_rank == (self.residual[0].shape[1] if self.residual else 0)
        )
        if not sound:
            raise ValueError(f"{self.name}: the tensors do not fit the scheme {scheme}")

    @property
    def used_columns(self) -> int:
        """How many stored columns reach W: a last, partial block of T_in needs all its inputs."""
        return round_up(self.shape[1], self.input_transform.size if self.input_transform else 1)

    @property
    def size(self) -> int:
        return self.shape[0] * self.shape[1]

    @property
    def is_plain(self) -> bool:
        """Whether W is Q itself."""
        return not (self.input_transform or self.output_transform or self.residual)


def affine_weight(name: str, codes: Codes, width: int, scales: Tensor, centers: Tensor) -> Weight:
    """`code * scale + center`, in groups of `width` columns."""
    scheme, zeros = affine(codes.bits, width, scales.dtype), constant("U8", scales.shape, 0)
    return Weight(name, (codes.rows, codes.columns), scheme, codes, scales, zeros, centers)


def code_out_of_range(codes: Codes) -> CheckpointError:
    return damaged(
        "code-out-of-range",
        f"an int8 weight holds values outside the {codes.bits} bits that the config declares",
        file=codes.tensor.file,
        fix="Correct num_bits in the config, or quantize again.",
    )


def _shape(tensor: Tensor | None) -> tuple[int, ...] | None:
    return None if tensor is None else tensor.shape
