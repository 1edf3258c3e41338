"""Rows of GGUF blocks as a weight's codes, scales and centers.

Each function takes uint8 `[blocks, bytes]`, and gives one row for each block.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from weighbridge.ir.dtypes import NUMPY, Array
from weighbridge.ir.scheme import FP4, Element, Scheme, integer
from weighbridge.ir.tensor import RUN_BYTES, TILE_BYTES, InMemory, Tensor, constant
from weighbridge.ir.weight import Codes, Packing, Weight, affine_weight
from weighbridge.kernels.codes import recode
from weighbridge.storage.containers.gguf import TENSOR_TYPES

Field = Callable[[Array], Array]


@dataclass(frozen=True)
class _Layout:
    element: Element
    cell: int
    # A bit stream for each block.
    codes: Field
    scales: Field
    scale_dtype: str = "F32"
    centers: Field | None = None
    codebook: tuple[float, ...] = ()
    vector_coded: bool = False
    # The code of 0, where that is not the midpoint.
    zero: int | None = None


def read_weight(name: str, blocks: Tensor, type_name: str) -> Weight:
    """`blocks` is U8 `[rows, bytes]`."""
    layout, kind = _LAYOUTS[type_name], TENSOR_TYPES[type_name]
    rows, columns = blocks.shape[0], blocks.shape[1] // kind.block_bytes * kind.block_weights
    bits, cells = layout.element.bits, columns // layout.cell
    # NumPy unpacks the types of larger blocks, with temporaries of several bytes a weight.
    part = partial(
        _Part, blocks, kind.block_bytes, RUN_BYTES if kind.block_weights <= 64 else TILE_BYTES // 2
    )
    codes = Codes(part("U8", columns * bits // 8, layout.codes), Packing.STREAM, bits, rows, columns)
    scales = part(layout.scale_dtype, cells, layout.scales)
    if layout.centers:
        return affine_weight(name, codes, layout.cell, scales, part(scales.dtype, cells, layout.centers))
    scheme = Scheme(layout.element, 1, layout.cell, layout.scale_dtype)
    if layout.zero is not None:
        zeros = constant("U8", scales.shape, layout.zero)
        return Weight(name, (rows, columns), replace(scheme, zero="int"), codes, scales, zeros)
    codebook = InMemory("F32", layout.codebook) if layout.codebook else None
    return Weight(
        name, (rows, columns), scheme, codes, scales, codebook=codebook, vector_coded=layout.vector_coded
    )


class _Part(Tensor):
    __slots__ = ("block_bytes", "blocks", "field", "run_bytes")

    def __init__(
        self, blocks: Tensor, block_bytes: int, run_bytes: int, dtype: str, width: int, field: Field
    ) -> None:
        super().__init__(dtype, (blocks.shape[0], width))
        self.blocks, self.block_bytes, self.run_bytes, self.field = blocks, block_bytes, run_bytes, field

    @property
    def file(self) -> str | None:
        return self.blocks.file

    def read_rows(self, start: int, stop: int) -> Array:
        """The scales are a small part of the blocks, so many rows of them are taken a few at a time."""
        step = self._most_rows
        if stop - start <= step:
            return self._of(self.blocks.read_rows(start, stop))
        result = np.empty((stop - start, self.row_bytes), np.uint8)
        for index, run in enumerate(self.blocks.runs(start, stop, step)):
            result[index * step : (index + 1) * step] = self._of(run).view(np.uint8)
        return result.view(NUMPY[self.dtype])

    def runs(self, start: int, stop: int, step: int) -> Iterator[Array]:
        if step > 2 * self._most_rows:
            return super().runs(start, stop, step)
        return map(self._of, self.blocks.runs(start, stop, step))

    def pick_rows(self, rows: Sequence[int]) -> Array:
        return self._of(self.blocks.pick_rows(rows))

    @property
    def _most_rows(self) -> int:
        return max(self.run_bytes // self.blocks.row_bytes, 1)

    def _of(self, rows: Array) -> Array:
        with np.errstate(invalid="ignore", over="ignore"):
            part = self.field(np.ascontiguousarray(rows).reshape(-1, self.block_bytes))
        return np.ascontiguousarray(part).view(NUMPY[self.dtype]).reshape(len(rows), -1)


def _half(blocks: Array, at: int = 0) -> Array:
    return blocks[:, at : at + 2].view(np.float16)


def _float(blocks: Array, at: int) -> Array:
    return _half(blocks, at).astype(np.float32)


def _fields(data: Array, bits: int, run: int) -> Array:
    """In each `run` of bytes, first the lowest field of every byte, then the next."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    fields: Array = data.reshape(len(data), -1, 1, run) >> shifts & np.uint8((1 << bits) - 1)
    return fields.reshape(len(data), -1)


