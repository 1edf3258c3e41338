"""A ModelOpt module's tensors, to and from the common form."""

import re
from dataclasses import replace
from functools import partial

import numpy as np

from weighbridge.formats.common.fp4 import take_codes
from weighbridge.formats.common.reading import FLOATS, Module, Reader
from weighbridge.formats.modelopt.algorithms import LOW_RANK, SMOOTHED, SMOOTHING, Algorithm
from weighbridge.ir.dtypes import Array, ceil_div, to_float
from weighbridge.ir.findings import UnsupportedError
from weighbridge.ir.scheme import FP4, FP8, WHOLE, Element, Scheme, TransformKind
from weighbridge.ir.tensor import Computed, InMemory, Tensor, cast
from weighbridge.ir.transform import Transform
from weighbridge.ir.weight import Codes, Packing, StaticScale, Weight
from weighbridge.kernels.codes import as_stream
from weighbridge.kernels.fields import pack_fields

_UNSUPPORTED_TENSORS = {
    re.compile(r"\.[kv]_proj\.[kv]_bias$"): "a KV-cache bias",
    re.compile(r"_quantizer\._(pre_quant_scale|svdquant_lora_\w+)$"): "a quantizer that was not exported",
}
# ModelOpt turns a transposed stack upright for these alone. Other groups run along its outputs.
_QUANTIZED_UPRIGHT = ("NVFP4", "W4A16_NVFP4", SMOOTHED, LOW_RANK)


def refuse_unsupported_tensors(tensors: dict[str, Tensor]) -> None:
    for name, tensor in tensors.items():
        for pattern, meaning in _UNSUPPORTED_TENSORS.items():
            if pattern.search(name):
                raise UnsupportedError(f"{tensor.file}: {name}: ModelOpt with {meaning} is not supported")


def flatten_stacked_blocks(reader: Reader) -> None:
    """A stack's block scales are `[experts, rows, 1, columns, 1]`. As a matrix each, they turn with it."""
    for parts in reader.modules.values():
        for part, tensor in parts.items():
            if part.endswith("weight_scale") and len(tensor.shape) == 5 and tensor.shape[2::2] == (1, 1):
                parts[part] = tensor.reshape(tensor.shape[0], *tensor.shape[1::2])


def read_weight(module: Module, algorithm: Algorithm, was_transposed: bool = False) -> Weight:
    """`was_transposed`: the matrix is an expert's, out of a stack of `[inputs, outputs]`."""
    name, scheme = algorithm
    if was_transposed and scheme.granularity == "group" and name not in _QUANTIZED_UPRIGHT:
        if scheme.scale_dtype != "F8_E8M0":
            raise UnsupportedError(f"{module.name}: ModelOpt's {name} is not supported in transposed stacks")
        scheme = replace(scheme, cell_rows=scheme.cell_columns, cell_columns=1)
    stored = module.tensors.get("weight_scale")
    if was_transposed and scheme.granularity == "channel" and stored is not None and stored.size == 1:
        # The exporter takes a stack's first axis for its channels, so each expert has one scale.
        scheme = replace(scheme, cell_rows=WHOLE)
    codes = _take_codes(module, scheme)
    scales = _take_scales(module, scheme, scheme.grid(codes.rows, codes.columns))
    input_scale = transform = residual = None
    if scheme.activations and scheme.activations.static:
        input_scale = StaticScale(module.take_factor("input_scale"))
    else:
        module.discard("input_scale", f"{name} has no static activation scale, and loaders drop it")
    if name == "W4A8_AWQ":
        module.discard(
            "weight_scale_2", "the scale of the FP8 step in the kernel, and no factor of the weight"
        )
    if name in SMOOTHING and "pre_quant_scale" in module.tensors:
        factors = module.take("pre_quant_scale", FLOATS, (codes.columns,))
        transform = Transform(TransformKind("diagonal", 1), factors.reshape(codes.columns, 1, 1))
    if name == LOW_RANK:
        residual = _take_residual(module, codes, transform)
    return Weight(
        module.name,
        (codes.rows, codes.columns),
        replace(
            scheme,
            scale_dtype=scales.dtype,
            input_transform=transform.kind if transform else None,
            residual_rank=residual[1].shape[0] if residual else 0,
        ),
        codes,
        scales,
        global_scale=module.take_factor("weight_scale_2") if scheme.global_scale else None,
        input_transform=transform,
        residual=residual,
        input_scale=input_scale,
    )


