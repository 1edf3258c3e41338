"""Activation quantization, simulated: values are rounded as a runtime would, and stay floats."""

import torch

from weighbridge.ir.findings import UnsupportedError
from weighbridge.ir.reference import levels
from weighbridge.ir.scheme import FP6, FP8, FP8_E5M2, Activations, Element
from weighbridge.ir.weight import StaticScale

_SCALE_ELEMENTS = {"F8_E4M3": FP8, "F8_E5M2": FP8_E5M2}
_SCALE_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, None: torch.float32}
_EXPONENT = 0x7F800000


class ActivationQuantizer:
    """Rounds rows of `width` activations under one scheme. All arithmetic is float32."""

    def __init__(self, scheme: Activations, static: StaticScale | None, width: int, module: str) -> None:
        if problem := _objection(scheme, static, width):
            raise UnsupportedError(f"{module}: cannot simulate {scheme} activations: {problem}")
        self.scheme = scheme
        self._divides = static is not None and static.scale.divides
        self._static = None
        if static is not None:
            scale = torch.tensor(static.scale.values.read_floats())
            zero = torch.zeros(1) if static.zero is None else torch.tensor(static.zero.read_floats())
            self._static = torch.stack(torch.broadcast_tensors(scale, zero))
        element = scheme.element
        self._highest = element.midpoint - 1.0 if element.kind == "int" else _largest(element)
        self._lowest = -float(element.midpoint) if element.kind == "int" else -self._highest
        self._largest_scale = _largest(_SCALE_ELEMENTS.get(scheme.scale_dtype or "", FP8))

    def __call__(self, values: torch.Tensor) -> torch.Tensor:
        rows = values.float()
        if not rows.numel():
            return rows
        if self._static is not None and self._static.device != rows.device:
            self._static = self._static.to(rows.device)
        if self.scheme.granularity == "group":
            width, size = rows.shape[-1], self.scheme.group_size
            cells = torch.nn.functional.pad(rows, (0, -width % size)).unflatten(-1, (-1, size))
            return self._round(cells, *self._measure(cells)).flatten(-2)[..., :width]
        if self._static is not None:
            scale, zero = self._static
            cells = rows.unflatten(-1, (len(scale), -1))
            step = 1 / scale if self._divides else scale
            return self._round(cells, step[:, None], zero[:, None]).flatten(-2)
        cells = rows.flatten() if self.scheme.granularity == "tensor" else rows
        return self._round(cells, *self._measure(cells)).reshape(rows.shape)

    def _measure(self, cells: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The step and the zero point of each cell, which is the last axis."""
        span = self._highest - self._lowest
        if not self.scheme.symmetric:
            low, high = cells.amin(-1, keepdim=True).clamp(max=0), cells.amax(-1, keepdim=True).clamp(min=0)
            step = _divide(high - low, span)
            return step, (self._lowest - low / step).clamp(self._lowest, self._highest).round()
        largest, peak = cells.abs().amax(-1, keepdim=True), self.scheme.peak
        if self.scheme.scale_dtype == "F8_E8M0" and peak is None:
            # compressed-tensors rounds the largest value to a short mantissa, then keeps its exponent.
            mantissa_bits = FP6.mantissa_bits if self.scheme.element == FP6 else 1
            top_power = 2.0 ** (int(self._highest).bit_length() - 1)
            return _power_of_two(largest, 1 << (22 - mantissa_bits)) / top_power, None
        peak = peak or span / 2
        if self._static is None:
            return self._as_stored(_divide(largest, peak)), None
        factor = self._static[0]
        if self._divides:
            return self._as_stored(_divide(largest, peak) * factor) / factor, None
        return self._as_stored(largest / (peak * factor)) * factor, None

    def _as_stored(self, scales: torch.Tensor) -> torch.Tensor:
        dtype = self.scheme.scale_dtype
        if dtype == "F8_E8M0":
            return _power_of_two(scales, 1 << 22)
        if dtype in _SCALE_ELEMENTS:
            return _round_minifloat(scales.clamp(max=self._largest_scale), _SCALE_ELEMENTS[dtype])
        return scales.to(_SCALE_DTYPES[dtype]).float()

    def _round(self, cells: torch.Tensor, step: torch.Tensor, zero: torch.Tensor | None) -> torch.Tensor:
        element = self.scheme.element
        scaled = (cells / step if zero is None else cells / step + zero).clamp(self._lowest, self._highest)
        rounded = scaled.round() if element.kind == "int" else _round_minifloat(scaled, element)
        return torch.where(step == 0, 0.0, (rounded if zero is None else rounded - zero) * step)


def _objection(scheme: Activations, static: StaticScale | None, width: int) -> str | None:
    if scheme.static and static is None:
        return "the checkpoint holds no scale for them"
    if scheme.element.kind == "codebook" or (
        scheme.element.kind == "float" and not scheme.element.exponent_bits
    ):
        return "no runtime defines their rounding"
    if scheme.scale_dtype not in (*_SCALE_DTYPES, *_SCALE_ELEMENTS, "F8_E8M0"):
        return f"scales of type {scheme.scale_dtype} are not implemented"
    if scheme.granularity == "group" and scheme.group_size < 1:
        return "their group size is missing"
    if scheme.granularity in ("channel", "head") and not scheme.static:
        return f"scales for each {scheme.granularity} must be stored"
    count = static.scale.values.size if static else 1
    if width % count or (count > 1 and scheme.granularity == "token"):
        return f"{count} stored scales do not fit rows of {width} values"
    return None


def _largest(element: Element) -> float:
    return float(max(level for level in levels(element) if level > 0))


def _divide(values: torch.Tensor, divisor: float) -> torch.Tensor:
    """On a GPU, torch turns a division by a number into a product with its rounded reciprocal."""
    return values / values.new_full((1,), divisor)


def _power_of_two(magnitudes: torch.Tensor, carry: int = 0) -> torch.Tensor:
    """The power of two at or below each value, after `carry` is added to its mantissa bits."""
    return ((magnitudes.view(torch.int32) + carry) & _EXPONENT).view(torch.float32)


def _round_minifloat(values: torch.Tensor, element: Element) -> torch.Tensor:
    """To nearest, ties to even, for values within the element's range."""
    smallest_normal = 2.0 ** (2 - (1 << (element.exponent_bits - 1)))
    step = _power_of_two(values.abs().clamp(min=smallest_normal)) * 2.0**-element.mantissa_bits
    return (values / step).round() * step
