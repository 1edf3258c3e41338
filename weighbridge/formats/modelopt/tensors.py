"""A ModelOpt module's tensors, and the KV-cache scales, to and from the common form."""

import re
from dataclasses import replace

from weighbridge.formats.common.fp4 import take_codes
from weighbridge.formats.common.reading import FLOATS, Module, Reader
from weighbridge.formats.modelopt.config import ALGORITHMS, SMOOTHED
from weighbridge.ir.checkpoint import KVCache
from weighbridge.ir.findings import UnsupportedError
from weighbridge.ir.scheme import FP4, FP8_STATIC, Scheme, TransformKind
from weighbridge.ir.tensor import InMemory, Tensor, cast
from weighbridge.ir.transform import Transform
from weighbridge.ir.weight import Codes, Packing, StaticScale, Weight
from weighbridge.kernels.codes import as_stream

_UNSUPPORTED_TENSORS = {
    re.compile(r"\.[kv]_proj\.[kv]_bias$"): "a KV-cache bias",
    re.compile(r"\.svdquant_lora_\w+$"): "an SVDQuant low-rank branch",
    re.compile(r"_quantizer\._pre_quant_scale$"): "a quantizer that was saved and not exported",
}


def refuse_unsupported_tensors(tensors: dict[str, Tensor]) -> None:
    for name, tensor in tensors.items():
        for pattern, meaning in _UNSUPPORTED_TENSORS.items():
            if pattern.search(name):
                raise UnsupportedError(f"{tensor.file}: {name}: ModelOpt with {meaning} is not supported")


def read_weight(module: Module, algorithm: str) -> Weight:
    scheme = ALGORITHMS[algorithm]
    if scheme.element == FP4:
        codes = take_codes(module, "weight", scheme.cell_columns)
    else:
        stored = module.take_matrix("weight", ("F8_E4M3",))
        codes = Codes(stored, Packing.STREAM, scheme.element.bits, stored.shape[0], stored.shape[1])
    scales = _take_scales(module, scheme, scheme.grid(codes.rows, codes.columns))
    input_scale = transform = None
    if scheme.activations and scheme.activations.static:
        input_scale = StaticScale(module.take_factor("input_scale"))
    else:
        module.discard("input_scale", f"{algorithm} has no static activation scale, and loaders drop it")
    if algorithm == SMOOTHED and "pre_quant_scale" in module.tensors:
        factors = module.take("pre_quant_scale", FLOATS, (codes.columns,))
        transform = Transform(TransformKind("diagonal", 1), factors.reshape(codes.columns, 1, 1))
    return Weight(
        module.name,
        (codes.rows, codes.columns),
        replace(scheme, scale_dtype=scales.dtype, input_transform=transform.kind if transform else None),
        codes,
        scales,
        global_scale=module.take_factor("weight_scale_2") if scheme.global_scale else None,
        input_transform=transform,
        input_scale=input_scale,
    )


def write_weight(weight: Weight) -> dict[str, Tensor]:
    scheme, codes = weight.scheme, weight.codes
    parts = {
        "weight": as_stream(codes, "U8" if scheme.element == FP4 else "F8_E4M3", codes.stream_bytes),
        "weight_scale": weight.scales.view(
            "U8" if scheme.is_microscaled else scheme.scale_dtype, _stored_shape(scheme, weight.scales.shape)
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


def read_kv_cache(reader: Reader) -> KVCache:
    """ModelOpt keeps each scale on the projection whose output it serves."""
    tensors = {}
    for name in reader.modules:
        parent, _, leaf = name.rpartition(".")
        for part in sorted(reader.modules[name].keys() & {"k_scale", "v_scale"}):
            with reader.source.surviving_damage():
                attention = parent if leaf.endswith("_proj") else name
                tensors[f"{attention}.{part}"] = reader.module(name).take(part, FLOATS, (1,))
    return KVCache(FP8_STATIC, tensors)


def write_kv_cache(cache: KVCache) -> dict[str, Tensor]:
    tensors = {}
    for name, scale in cache.tensors.items():
        attention, _, part = name.rpartition(".")
        tensors[f"{attention}.{part[0]}_proj.{part}"] = _scalar(scale)
    return tensors


def _take_scales(module: Module, scheme: Scheme, grid: tuple[int, int]) -> Tensor:
    if scheme.is_microscaled:
        return module.take("weight_scale", ("U8", "F8_E8M0"), grid).view("F8_E8M0")
    stored = module.tensors.get("weight_scale")
    if stored is not None and stored.shape == _stored_shape(scheme, grid):
        module.tensors["weight_scale"] = stored.reshape(*grid)
    return module.take("weight_scale", ("F8_E4M3",) if scheme.element == FP4 else FLOATS, grid)


def _stored_shape(scheme: Scheme, grid: tuple[int, ...]) -> tuple[int, ...]:
    shapes = {"tensor": (), "channel": grid[:1], "group": grid, "block": (grid[0], 1, grid[1], 1)}
    return shapes[scheme.granularity]


def _scalar(values: Tensor) -> Tensor:
    return cast(values, "F32").reshape()
