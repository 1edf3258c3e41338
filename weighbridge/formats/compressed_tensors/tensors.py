"""One module's tensors, to and from a Weight."""

from functools import partial

import numpy as np

from weighbridge.formats.common.reading import FLOATS, Module, is_plain_order
from weighbridge.formats.compressed_tensors.arguments import WeightArguments, storage_format
from weighbridge.ir.dtypes import DENSE_FLOATS, Array, ceil_div, round_to, to_float
from weighbridge.ir.findings import UnsupportedError, damaged
from weighbridge.ir.remembered import remembered
from weighbridge.ir.scheme import FP4, FP8, Activations, cell_grid, shared_scheme
from weighbridge.ir.tensor import Computed, InMemory, Tensor, mapped
from weighbridge.ir.weight import Codes, Packing, StaticScale, Weight
from weighbridge.kernels.codes import as_signed_bytes, as_stream
from weighbridge.kernels.decode import cell_values, read_group_index
from weighbridge.kernels.encode import CellParameters, encode_cells
from weighbridge.kernels.fields import PackedDownColumns, pack_down_columns, pack_fields, word_count

_ZERO_DTYPES = ("I8", "U8", "I16", "I32", "I64", "F8_E4M3", *FLOATS)
_ALL_ZERO = "a zero point of zeros, which a symmetric scheme does not use"


def stored_codes(parts: dict[str, Tensor]) -> Tensor | None:
    """The tensor that holds a module's codes, if the module is quantized."""
    if "weight_packed" in parts:
        return parts["weight_packed"]
    weight = parts.get("weight")
    if weight is None or len(weight.shape) < 2:
        return None
    return weight if "weight_scale" in parts or weight.dtype not in DENSE_FLOATS else None


def read_weight(
    module: Module, arguments: WeightArguments, padded_era: bool | None, headers_only: bool
) -> Weight:
    """`padded_era` tells the two packings of 3, 5, 6 and 7 bits apart, where the word count cannot."""
    element = arguments.element
    unrounded = None
    if "weight_packed" in module.tensors and element.kind == "int":
        codes = _packed_integers(module, arguments, padded_era, headers_only)
    elif "weight_packed" in module.tensors:
        packed = module.take_matrix("weight_packed", ("U8",))
        if packed.shape[1] * 8 % element.bits:
            raise module.fault(
                "tensor-shape", "weight_packed", f"rows hold no whole number of {element} codes"
            )
        codes = Codes(
            packed, Packing.STREAM, element.bits, packed.shape[0], packed.shape[1] * 8 // element.bits
        )
    else:
        coded = {"int": ("I8",), "float": ("F8_E4M3",) if element == FP8 else ()}[element.kind]
        stored = module.take_matrix("weight", (*coded, *FLOATS))
        rows, columns = stored.shape
        if stored.dtype in FLOATS:
            unrounded, stored = stored, stored.view("U8", (rows, stored.row_bytes))
        packing = Packing.SIGNED_BYTES if stored.dtype == "I8" else Packing.STREAM
        codes = Codes(stored, packing, element.bits, rows, columns)
    module.discard("weight_shape", "repeats the shape of the codes")

    grid = cell_grid(codes.rows, codes.columns, arguments.cell_rows, arguments.cell_columns)
    scales = _scales(module, arguments, grid, unrounded is not None)
    zeros = _zero_points(module, arguments, grid, codes.packing is Packing.PADDED_WORDS, headers_only)
    group_index = _group_index(module, arguments, codes.columns, headers_only)
    has_global = arguments.has_global_scale or (element == FP4 and arguments.cell_columns == 16)
    scheme = shared_scheme(
        element,
        arguments.cell_rows,
        arguments.cell_columns,
        scales.dtype,
        zero=None if zeros is None else "int",
        global_scale="tensor" if has_global else None,
        reordered=group_index is not None,
        activations=arguments.activations,
        output_activations=arguments.output_activations,
    )
    weight = partial(
        Weight,
        name=module.name,
        shape=(codes.rows, codes.columns),
        scheme=scheme,
        scales=scales,
        zeros=zeros,
        global_scale=module.take_factor("weight_global_scale", divides=True) if has_global else None,
        group_index=group_index,
        input_scale=_static_scale(module, "input", arguments.activations),
        output_scale=_static_scale(module, "output", arguments.output_activations),
    )
    if unrounded is not None:
        produce = partial(_round_as_the_loader_would, unrounded, weight(codes=codes))
        stream = Computed("U8", (codes.rows, codes.stream_bytes), produce)
        codes = Codes(stream, Packing.STREAM, element.bits, codes.rows, codes.columns)
    return weight(codes=codes)


