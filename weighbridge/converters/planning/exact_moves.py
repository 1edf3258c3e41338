"""Expressing a weight in another scheme without choosing its codes anew."""

import math
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial

import numpy as np

from weighbridge.formats.adapter import Adapter, Target
from weighbridge.ir.dtypes import NUMPY, Array, round_to, to_float
from weighbridge.ir.rearranged import in_any_order
from weighbridge.ir.reference import levels
from weighbridge.ir.scheme import Element, Scheme, integer
from weighbridge.ir.tensor import Computed, InMemory, Tensor, constant, mapped
from weighbridge.ir.transform import hadamard
from weighbridge.ir.weight import Codes, Factor, Packing, Weight
from weighbridge.kernels.centers import as_centers, as_zero_points
from weighbridge.kernels.codes import code_range, read_stream, recode, recoded
from weighbridge.kernels.dense import converted
from weighbridge.kernels.quantize import stored_columns
from weighbridge.kernels.scales import (
    SHORT_FLOATS,
    blank_cells,
    deciding_scales,
    refines,
    round_scales,
    spread_cells,
    surely_fit,
)

# The largest power of two in E4M3: the largest scale goes there, leaving the most room below it.
_TOP_E4M3_EXPONENT = 8
# A decoder adds a center in float32, so the read-back can vouch for no more than this.
_FLOAT32_STEP = 2.0**-24
_EXACT_IN_FLOAT32 = ("BF16", "F16", "F8_E4M3", "F8_E5M2", "F8_E5M3", "F8_E8M0")


@dataclass(frozen=True, slots=True)
class Reached:
    weight: Weight
    # The largest relative change of a weight, or of its cell's center. Zero: exact.
    bound: float


