"""Codes from which a format subtracted their zero points, as their quantizer chose them.

GGUF holds 4 bits with zero points as 5 bits without. Each group then uses only 16 of the 32 levels, and a
weight that was clipped to those would seem to have missed its nearest code.
"""

import math
from dataclasses import replace

import numpy as np

from weighbridge.ir.dtypes import Array, ceil_div
from weighbridge.ir.scheme import Scheme, integer
from weighbridge.ir.tensor import Computed, InMemory, spans
from weighbridge.ir.weight import Codes, Packing, Weight
from weighbridge.kernels.codes import band_rows, code_range, read_stream
from weighbridge.kernels.fields import pack_fields, unpack_fields

_BLOCK, _LEAST_BITS = 32, 2


def narrowed(weight: Weight) -> Weight:
    """The same values in fewer bits with zero points. `weight` itself, if it was not widened in that way."""
    element, (rows, columns) = weight.scheme.element, weight.shape
    is_blocks = element.kind == "int" and weight.scheme == Scheme(element, 1, _BLOCK, "F16")
    if not is_blocks or columns % _BLOCK or weight.codes.columns != columns:
        return weight
    if np.ptp(_cells(weight, _BLOCK, 0, 1), axis=2).max() >= element.midpoint:
        return weight  # nearly every layer shows that in its first row
    scales = weight.scales.read()
    changes = np.flatnonzero((scales[:, 1:] != scales[:, :-1]).any(axis=0)) + 1
    repeats = math.gcd(scales.shape[1], *changes.tolist())
    width = repeats * _BLOCK
    lowest, highest = _ranges(weight, width)
    bits = max(int((highest - lowest).max()).bit_length(), _LEAST_BITS)
    if bits >= element.bits or int(highest.max() - lowest.min()) < 1 << bits:
        return weight
    row_bytes = ceil_div(columns * bits, 8)

    def produce(start: int, stop: int) -> Array:
        codes = _cells(weight, width, start, stop) - lowest[start:stop, :, None]
        return pack_fields(codes.reshape(-1, columns), bits, row_bytes)

    return replace(
        weight,
        scheme=Scheme(integer(bits), 1, width, "F16", "int"),
        codes=Codes(Computed("U8", (rows, row_bytes), produce), Packing.STREAM, bits, rows, columns),
        scales=InMemory("F16", np.ascontiguousarray(scales[:, ::repeats])),
        zeros=InMemory("U8", element.midpoint - lowest),
    )


def chosen_bits(weight: Weight) -> int:
    """Fewer than are stored, where the codes span just the whole range of a narrower integer."""
    element = weight.scheme.element
    if element.kind != "int":
        return element.bits
    low, high = code_range(weight.codes, enough=element.midpoint)
    bits = (high - low).bit_length()
    # A symmetric quantizer may leave the lowest code unused.
    return bits if bits >= _LEAST_BITS and high - low >= (1 << bits) - 2 else element.bits


def _ranges(weight: Weight, width: int) -> tuple[Array, Array]:
    """The lowest and the highest code of each group, with that of zero among them."""
    zero, runs = weight.scheme.element.midpoint, spans(0, weight.shape[0], band_rows(weight.codes))
    bands = (_cells(weight, width, *run) for run in runs)
    ends = [(band.min(axis=2, initial=zero), band.max(axis=2, initial=zero)) for band in bands]
    return np.concatenate([low for low, _ in ends]), np.concatenate([high for _, high in ends])


def _cells(weight: Weight, width: int, start: int, stop: int) -> Array:
    codes = unpack_fields(read_stream(weight.codes, start, stop), weight.codes.bits, weight.shape[1])
    return codes.reshape(stop - start, -1, width)
