"""auto-round's NVFP4, MXFP4, MXFP8 and block FP8 modules."""

from dataclasses import replace

from weighbridge.formats.auto_round.config import Config, Declared
from weighbridge.formats.common.fp4 import take_codes
from weighbridge.formats.common.reading import FLOATS, Module
from weighbridge.ir.scheme import FP4, FP8, Activations, Scheme
from weighbridge.ir.weight import Codes, Packing, StaticScale, Weight

_ELEMENTS = {4: FP4, 8: FP8}
# By how a `data_type` starts.
_SCALE_DTYPES = {"mx_fp": "F8_E8M0", "nv_fp": "F8_E4M3", "fp": None, "block_fp": None}


def read_floats(module: Module, declared: Declared, config: Config) -> Weight:
    if declared.is_dense:
        declared = config.default
    scheme = _scheme(declared, config)
    if scheme.element == FP4:
        codes = take_codes(module, "weight_packed", scheme.cell_columns)
    else:
        stored = module.take_matrix("weight", ("F8_E4M3",))
        codes = Codes(stored, Packing.STREAM, FP8.bits, stored.shape[0], stored.shape[1])
    grid = scheme.grid(codes.rows, codes.columns)
    if scheme.granularity == "block":
        scales = module.take("weight_scale_inv", FLOATS, grid)
    else:
        scales = module.take("weight_scale", ("U8", scheme.scale_dtype), grid).view(scheme.scale_dtype)
    is_static = scheme.activations is not None and scheme.activations.static
    if not is_static:
        module.discard("input_global_scale", "the config does not quantize this layer's activations")
    return Weight(
        module.name,
        (codes.rows, codes.columns),
        replace(scheme, scale_dtype=scales.dtype),
        codes,
        scales,
        global_scale=module.take_factor("weight_global_scale", divides=True) if scheme.global_scale else None,
        input_scale=StaticScale(module.take_factor("input_global_scale", divides=True))
        if is_static
        else None,
    )


def _scheme(declared: Declared, config: Config) -> Scheme:
    settings, inputs = declared.settings, None
    if bits := declared.activation_bits:
        dtype = _scale_dtype(declared, "act_data_type", bits, config)
        size = settings.integer("act_group_size", least=-1)
        if size < 1 or not settings.flag("act_dynamic", True):
            raise config.unsupported("quantization of activations other than dynamic, in groups,")
        inputs = Activations(_ELEMENTS[bits], "group", size, static=dtype == "F8_E4M3", scale_dtype=dtype)
    dtype = _scale_dtype(declared, "data_type", declared.bits, config)
    element = _ELEMENTS[declared.bits]
    if dtype is not None:
        width, has_global = settings.integer("group_size", least=1), dtype == "F8_E4M3"
        return Scheme(
            element, 1, width, dtype, global_scale="tensor" if has_global else None, activations=inputs
        )
    sides = settings.values.get("group_size")
    if not isinstance(sides, list):
        raise config.unsupported("FP8 other than in blocks")
    if len(sides) != 2 or not all(type(side) is int and 1 < side < 2**20 for side in sides):
        raise settings.invalid(f"{settings.where}.group_size must be the two sides of a block", sides)
    return Scheme(element, sides[0], sides[1], "F32", activations=inputs)


def _scale_dtype(declared: Declared, key: str, bits: int, config: Config) -> str | None:
    kind = declared.settings.text(key)
    start = next((start for start in _SCALE_DTYPES if kind.startswith(start)), None)
    widths = {"mx_fp": (4, 8), "nv_fp": (4,)}.get(start or "", (8,))
    if start is None or bits not in widths or "e5m" in kind:
        raise config.unsupported(f"{key} {kind[:80]!r} of {bits} bits")
    return _SCALE_DTYPES[start]