class Reachable:
    """A weight, and what has been learnt about its values. Each scan runs at most once."""

    def __init__(self, weight: Weight, adapter: Adapter, target: Target) -> None:
        self.weight, self._adapter, self._target = weight, adapter, target
        self._roundings: dict[tuple[str, bytes], float | None] = {}
        self._uncentered: dict[str | None, tuple[Reachable, float] | None] = {}

    def reach(self, template: Scheme) -> Reached | None:
        """The weight with the element, cells, zero points and scales of `template`, if it can have them."""
        weight, source = self.weight, self.weight.scheme
        scheme = adopt(template, source)
        if scheme.is_affine:
            return self._reach_affine(scheme)
        if source.is_affine:
            return self._reach_by_zero_points(scheme)
        same_cells = (scheme.cell_rows, scheme.cell_columns) == (source.cell_rows, source.cell_columns)
        if not same_cells and (
            source.reordered or source.centered or not refines(scheme, source, weight.shape)
        ):
            return None
        offset = self._offset(scheme)
        scaling = None if offset is None else self._scaling(scheme)
        if offset is None or scaling is None:
            return None
        scales, factor, bound = scaling
        if bound and scheme.centered and self._zero_range[0] != self._zero_range[1]:
            return None
        if (
            scheme == source
            and offset == 0
            and scales is weight.scales
            and factor is weight.global_scale
            and self._gain == 1
        ):
            return Reached(weight, 0.0)
        shape = (
            weight.shape[0],
            weight.codes.columns if source.centered else stored_columns(scheme, weight.shape[1]),
        )
        zeros = self._zeros(scheme, offset, shape)
        centers, codebook = weight.centers, weight.codebook
        if scheme.centered and not source.centered:
            centers = constant(scheme.scale_dtype, scheme.grid(*shape), 0.0)
            if (cells := self._centers(scales, scheme.element.midpoint - offset)) is not None:
                centers, bound = spread_cells(cells, source, scheme, shape), _FLOAT32_STEP
            codebook = InMemory("F16", np.arange(1 << scheme.element.bits) - scheme.element.midpoint)
        if source.element.kind == "float" and scheme.element != source.element:
            codes = _as_wider_float(weight.codes, source.element, scheme.element)
        else:
            codes = recoded(weight.codes, scheme.element.bits, offset, shape[1])
        transform = weight.input_transform
        if transform and self._gain != 1:
            transform = hadamard(transform.size, transform.hadamard_gain() / self._gain)
        moved = replace(
            weight,
            scheme=scheme,
            codes=codes,
            scales=spread_cells(scales, source, scheme, shape),
            zeros=zeros,
            centers=centers,
            codebook=codebook,
            global_scale=factor,
            input_transform=transform,
        )
        return Reached(moved, bound)

    def needs_more_bits_than(self, bits: int) -> bool:
        """Whether integer codes lie too far apart for any scheme of this width."""
        element = self.weight.scheme.element
        if element.kind != "int" or bits >= element.bits:
            return False
        low, high = self._rough_range
        return high - low >= 1 << bits

    def _reach_affine(self, scheme: Scheme) -> Reached | None:
        weight, source = self.weight, self.weight.scheme
        if source.element.kind != "int" or not weight.is_plain or scheme.global_scale:
            return None
        same_cells = (scheme.cell_rows, scheme.cell_columns) == (source.cell_rows, source.cell_columns)
        if not same_cells and (source.reordered or not refines(scheme, source, weight.shape)):
            return None
        offset = 0
        if scheme.element.bits < source.element.bits:
            if self.needs_more_bits_than(scheme.element.bits):
                return None
            low, high = self._rough_range
            offset = -low if high >> scheme.element.bits else 0
        scaling = self._scaling(scheme)
        centering = scaling and as_centers(weight, scaling[0], offset)
        if not (scaling and centering):
            return None
        (scales, _, bound), (centers, shift) = scaling, centering
        moved = replace(
            weight,
            scheme=scheme,
            codes=recoded(weight.codes, scheme.element.bits, offset, weight.shape[1]),
            scales=spread_cells(scales, source, scheme, weight.shape),
            zeros=constant("U8", scheme.grid(*weight.shape), 0),
            centers=spread_cells(centers, source, scheme, weight.shape),
            global_scale=None,
        )
        return Reached(moved, bound + shift)

    def _reach_by_zero_points(self, scheme: Scheme) -> Reached | None:
        dtype = self._target.dtype if scheme.zero == "float" else None
        if dtype not in self._uncentered:
            found = as_zero_points(self.weight, dtype)
            self._uncentered[dtype] = found and (Reachable(found[0], self._adapter, self._target), found[1])
        if (uncentered := self._uncentered[dtype]) is None:
            return None
        member, shift = uncentered
        # Under a codebook the zero points would become centers again, further from where they were.
        reached = None if shift and scheme.centered else member.reach(scheme)
        return reached and Reached(reached.weight, reached.bound + shift)

    @cached_property
    def _rough_range(self) -> tuple[int, int]:
        """The lowest and highest code; or, soon found, two that are too far apart for fewer bits."""
        return code_range(self.weight.codes, enough=self.weight.scheme.element.midpoint)

    @cached_property
    def _code_range(self) -> tuple[int, int]:
        low, high = self._rough_range
        return (
            (low, high) if high - low < self.weight.scheme.element.midpoint else code_range(self.weight.codes)
        )

    @cached_property
    def _zero_range(self) -> tuple[float, float, bool]:
        """The lowest and highest zero point, and whether all are whole numbers."""
        zeros, midpoint = self.weight.zeros, self.weight.scheme.element.midpoint
        if zeros is None:
            return midpoint, midpoint, True
        values = zeros.read() if zeros.dtype == "U8" else zeros.read_floats()
        whole = zeros.dtype == "U8" or bool(np.isfinite(values).all() and (values == np.rint(values)).all())
        return float(values.min()), float(values.max()), whole

    def _offset(self, scheme: Scheme) -> int | None:
        """What to add to every code, or None if the levels cannot be kept."""
        source, element = self.weight.scheme, scheme.element
        if source.element.kind != "int":
            widens = (
                source.element.kind == element.kind == "float"
                and _level_map(source.element, element) is not None
            )
            return 0 if element == source.element or widens else None
        if element.kind == "float":
            return None
        if (element, scheme.zero) == (source.element, source.zero) and self._zeros_survive(scheme, 0):
            return 0
        least_zero, most_zero, whole = self._zero_range
        is_constant = whole and least_zero == most_zero
        is_symmetric = scheme.zero is None and (is_constant or not scheme.centered)
        if not (is_constant if is_symmetric else whole or scheme.zero == "float"):
            return None
        top = (1 << element.bits) - 1
        centering = element.midpoint - int(least_zero) if is_constant else 0
        low, high = 0, (1 << source.element.bits) - 1
        if not (low + centering >= 0 and high + centering <= top):
            low, high = self._rough_range if element.bits < source.element.bits else self._code_range
        if scheme.zero == "int":
            low, high = min(low, int(least_zero)), max(high, int(most_zero))
        for offset in (centering,) if is_symmetric else (centering, -low):
            if low + offset >= 0 and high + offset <= top and self._zeros_survive(scheme, offset):
                return offset
        return None

    def _zeros_survive(self, scheme: Scheme, offset: int) -> bool:
        zeros, dtype = self.weight.zeros, self._target.dtype
        if (
            scheme.zero != "float"
            or zeros is None
            or zeros.dtype == "U8"
            or (zeros.dtype, offset) == (dtype, 0)
        ):
            return True
        return round_scales(zeros.read_floats(np.float64) + offset, dtype)[1] == 0

    def _zeros(self, scheme: Scheme, offset: int, shape: tuple[int, int]) -> Tensor | None:
        zeros, dtype = self.weight.zeros, "U8" if scheme.zero == "int" else self._target.dtype
        if scheme.zero is None:
            return None
        if zeros is None:
            return constant(dtype, scheme.grid(*shape), self.weight.scheme.element.midpoint + offset)
        if (zeros.dtype, offset) != (dtype, 0):
            zeros = mapped(zeros, dtype, partial(_plus, zeros.dtype, offset))
        return spread_cells(zeros, self.weight.scheme, scheme, shape)

    def _centers(self, scales: Tensor, level_zero: int) -> Tensor | None:
        """Zero points that vary, as centers. `level_zero` is the source's code that gets the level 0."""
        zeros = self.weight.zeros
        if zeros is None or self._zero_range[0] == self._zero_range[1]:
            return None
        wanted = _center_rows(scales, zeros, level_zero, "F64", 0, scales.shape[0])
        dtype = scales.dtype if round_scales(wanted, scales.dtype)[1] == 0 else "F32"
        return Computed(dtype, scales.shape, partial(_center_rows, scales, zeros, level_zero, dtype))

    @cached_property
    def _gain(self) -> float:
        """How much larger the source's Hadamard matrix is than the one that the target applies."""
        transform = self.weight.input_transform
        if transform is None or transform.kind.name != "hadamard":
            return 1.0
        return abs(transform.gain) / self._adapter.hadamard_gain(transform.size, self._target)

    def _scaling(self, scheme: Scheme) -> tuple[Tensor, Factor | None, float] | None:
        """The scales, over the source's cells, the global scale, and the bound on what they change."""
        weight, source = self.weight, self.weight.scheme
        has_factor = scheme.global_scale or source.global_scale or self._gain != 1
        if not has_factor and scheme.scale_dtype == source.scale_dtype:
            return weight.scales, None, 0.0
        if not (has_factor or source.centered) and {weight.scales.dtype, scheme.scale_dtype} <= SHORT_FLOATS:
            change = self._short_rounding(scheme.scale_dtype)
            return None if change is None else (converted(weight.scales, scheme.scale_dtype), None, change)
        with np.errstate(all="ignore"):
            folded = self._gain * (weight.global_scale.multipliers() if weight.global_scale else np.ones(1))
            factor, bound = None, 0.0
            if scheme.global_scale:
                if scheme.global_scale != (source.global_scale or "tensor"):
                    return None
                shift = self._shift(scheme)
                factor = self._global_scale(scheme, shift)
                changes = np.abs(factor.multipliers() / (folded * shift) - 1)
                bound = float(np.fmax.reduce(changes, initial=0.0))
                folded = np.array([1 / shift])
        if (folded == 1).all() and scheme.scale_dtype == source.scale_dtype:
            return weight.scales, factor, bound
        if (source.centered and not source.is_affine) or scheme.scale_dtype == "F8_E5M3":
            return None
        scales = Computed(
            scheme.scale_dtype,
            weight.scales.shape,
            partial(_scaled, weight.scales, folded, scheme.scale_dtype),
        )
        key = (scheme.scale_dtype, folded.tobytes())
        if (folded == 1).all() and scheme.scale_dtype == "F32" and source.scale_dtype in _EXACT_IN_FLOAT32:
            self._roundings[key] = 0.0
        if key not in self._roundings:
            wanted = _scaled(weight.scales, folded, "F64", 0, weight.scales.shape[0])
            wanted[blank_cells(weight)] = 0
            self._roundings[key] = round_scales(wanted, scheme.scale_dtype)[1]
        change = self._roundings[key]
        return None if change is None else (scales, factor, bound + change + bound * change)

    def _short_rounding(self, dtype: str) -> float | None:
        scales, key = self.weight.scales, (dtype, b"")
        if key not in self._roundings:
            self._roundings[key] = (
                0.0
                if surely_fit(scales, dtype)
                else round_scales(deciding_scales(in_any_order(scales).read(), scales.dtype, dtype), dtype)[1]
            )
        return self._roundings[key]

    def _shift(self, scheme: Scheme) -> float:
        """The power of two that moves from the cells' scales into the global one."""
        if scheme.scale_dtype != "F8_E4M3" or self.weight.scales.dtype == "F8_E4M3":
            return 1.0
        largest = float(np.abs(self.weight.scales.read_floats()).max())
        return (
            2.0 ** (math.frexp(largest)[1] - 1 - _TOP_E4M3_EXPONENT)
            if 2.0**-100 < largest < math.inf
            else 1.0
        )

    def _global_scale(self, scheme: Scheme, shift: float) -> Factor:
        factor, divides = self.weight.global_scale or Factor.of(1.0), self._adapter.global_divides
        dtype = self._target.dtype if scheme.global_scale == "row" else "F32"
        if self._gain == 1 and (shift == 1 or factor.divides == divides):
            factor = factor.oriented(divides)
            if shift == 1 and factor.values.dtype == dtype:
                return factor
        multipliers = factor.multipliers() * self._gain * shift
        return Factor(InMemory(dtype, 1 / multipliers if divides else multipliers), divides)


