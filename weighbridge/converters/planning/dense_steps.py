"""Planning what ends up dense: decoded weights, and plain tensors in another dtype."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from weighbridge.converters.planning.plan import Plan, Step
from weighbridge.ir.checkpoint import Checkpoint
from weighbridge.ir.dtypes import MANTISSA_BITS, Array
from weighbridge.ir.findings import RefusedError
from weighbridge.ir.rearranged import transposed
from weighbridge.ir.scheme import Fidelity
from weighbridge.ir.shifted import Unshifted, shifted
from weighbridge.ir.tensor import Tensor
from weighbridge.ir.weight import Weight
from weighbridge.kernels.decode import Decoded, decodes_exactly
from weighbridge.kernels.dense import convert, converted, difference

_FLOAT16_INFINITY = 0x7C00
# Float32 sums of a transform's or a residual's products.
_ARITHMETIC_BOUND = 2.0**-19


def make_dense(plan: Plan, weight: Weight) -> None:
    dtype, name = plan.target.dtype, f"{weight.name}.weight"
    on_cpu, gpu = Decoded(weight, dtype), plan.options.device
    decoded = _in_range(name, gpu.decoded(on_cpu) if gpu else on_cpu, Decoded(weight))
    plan.result.tensors[name] = transposed(decoded) if weight.transposed else decoded
    is_exact = decodes_exactly(weight)
    # A power of two times a short level needs no rounding, given float32's range of exponents.
    is_short = weight.scheme.scale_dtype == "F8_E8M0" and dtype == "BF16"
    if is_exact and (is_short or _survives(Decoded(weight), dtype)):
        plan.steps[weight.name] = Step(dtype.lower(), Fidelity.EXACT)
    else:
        plan.steps[weight.name] = _rounded(dtype, 0.0 if is_exact else _ARITHMETIC_BOUND)
    fold_bias(plan, weight)


def fold_bias(plan: Plan, weight: Weight) -> None:
    """An output transform that goes into the weight goes into the bias too."""
    name = f"{weight.name}.bias"
    if weight.output_transform and name in plan.result.tensors:
        plan.result.tensors[name] = plan.source.effective_tensor(name)
        plan.result.derived.add(name)


def cast_tensors(plan: Plan) -> None:
    """Tensors go to the target's dtype, except float32 ones that a 16-bit model keeps so on purpose."""
    source, result, dtype = plan.source, plan.result, plan.target.dtype
    changing = _model_dtypes(source) if plan.options.dtype or dtype != source.dtype else set()
    for name, tensor in result.tensors.items():
        if offset := plan.adapter.stored_offset(plan.family, name, tensor):
            _shift(plan, name, tensor, offset)
        elif tensor.dtype != dtype and (
            name in result.derived or (tensor.dtype in changing and name in source.tensors)
        ):
            result.tensors[name] = _in_range(name, converted(tensor, dtype), tensor)
            if not _survives(tensor, dtype):
                plan.steps[name.removesuffix(".weight") if len(tensor.shape) == 2 else name] = _rounded(
                    dtype, 0.0
                )
    for name in result.derived & result.tensors.keys():
        plan.steps[name.removesuffix(".weight")] = _rounded(dtype, _ARITHMETIC_BOUND)


def _shift(plan: Plan, name: str, norm: Tensor, offset: int) -> None:
    total, dtype = shifted(norm, offset), plan.target.dtype
    plan.result.tensors[name] = Unshifted(_in_range(name, converted(total, dtype), total), offset)
    plan.result.derived.discard(name)
    if not _survives(total, dtype):
        plan.steps[name] = _rounded(dtype, 0.0)


def _model_dtypes(source: Checkpoint) -> set[str]:
    sizes: Counter[str] = Counter()
    for name, tensor in source.tensors.items():
        sizes[tensor.dtype] += 0 if name in source.derived else tensor.size
    return {"BF16", "F16", "F32"} if sizes["F32"] > sizes["BF16"] + sizes["F16"] else {"BF16", "F16"}


def _rounded(dtype: str, noise: float) -> Step:
    return Step(dtype.lower(), Fidelity.ROUNDED, 2.0 ** -(MANTISSA_BITS[dtype] + 1) + noise)


def _survives(tensor: Tensor, dtype: str) -> bool:
    """Whether every value is one that `dtype` holds. Where not, the first row nearly always shows it."""
    if dtype == "F32" or tensor.size == 0:
        return True
    tensor = tensor.in_short_rows()

    def holds(tile: Array) -> bool:
        values = convert(tile, tensor.dtype, "F32")
        return difference(convert(values, "F32", dtype), dtype, values).worst == 0

    return holds(tensor.read_rows(0, 1)) and all(map(holds, tensor.tiles()))


def _in_range(name: str, narrowed: Tensor, original: Tensor) -> Tensor:
    if narrowed.dtype != "F16":
        return narrowed
    rows = narrowed.in_short_rows()
    return _InFloat16Range(name, rows, original.reshape(*rows.shape)).reshape(*narrowed.shape)


class _InFloat16Range(Tensor):
    """Refuses to yield an infinity where the original has a number."""

    __slots__ = ("name", "narrowed", "original")

    def __init__(self, name: str, narrowed: Tensor, original: Tensor) -> None:
        super().__init__(narrowed.dtype, narrowed.shape)
        self.name, self.narrowed, self.original = name, narrowed, original

    def read_rows(self, start: int, stop: int) -> Array:
        return self._checked(start, self.narrowed.read_rows(start, stop))

    def tiles(self, start: int = 0, stop: int | None = None) -> Iterator[Array]:
        for tile in self.narrowed.tiles(start, stop):
            yield self._checked(start, tile)
            start += len(tile)

    def _checked(self, start: int, tile: Array) -> Array:
        # Unsigned, the largest pattern is the most negative number; signed, it is the most positive.
        negative, positive = (
            int(tile.view(np.uint16).max(initial=0)) - 0x8000,
            int(tile.view(np.int16).max(initial=0)),
        )
        if max(negative, positive) >= _FLOAT16_INFINITY:
            values = convert(self.original.read_rows(start, start + len(tile)), self.original.dtype, "F32")
            if (np.isinf(tile) & np.isfinite(values)).any():
                message = f"{self.name} holds values beyond the range of float16. Use --dtype bfloat16."
                raise RefusedError(message)
        return tile