def write_weight(weight: Weight) -> dict[str, Tensor]:
    scheme, codes = weight.scheme, weight.codes
    grid = weight.scales.shape
    shapes = {"tensor": (), "channel": grid[:1], "group": grid, "block": (grid[0], 1, grid[1], 1)}
    parts = {
        "weight": as_stream(codes, "U8" if scheme.element == FP4 else "F8_E4M3", codes.stream_bytes),
        "weight_scale": weight.scales.view(
            "U8" if scheme.is_microscaled else scheme.scale_dtype, shapes[scheme.granularity]
        ),
    }
    if weight.global_scale is not None:
        parts["weight_scale_2"] = _scalar(weight.global_scale.values)
    if weight.input_scale is not None:
        parts["input_scale"] = _scalar(weight.input_scale.scale.values)
    if (transform := weight.input_transform) is not None:
        factors, columns = transform.blocks, weight.shape[1]
        if factors.size != columns or transform.gain != 1 or factors.dtype not in FLOATS:
            factors = InMemory("F32", transform.matrices().repeat(columns // factors.size))
        parts["pre_quant_scale"] = factors.reshape(columns)
    return parts


def _take_codes(module: Module, scheme: Scheme) -> Codes:
    element = scheme.element
    if element == FP4 and scheme.cell_rows == 1:
        if (stored := module.tensors.get("weight")) and stored.dtype == "I8" and "scale" in module.tensors:
            module.tensors["weight"] = stored.view("U8")
        return take_codes(module, "weight", scheme.cell_columns)
    if element.bits == 8:
        dtype, packing = ("F8_E4M3", Packing.STREAM) if element == FP8 else ("I8", Packing.SIGNED_BYTES)
        stored = module.take_matrix("weight", (dtype,))
        return Codes(stored, packing, element.bits, stored.shape[0], stored.shape[1])
    paired = module.take_matrix("weight", ("U8", "I8")).view("U8")
    rows, columns = 2 * paired.shape[0], paired.shape[1]
    if columns % scheme.cell_columns:
        message, expected = (
            "the group size does not divide the columns",
            f"a multiple of {scheme.cell_columns}",
        )
        raise module.fault("tensor-shape", "weight", message, paired, expected, columns)
    stream = Computed("U8", (rows, ceil_div(columns, 2)), partial(_unpair_rows, paired, element))
    return Codes(stream, Packing.STREAM, element.bits, rows, columns)


def _unpair_rows(paired: Tensor, element: Element, start: int, stop: int) -> Array:
    """A byte holds an even row in its low nibble and the next in its high one. Integers are signed."""
    stored = paired.read_rows(start // 2, ceil_div(stop, 2))
    if element.kind == "int":
        stored = stored ^ np.uint8(0x88)
    fields = np.stack([stored & 15, stored >> 4], axis=1).reshape(-1, paired.shape[1])
    return pack_fields(fields[start % 2 :][: stop - start], element.bits, ceil_div(paired.shape[1], 2))


def _take_scales(module: Module, scheme: Scheme, grid: tuple[int, int]) -> Tensor:
    # Layers that were taken over from a native FP8 model keep its names. These scales multiply too.
    native = next((part for part in ("weight_scale_inv", "scale") if part in module.tensors), None)
    if native and "weight_scale" not in module.tensors and scheme.cell_columns and not scheme.global_scale:
        scales = module.take(native, (*FLOATS, "U8", "F8_E8M0"), grid)
        return scales.view("F8_E8M0") if scales.dtype == "U8" else scales
    stored = module.tensors.get("weight_scale")
    # Block scales have four axes, of which the exporter squeezes some out.
    if stored is not None and [n for n in stored.shape if n != 1] == [n for n in grid if n != 1]:
        module.tensors["weight_scale"] = stored.reshape(*grid)
    if scheme.scale_dtype == "F8_E8M0":
        return module.take("weight_scale", ("U8", "F8_E8M0"), grid).view("F8_E8M0")
    return module.take("weight_scale", ("F8_E4M3",) if scheme.element == FP4 else FLOATS, grid)


def _take_residual(module: Module, codes: Codes, transform: Transform | None) -> tuple[Tensor, Tensor]:
    """SVDQuant's branch sees the scaled inputs, as the codes do."""
    rank = module.tensors["svdquant_lora_a"].row_count if "svdquant_lora_a" in module.tensors else 1
    right = module.take("svdquant_lora_a", FLOATS, (max(rank, 1), codes.columns))
    left = module.take("svdquant_lora_b", FLOATS, (codes.rows, rank))
    if transform is not None:
        right = Computed("F32", right.shape, partial(_scaled_columns, right, transform.blocks))
    return left, right


def _scaled_columns(matrix: Tensor, factors: Tensor, start: int, stop: int) -> Array:
    return np.asarray(to_float(matrix.read_rows(start, stop), matrix.dtype) * factors.read_floats().ravel())


def _scalar(values: Tensor) -> Tensor:
    return cast(values, "F32").reshape()