def _stream(codes: Array, bits: int) -> Array:
    return recode(np.ascontiguousarray(codes).reshape(1, -1), codes.size, 8, bits, 0)


def _nibbles(blocks: Array, at: int, run: int = 16) -> Array:
    """The stream of the codes from byte `at` on, where a run's byte j holds its codes j and j + `run`."""
    from weighbridge.kernels.cpu.nibbles import nibble_kernel

    stream = np.empty((len(blocks), blocks.shape[1] - at), np.uint8)
    nibble_kernel(run, False)(blocks[:, at:], stream)
    return stream


def _five_bits(blocks: Array, at: int) -> Array:
    fifths = np.unpackbits(blocks[:, at : at + 4], axis=1, bitorder="little")
    return _stream(_fields(blocks[:, at + 4 :], 4, 16) | fifths << 4, 5)


def _q3_k_scales(blocks: Array) -> Array:
    steps = _fields(blocks[:, 96:104], 4, 8) | _fields(blocks[:, 104:108], 2, 4) << 4
    return np.asarray(_float(blocks, 108) * (steps.view(np.int8) - 32))


def _six_bits(blocks: Array, of_centers: bool) -> Array:
    """The eight scales or centers of Q4_K and Q5_K."""
    own, rest = blocks[:, 8:12] if of_centers else blocks[:, 4:8], blocks[:, 12:16]
    steps = np.concatenate([own & 63, (rest >> 4 if of_centers else rest & 15) | own >> 6 << 4], axis=1)
    return np.asarray((-_float(blocks, 2) if of_centers else _float(blocks, 0)) * steps)


def _iq4_xs_scales(blocks: Array) -> Array:
    steps = _fields(blocks[:, 4:8], 4, 1) | _fields(blocks[:, 2:4], 2, 1) << 4
    return np.asarray(_float(blocks, 0) * (steps.view(np.int8) - 32))


def _ternary(blocks: Array) -> Array:
    """TQ1_0: a byte is a fraction of 256, whose digits in base 3 are the codes."""
    runs = []
    for data, digits in ((blocks[:, :32], 5), (blocks[:, 32:48], 5), (blocks[:, 48:52], 4)):
        runs += [(data * np.uint8(3**digit)).astype(np.uint16) * 3 >> 8 for digit in range(digits)]
    return _stream(np.concatenate(runs, axis=1).astype(np.uint8) + np.uint8(1), 2)


def _nvfp4_scales(blocks: Array) -> Array:
    """llama.cpp ignores the sign bit, and takes NaN for zero."""
    scales = blocks[:, :4]
    return np.where(scales == 0x7F, np.uint8(0), scales & 0x7F)


def _dequantized(type_name: str, blocks: Array) -> Array:
    import gguf

    return np.asarray(gguf.dequantize(blocks, gguf.GGMLQuantizationType[type_name]), np.float32)


@dataclass(frozen=True)
class _Lattice:
    """IQ1 to IQ3: an index picks several weights from a table in the `gguf` package.

    Every weight there is one of a few levels times its cell's scale, so these are codebooks to us.
    """

    type_name: str
    cell: int
    magnitudes: tuple[float, ...]
    # The level of every weight under the index 0.
    first: float
    # Which bits of a block belong to its scales.
    scale_bits: bytes

    @property
    def levels(self) -> Array:
        return np.array([*(-level for level in self.magnitudes[::-1]), *self.magnitudes], np.float32)

    def scales(self, blocks: Array) -> Array:
        bare = blocks & np.frombuffer(self.scale_bits, np.uint8)
        return _dequantized(self.type_name, bare)[:, :: self.cell] / np.float32(self.first)

    def codes(self, blocks: Array) -> Array:
        scales, levels = self.scales(blocks).repeat(self.cell, axis=1), self.levels
        found = _dequantized(self.type_name, blocks) / np.where(scales == 0, 1, scales)
        nearest = np.searchsorted((levels[1:] + levels[:-1]) / 2, found)
        return _stream(nearest.astype(np.uint8), (len(levels) - 1).bit_length())

    def layout(self) -> _Layout:
        levels = self.levels.tolist()
        element = Element("codebook", (len(levels) - 1).bit_length())
        codebook = (*levels, *levels[-1:] * ((1 << element.bits) - len(levels)))
        return _Layout(element, self.cell, self.codes, self.scales, codebook=codebook, vector_coded=True)


