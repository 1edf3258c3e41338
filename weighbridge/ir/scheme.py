"""How a weight is quantized, apart from its values."""

import re
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Literal

from weighbridge.ir.dtypes import ceil_div
from weighbridge.ir.remembered import remembered

# As a cell's height or width: the cell spans the whole axis.
WHOLE = 0

ZeroKind = Literal["int", "float"]
GlobalKind = Literal["tensor", "row"]


class Fidelity(StrEnum):
    EXACT = "exact"
    ROUNDED = "rounded"
    LOSSY = "lossy"

    @property
    def rank(self) -> int:
        return _RANKS[self]

    @staticmethod
    def worst(*fidelities: "Fidelity") -> "Fidelity":
        return max(fidelities, key=_RANKS.__getitem__, default=Fidelity.EXACT)


_RANKS = {fidelity: rank for rank, fidelity in enumerate(Fidelity)}


@dataclass(frozen=True, slots=True)
class Element:
    """What a code stands for: an unsigned integer, a signed minifloat or an index into a codebook."""

    kind: Literal["int", "float", "codebook"]
    bits: int
    exponent_bits: int = 0

    @property
    def mantissa_bits(self) -> int:
        return self.bits - 1 - self.exponent_bits

    @property
    def midpoint(self) -> int:
        """The zero point of symmetric integers."""
        return 1 << (self.bits - 1)

    def __str__(self) -> str:
        if self.kind == "float":
            return f"fp{self.bits}e{self.exponent_bits}m{self.mantissa_bits}"
        return f"{self.kind}{self.bits}"


@remembered
def integer(bits: int) -> Element:
    return Element("int", bits)


FP4 = Element("float", 4, 2)
FP6 = Element("float", 6, 2)
FP8 = Element("float", 8, 4)
FP8_E5M2 = Element("float", 8, 5)
CODEBOOK3 = Element("codebook", 3)
CODEBOOK4 = Element("codebook", 4)


@dataclass(frozen=True, slots=True)
class Activations:
    """Quantization that a runtime applies to activations, or to the KV cache."""

    element: Element
    granularity: Literal["tensor", "token", "group", "channel", "head"]
    group_size: int = 0
    # Whether the checkpoint stores a scale. Group scales are computed at run time, on top of it.
    static: bool = False
    symmetric: bool = True
    scale_dtype: str | None = None
    # A group's scale is its largest magnitude over this number. None: the runtime's own rule.
    peak: float | None = None

    def __str__(self) -> str:
        cell = f"g{self.group_size}" if self.granularity == "group" else self.granularity
        parts = [str(self.element), cell, "static" if self.static else "dynamic"]
        return "-".join(parts if self.symmetric else [*parts, "asym"])


NVFP4_ACTIVATIONS = Activations(FP4, "group", 16, static=True, scale_dtype="F8_E4M3")
MXFP4_ACTIVATIONS = Activations(FP4, "group", 32, scale_dtype="F8_E8M0")
# WUSH and FP-Quant scale MXFP4 groups by another rule than the OCP one, under a global scale.
SCALED_MXFP4_ACTIVATIONS = Activations(FP4, "group", 32, static=True, scale_dtype="F8_E8M0", peak=4.0)
FP8_STATIC = Activations(FP8, "tensor", static=True)
FP8_DYNAMIC = Activations(FP8, "token")
INT8_DYNAMIC = Activations(integer(8), "token")


@dataclass(frozen=True, slots=True)
class TransformKind:
    """A block-diagonal transform, classified by its values.

    `hadamard` is Sylvester's matrix, `signs` any other matrix of +1 and -1 over the root of its size,
    `shared` any other single matrix, and `diagonal` one factor a column.
    """

    name: Literal["hadamard", "signs", "shared", "per-block", "diagonal", "rotor"]
    size: int
    # For a rotor: the seed and the angle scale that generate it.
    recipe: tuple[int, float] | None = None

    def __str__(self) -> str:
        return self.name if self.name in ("diagonal", "rotor") else f"{self.name}{self.size}"


@dataclass(frozen=True, slots=True)
class Scheme:
    """Everything that decides whether a format can hold a weight, except its shape."""

    element: Element
    cell_rows: int
    cell_columns: int
    scale_dtype: str
    zero: ZeroKind | None = None
    global_scale: GlobalKind | None = None
    centered: bool = False
    reordered: bool = False
    residual_rank: int = 0
    input_transform: TransformKind | None = None
    output_transform: TransformKind | None = None
    activations: Activations | None = None
    output_activations: Activations | None = None

    @property
    def granularity(self) -> Literal["tensor", "channel", "group", "block"]:
        if self.cell_rows == 1:
            return "channel" if self.cell_columns == WHOLE else "group"
        return "tensor" if self.cell_rows == self.cell_columns == WHOLE else "block"

    @property
    def is_affine(self) -> bool:
        """Whether a weight is `code * scale + center`: integers with centers, whose zero points are all 0."""
        return self.centered and self.element.kind == "int"

    @property
    def is_nvfp4(self) -> bool:
        return (self.element, self.cell_rows, self.cell_columns, self.scale_dtype) == (FP4, 1, 16, "F8_E4M3")

    @property
    def is_microscaled(self) -> bool:
        cells = (self.cell_rows, self.cell_columns, self.scale_dtype)
        return self.element.kind == "float" and cells == (1, 32, "F8_E8M0")

    def without_column_factors(self) -> "Scheme":
        """Layers that are run together may differ in this: AWQ folds the factors of some into a norm."""
        is_diagonal = self.input_transform is not None and self.input_transform.name == "diagonal"
        return replace(self, input_transform=None) if is_diagonal else self

    def grid(self, rows: int, columns: int) -> tuple[int, int]:
        """How many scale cells cover a matrix. Cells at the edges may be partial."""
        return cell_grid(rows, columns, self.cell_rows, self.cell_columns)

    @remembered
    def __str__(self) -> str:
        cells = {"group": f"g{self.cell_columns}", "block": f"b{self.cell_rows}x{self.cell_columns}"}
        if self.is_nvfp4 and self.global_scale:
            parts = ["nvfp4"]
        elif self.is_microscaled:
            parts = [f"mxfp{self.element.bits}"]
        else:
            parts = [str(self.element), cells.get(self.granularity, self.granularity)]
        optional = [
            "affine" if self.is_affine else {"int": "asym", "float": "fpzero", None: None}[self.zero],
            self.reordered and "gidx",
            self.input_transform,
            self.output_transform and f"out-{self.output_transform}",
            self.residual_rank and f"rank{self.residual_rank}",
        ]
        text = "-".join(parts + [str(part) for part in optional if part])
        return f"{text} a:{self.activations}" if self.activations else text


def bits_in(name: str) -> int | None:
    """The width of a code, from the name that a report gives a scheme or a dtype."""
    width = re.match(r"[a-z]+(\d{1,3})", name)
    return int(width[1]) if width else None


# For readers, which would otherwise build and keep a scheme for each module.
shared_scheme = remembered(Scheme)
changed_scheme = remembered(replace)


@remembered
def cell_grid(rows: int, columns: int, cell_rows: int, cell_columns: int) -> tuple[int, int]:
    return ceil_div(rows, cell_rows or rows), ceil_div(columns, cell_columns or columns)


@remembered
def affine(bits: int, width: int, scale_dtype: str) -> Scheme:
    return Scheme(integer(bits), 1, width, scale_dtype, zero="int", centered=True)