def write_weight(weight: Weight) -> dict[str, Tensor]:
    scheme, codes, bits = weight.scheme, weight.codes, weight.scheme.element.bits
    stored_as = storage_format(scheme)
    if stored_as == "pack-quantized":
        parts = {"weight_packed": as_stream(codes, "I32", word_count(codes.columns, bits))}
        parts["weight_shape"] = _shape_tensor(weight.shape)
    elif stored_as == "int-quantized":
        parts = {"weight": as_signed_bytes(codes)}
    elif scheme.element == FP8:
        parts = {"weight": as_stream(codes, "F8_E4M3", codes.columns)}
    else:
        parts = {"weight_packed": as_stream(codes, "U8", codes.stream_bytes)}
    cells = (1,) if scheme.granularity == "tensor" else weight.scales.shape
    parts["weight_scale"] = weight.scales.view("U8" if scheme.is_microscaled else scheme.scale_dtype, cells)
    if weight.zeros is not None:
        if stored_as == "pack-quantized" and scheme.cell_rows == 1:
            parts["weight_zero_point"] = pack_down_columns(weight.zeros, bits)
        else:
            signed = mapped(weight.zeros, "I8", partial(_shifted, offset=-scheme.element.midpoint))
            parts["weight_zero_point"] = signed.reshape(*cells)
    if weight.global_scale is not None:
        parts["weight_global_scale"] = weight.global_scale.values
    for side, activations, static in (
        ("input", scheme.activations, weight.input_scale),
        ("output", scheme.output_activations, weight.output_scale),
    ):
        if activations and static:
            parts[_static_scale_name(side, activations)] = static.scale.values
            if static.zero is not None:
                parts[f"{side}_zero_point"] = static.zero
    return parts


@remembered
def _shape_tensor(shape: tuple[int, int]) -> Tensor:
    return InMemory("I64", shape)


def packing_era(parts: dict[str, Tensor], bits: int) -> bool | None:
    """Whether a module's word count shows the padded packing, or None if it fits both or neither."""
    packed, shape = parts.get("weight_packed"), parts.get("weight_shape")
    if (
        packed is None
        or shape is None
        or shape.shape != (2,)
        or len(packed.shape) != 2
        or shape.dtype[0] != "I"
    ):
        return None
    columns = int(shape.read()[1])
    gapless, padded = (packed.shape[1] == count for count in _word_counts(columns, bits))
    return None if gapless == padded else padded