@lru_cache(maxsize=4096)
def adopt(template: Scheme, source: Scheme) -> Scheme:
    """`template`, with all that no change of packing can remove from `source`."""
    return replace(
        template,
        reordered=source.reordered,
        residual_rank=source.residual_rank,
        input_transform=source.input_transform,
        output_transform=source.output_transform,
        activations=source.activations,
        output_activations=source.output_activations,
    )


def as_integers(weight: Weight) -> Weight:
    """A weight whose codebook is a run of whole numbers, as integers. Any other weight, as it is."""
    if weight.codebook is None or weight.centers is None or weight.input_transform:
        return weight
    element = integer(weight.scheme.element.bits)
    if (
        not np.array_equal(weight.codebook.read_floats(), levels(element) - element.midpoint)
        or weight.centers.read_floats().any()
    ):
        return weight
    scheme = replace(weight.scheme, element=element, centered=False)
    codes = recoded(weight.codes, element.bits, 0, weight.shape[1])
    scales = spread_cells(weight.scales, weight.scheme, scheme, weight.shape)
    return replace(weight, scheme=scheme, codes=codes, scales=scales, centers=None, codebook=None)


def share_global_scale(weights: list[Weight]) -> list[Weight]:
    """Fused siblings under the largest of their global scales, if that changes no weight."""
    factors = [
        weight.global_scale
        for weight in weights
        if weight.global_scale and weight.global_scale.values.size == 1
    ]
    if len(factors) != len(weights) or len(weights) < 2:
        return weights
    multipliers = [float(factor.multipliers()[0]) for factor in factors]
    if len(set(multipliers)) == 1 or not all(0 < value < math.inf for value in multipliers):
        return weights
    largest = max(multipliers)
    shared = []
    for weight, multiplier in zip(weights, multipliers, strict=True):
        ratio, dtype = np.array([multiplier / largest]), weight.scales.dtype
        if (
            math.frexp(ratio[0])[0] != 0.5
            or round_scales(weight.scales.read_floats(np.float64) * ratio, dtype)[1] != 0
        ):
            return weights
        scales = Computed(dtype, weight.scales.shape, partial(_scaled, weight.scales, ratio, dtype))
        shared.append(replace(weight, scales=scales, global_scale=factors[multipliers.index(largest)]))
    return shared


