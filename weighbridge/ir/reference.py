"""The plain float64 decoder. It shares no code with the fast kernels, which are held against it."""

import numpy as np

from weighbridge.ir.dtypes import Array, round_up, to_float
from weighbridge.ir.scheme import FP8, FP8_E5M2, Element
from weighbridge.ir.tensor import Tensor
from weighbridge.ir.transform import Transform
from weighbridge.ir.weight import Codes, Packing, Weight, code_out_of_range


def decode_reference(weight: Weight, start: int = 0, stop: int | None = None) -> Array:
    """Rows `start` to `stop` of W."""
    stop = weight.shape[0] if stop is None else stop
    block = weight.output_transform.size if weight.output_transform else 1
    first, last = start - start % block, round_up(stop, block)
    with np.errstate(invalid="ignore", over="ignore"):
        values = decode_stored(weight, first, last)[:, : weight.used_columns]
        if weight.input_transform:
            values = apply_input_transform(weight.input_transform, values)[:, : weight.shape[1]]
        if weight.output_transform:
            values = apply_output_transform(weight.output_transform, values)[start - first : stop - first]
        if weight.residual:
            left, right = weight.residual
            values = values + _rows(left, start, stop) @ right.read_floats(np.float64)
    return values


def decode_stored(weight: Weight, start: int, stop: int) -> Array:
    """Rows `start` to `stop` of Q, the matrix before transforms and the residual."""
    scheme = weight.scheme
    cell_row = np.arange(start, stop) // (scheme.cell_rows or weight.shape[0])
    cell_column = np.arange(weight.codes.columns) // (scheme.cell_columns or weight.codes.columns)
    if weight.group_index is not None:
        cell_column = weight.group_index.read()

    def per_weight(cells: Tensor) -> Array:
        band = _rows(cells, int(cell_row[0]), int(cell_row[-1]) + 1)
        return np.asarray(band[cell_row - cell_row[0]].take(cell_column, axis=1))

    table = levels(scheme.element) if weight.codebook is None else weight.codebook.read_floats(np.float64)
    codes = unpack_reference(weight.codes, start, stop)
    if codes.min() < 0 or codes.max() >= len(table):
        raise code_out_of_range(weight.codes)
    values: Array = codes.astype(np.float64) if scheme.element.kind == "int" else table.take(codes)
    if weight.zeros is not None:
        values -= per_weight(weight.zeros)
    elif scheme.element.kind == "int":
        values -= scheme.element.midpoint
    values *= per_weight(weight.scales)
    if weight.centers is not None:
        values = values + per_weight(weight.centers)
    if weight.global_scale is not None:
        factor = weight.global_scale.values.read_floats(np.float64)
        factor = factor[start:stop, None] if scheme.global_scale == "row" else factor
        with np.errstate(divide="ignore"):
            values = values / factor if weight.global_scale.divides else values * factor
    return values


def levels(element: Element) -> Array:
    """The value of each code of an integer or minifloat element."""
    codes = np.arange(1 << element.bits)
    if element.kind == "int":
        return codes.astype(np.float64)
    magnitude = codes % element.midpoint
    exponent, mantissa = np.divmod(magnitude, 1 << element.mantissa_bits)
    if element.exponent_bits == 0:
        values = mantissa.astype(np.float64)
    else:
        bias = (1 << (element.exponent_bits - 1)) - 1
        fraction = mantissa / (1 << element.mantissa_bits)
        values = np.where(
            exponent == 0, fraction * 2.0 ** (1 - bias), (1 + fraction) * 2.0 ** (exponent - bias)
        )
    if element == FP8:
        values[magnitude == 0x7F] = np.nan
    if element == FP8_E5M2:
        values[exponent == 0x1F] = np.nan
    return np.where(codes >= element.midpoint, -values, values)


def unpack_reference(codes: Codes, start: int, stop: int) -> Array:
    """Rows `start` to `stop` of the codes, one integer each."""
    column = np.arange(codes.columns)
    position = column * codes.bits
    match codes.packing:
        case Packing.STREAM:
            stored = codes.tensor.read_rows(start, stop)
        case Packing.PADDED_WORDS:
            stored = codes.tensor.read_rows(start, stop)
            word, field = np.divmod(column, 32 // codes.bits)
            position = word * 32 + field * codes.bits
        case Packing.COLUMN_STREAM:
            stored = codes.tensor.read_columns(start, stop).T
        case Packing.SIGNED_BYTES:
            return codes.tensor.read_rows(start, stop).view(np.int8).astype(np.int16) + (
                1 << (codes.bits - 1)
            )
        case Packing.INTERLEAVED:
            row = np.arange(start, stop)
            words = codes.tensor.read_columns(start // 8, (stop + 7) // 8).view(np.uint32)
            nibble = np.array([0, 4, 1, 5, 2, 6, 3, 7], np.uint32)[row % 8]
            return np.asarray((words[:, row // 8 - start // 8] >> 4 * nibble) & 15).T
    # A code lies within two neighbouring bytes.
    data = np.ascontiguousarray(stored).view(np.uint8)
    pairs = data.astype(np.uint16)
    pairs[:, :-1] |= pairs[:, 1:] << 8
    return (pairs.take(position >> 3, axis=1) >> (position & 7).astype(np.uint16)) & ((1 << codes.bits) - 1)


def apply_input_transform(transform: Transform, values: Array) -> Array:
    blocks = values.reshape(len(values), -1, transform.size).transpose(1, 0, 2)
    return np.asarray(blocks @ transform.matrices()).transpose(1, 0, 2).reshape(values.shape)


def apply_output_transform(transform: Transform, values: Array) -> Array:
    """`values` starts at a block border. Output transforms repeat one matrix."""
    blocks = values.reshape(-1, transform.size, values.shape[1])
    return np.asarray(transform.matrices()[0] @ blocks).reshape(values.shape)


def _rows(tensor: Tensor, start: int, stop: int) -> Array:
    return to_float(tensor.read_rows(start, stop), tensor.dtype, np.float64)