_ALL, _TOP = b"\xff", b"\xf0"
_IQ1, _IQ2 = (0.125, 0.875, 1.125), (8, 25, 43)
_LATTICES = (
    _Lattice("IQ1_S", 32, _IQ1, -0.875, _ALL * 2 + bytes(32) + b"\x00\x70" * 8),
    _Lattice("IQ1_M", 16, _IQ1, -0.875, bytes(48) + _ALL * 8),
    _Lattice("IQ2_XXS", 32, _IQ2, 8, _ALL * 2 + (bytes(7) + _TOP) * 8),
    _Lattice("IQ2_XS", 16, _IQ2, 8, _ALL * 2 + bytes(64) + _ALL * 8),
    _Lattice("IQ2_S", 16, _IQ2, 8, _ALL * 2 + bytes(72) + _ALL * 8),
    _Lattice("IQ3_XXS", 32, (4, 12, 20, 28, 36, 44, 52, 62), 4, _ALL * 2 + bytes(64) + (bytes(3) + _TOP) * 8),
    _Lattice("IQ3_S", 32, (1, 3, 5, 7, 9, 11, 13, 15), 1, _ALL * 2 + bytes(104) + _ALL * 4),
)
_IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_IQ4_CODES = Element("codebook", 4)
_K_SCALES, _K_CENTERS = (partial(_six_bits, of_centers=of_centers) for of_centers in (False, True))
_LAYOUTS = {
    "Q4_0": _Layout(integer(4), 32, partial(_nibbles, at=2), _half, "F16"),
    "Q4_1": _Layout(integer(4), 32, partial(_nibbles, at=4), _half, "F16", partial(_half, at=2)),
    "Q5_0": _Layout(integer(5), 32, partial(_five_bits, at=2), _half, "F16"),
    "Q5_1": _Layout(integer(5), 32, partial(_five_bits, at=4), _half, "F16", partial(_half, at=2)),
    "Q8_0": _Layout(integer(8), 32, lambda b: b[:, 2:] ^ np.uint8(0x80), _half, "F16"),
    "Q2_K": _Layout(
        integer(2),
        16,
        lambda b: _stream(_fields(b[:, 16:80], 2, 32), 2),
        lambda b: _float(b, 80) * (b[:, :16] & 15),
        centers=lambda b: -_float(b, 82) * (b[:, :16] >> 4),
    ),
    "Q3_K": _Layout(
        integer(3),
        16,
        lambda b: _stream(_fields(b[:, 32:96], 2, 32) | _fields(b[:, :32], 1, 32) << 2, 3),
        _q3_k_scales,
    ),
    "Q4_K": _Layout(
        integer(4), 32, lambda b: _stream(_fields(b[:, 16:], 4, 32), 4), _K_SCALES, "F32", _K_CENTERS
    ),
    "Q5_K": _Layout(
        integer(5),
        32,
        lambda b: _stream(_fields(b[:, 48:], 4, 32) | _fields(b[:, 16:48], 1, 32) << 4, 5),
        _K_SCALES,
        centers=_K_CENTERS,
    ),
    "Q6_K": _Layout(
        integer(6),
        16,
        lambda b: _stream(_fields(b[:, :128], 4, 64) | _fields(b[:, 128:192], 2, 32) << 4, 6),
        lambda b: _float(b, 208) * b[:, 192:208].view(np.int8),
    ),
    "IQ4_NL": _Layout(_IQ4_CODES, 32, partial(_nibbles, at=2), _half, "F16", codebook=_IQ4),
    "IQ4_XS": _Layout(_IQ4_CODES, 32, partial(_nibbles, at=8), _iq4_xs_scales, codebook=_IQ4),
    "MXFP4": _Layout(FP4, 32, partial(_nibbles, at=1), lambda b: b[:, :1], "F8_E8M0"),
    "NVFP4": _Layout(FP4, 16, partial(_nibbles, at=4, run=8), _nvfp4_scales, "F8_E4M3"),
    "TQ1_0": _Layout(integer(2), 256, _ternary, partial(_half, at=52), "F16"),
    "TQ2_0": _Layout(
        integer(2), 256, lambda b: _stream(_fields(b[:, :64], 2, 32), 2), partial(_half, at=64), "F16", zero=1
    ),
    "Q1_0": _Layout(Element("codebook", 1), 128, lambda b: b[:, 2:], _half, "F16", codebook=(-1, 1)),
} | {lattice.type_name: lattice.layout() for lattice in _LATTICES}