def _plus(dtype: str, offset: int, values: Array) -> Array:
    return to_float(values, dtype) + np.float32(offset)


def _center_rows(scales: Tensor, zeros: Tensor, level_zero: int, dtype: str, start: int, stop: int) -> Array:
    steps, points = (to_float(t.read_rows(start, stop), t.dtype, np.float64) for t in (scales, zeros))
    return round_to((level_zero - points) * steps, dtype)


def _scaled(scales: Tensor, factors: Array, dtype: str, start: int, stop: int) -> Array:
    values = to_float(scales.read_rows(start, stop), scales.dtype, np.float64)
    with np.errstate(all="ignore"):
        return round_to(values * (factors[start:stop, None] if factors.size > 1 else factors), dtype)


def _level_map(narrow: Element, wide: Element) -> Array | None:
    """For each code of one minifloat, the code of the same number in one of eight bits."""
    if wide.bits != 8 or narrow.bits == 8:
        return None
    ours, theirs = levels(narrow), levels(wide)
    matches = (ours[:, None] == theirs) & (np.signbit(ours)[:, None] == np.signbit(theirs))
    return matches.argmax(axis=1).astype(NUMPY["U8"]) if matches.any(axis=1).all() else None


def _as_wider_float(codes: Codes, narrow: Element, wide: Element) -> Codes:
    table = _level_map(narrow, wide)
    assert table is not None

    def produce(start: int, stop: int) -> Array:
        return table[recode(read_stream(codes, start, stop), codes.columns, codes.bits, 8, 0)]

    return Codes(
        Computed("U8", (codes.rows, codes.columns), produce), Packing.STREAM, 8, codes.rows, codes.columns
    )