def _word_counts(columns: int, bits: int) -> tuple[int, int]:
    return word_count(columns, bits), ceil_div(columns, 32 // bits)


def _packed_integers(
    module: Module, arguments: WeightArguments, padded_era: bool | None, headers_only: bool
) -> Codes:
    bits = arguments.element.bits
    packed = module.take_matrix("weight_packed", ("I32",))
    shape = module.take("weight_shape", ("I64", "I32"), (2,))
    if headers_only:
        rows, columns = packed.shape[0], _columns_from_headers(module, arguments, packed.shape[1])
    else:
        rows, columns = shape.read().tolist()
    gapless, padded = _word_counts(columns, bits)
    if rows != packed.shape[0] or columns < 1 or packed.shape[1] not in (gapless, padded):
        message = f"the shape does not fit {rows} x {columns} codes of the config's {bits} bits"
        raise module.fault(
            "tensor-shape", "weight_packed", message, packed, [rows, gapless], list(packed.shape)
        )
    is_padded = packed.shape[1] != gapless
    if gapless == padded and 32 % bits and gapless > 1 and not headers_only:
        if padded_era is None:
            raise UnsupportedError(
                f"{packed.file}: {module.name}: at this width the two packings of {bits}-bit codes look "
                'alike. Add "version" to quantization_config, with the compressed-tensors release that '
                "wrote the file."
            )
        is_padded = padded_era
    return Codes(packed, Packing.PADDED_WORDS if is_padded else Packing.STREAM, bits, rows, columns)


def _columns_from_headers(module: Module, arguments: WeightArguments, words: int) -> int:
    scales, bits = module.tensors.get("weight_scale"), arguments.element.bits
    if scales is not None and len(scales.shape) == 2:
        columns = scales.shape[1] * arguments.cell_columns
        if words in _word_counts(columns, bits):
            return columns
    return words * 32 // bits


def _scales(module: Module, arguments: WeightArguments, grid: tuple[int, int], uncompressed: bool) -> Tensor:
    dtypes: tuple[str, ...] = FLOATS
    if arguments.element.kind == "float" and arguments.cell_rows == 1 and arguments.cell_columns in (16, 32):
        small = ("F8_E4M3",) if arguments.cell_columns == 16 else ("U8", "F8_E8M0")
        dtypes = (*small, *FLOATS) if uncompressed or arguments.element == FP8 else small
    scales = module.take("weight_scale", dtypes, grid)
    return scales.view("F8_E8M0") if scales.dtype == "U8" else scales


def _zero_points(
    module: Module, arguments: WeightArguments, grid: tuple[int, int], padded: bool, headers_only: bool
) -> Tensor | None:
    part, bits = "weight_zero_point", arguments.element.bits
    is_symmetric = arguments.symmetric or arguments.element.kind == "float"
    if arguments.symmetric and part not in module.tensors:
        return None
    stored = module.tensors.get(part)
    if stored is not None and stored.dtype == "I32" and arguments.cell_rows == 1 and stored.shape != grid:
        words = module.take(part, ("I32",), (_word_counts(grid[0], bits)[padded], grid[1]))
        zeros: Tensor = PackedDownColumns(words, bits, grid[0], padded)
    else:
        signed = module.take(part, _ZERO_DTYPES, grid)
        zeros = mapped(signed, "U8", partial(_unsigned_zeros, module=module.name, stored=signed, bits=bits))
    if not is_symmetric:
        return zeros
    if not headers_only and (zeros.read() != arguments.element.midpoint).any():
        raise module.fault(
            "tensor-unexpected", part, "the scheme has no zero points, yet these are not zero", stored
        )
    module.leave_out(part, _ALL_ZERO)
    return None


def _unsigned_zeros(values: Array, module: str, stored: Tensor, bits: int) -> Array:
    zeros: Array = to_float(values, stored.dtype) + (1 << (bits - 1))
    if not ((zeros >= 0) & (zeros < 1 << bits) & (zeros == np.rint(zeros))).all():
        message = f"zero points lie outside the range of {bits}-bit integers"
        raise damaged("zero-point-invalid", message, file=stored.file, tensor=f"{module}.weight_zero_point")
    return zeros


def _shifted(values: Array, offset: int) -> Array:
    return values.astype(np.int16) + offset


def _group_index(
    module: Module, arguments: WeightArguments, columns: int, headers_only: bool
) -> Tensor | None:
    if "weight_g_idx" not in module.tensors and not arguments.needs_group_index:
        return None
    index = module.take("weight_g_idx", ("I32", "I64"), (columns,))
    if headers_only or not ((index.read() == -1).any() or is_plain_order(index, arguments.cell_columns)):
        return index
    module.leave_out("weight_g_idx", "lists the columns in their plain order")
    return None


def _static_scale_name(side: str, activations: Activations) -> str:
    return f"{side}_global_scale" if activations.granularity == "group" else f"{side}_scale"


def _static_scale(module: Module, side: str, activations: Activations | None) -> StaticScale | None:
    if activations is None or not activations.static:
        return None
    part = _static_scale_name(side, activations)
    stored = module.tensors.get(part)
    length = stored.size if stored is not None and activations.granularity not in ("tensor", "group") else 1
    scale = module.take_factor(part, divides=activations.granularity == "group", length=length)
    if activations.symmetric:
        module.discard(f"{side}_zero_point", _ALL_ZERO)
        return StaticScale(scale)
    return StaticScale(scale, module.take(f"{side}_zero_point", _ZERO_DTYPES, (length,)))


def _round_as_the_loader_would(unrounded: Tensor, weight: Weight, start: int, stop: int) -> Array:
    """An uncompressed checkpoint keeps float weights beside their scales, and rounds them as it runs."""
    scheme, columns = weight.scheme, weight.shape[1]
    index = read_group_index(weight)
    index = np.arange(columns) // (scheme.cell_columns or columns) if index is None else index
    steps = cell_values(weight, weight.scales, start, stop)[:, index]
    same_dtype = unrounded.dtype == scheme.scale_dtype and weight.global_scale is None
    if weight.global_scale is not None:
        steps = steps / weight.global_scale.values.read_floats()

    def in_library_precision(values: Array) -> Array:
        return to_float(round_to(values, unrounded.dtype), unrounded.dtype) if same_dtype else values

    with np.errstate(all="ignore"):
        scaled = in_library_precision(to_float(unrounded.read_rows(start, stop), unrounded.dtype) / steps)
    if weight.zeros is not None:
        zeros = cell_values(weight, weight.zeros, start, stop)[:, index] - scheme.element.midpoint
        scaled = in_library_precision(scaled + zeros)
    ones = np.ones(len(scaled), np.float32)
    codes, _ = encode_cells(np.nan_to_num(scaled), scheme.element, CellParameters(ones, ones))
    return pack_fields(codes, scheme.element.bits, weight.codes.stream_bytes)
