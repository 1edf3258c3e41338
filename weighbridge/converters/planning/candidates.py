"""The schemes worth offering to a target, best first. Nothing here knows a format or reads a value."""

import math
from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import product

from weighbridge.converters.planning.named_schemes import ANY_FLOAT, MXFP4, NVFP4, codebook_scheme
from weighbridge.ir.scheme import CODEBOOK3, FP8, WHOLE, Element, GlobalKind, Scheme, ZeroKind, integer

_COMMON_WIDTHS = (128, 64, 32, 16)
_WIDE_FLOATS = ("BF16", "F16", "F32")
# How integers find their zero: the kind of zero point, and whether a center takes its place.
_ORIGINS: tuple[tuple[ZeroKind | None, bool], ...] = (
    (None, False),
    ("int", False),
    ("float", False),
    ("int", True),
)


def code_keeping(
    sources: Collection[Scheme], dtype: str, narrow: bool, expert: bool
) -> Iterator[list[Scheme]]:
    """Schemes that might hold the sources' codes. Those of one list differ in their scales alone."""
    first = max(sources, key=lambda scheme: (scheme.element.bits, str(scheme), scheme.scale_dtype))
    if first.element.kind == "codebook":
        cells = (first.cell_rows, first.cell_columns)
        yield [Scheme(first.element, *cells, first.scale_dtype, centered=first.centered)]
        return
    stored = sorted({scheme.scale_dtype for scheme in sources})
    dtypes = dict.fromkeys(
        (*stored, dtype, *_WIDE_FLOATS, *(["F8_E4M3"] if first.element.kind == "float" else []))
    )
    globals_: dict[GlobalKind | None, None] = dict.fromkeys((first.global_scale, None, "tensor"))
    for (element, zero, centered), (height, width) in product(
        _codings(sources, first, narrow, expert), _cells(sources)
    ):
        yield [
            Scheme(element, height, width, scale_dtype, zero, global_scale, centered)
            for global_scale, scale_dtype in product(globals_, dtypes)
        ]


def _codings(
    sources: Collection[Scheme], widest: Scheme, narrow: bool, expert: bool
) -> list[tuple[Element, ZeroKind | None, bool]]:
    if widest.element.kind == "float":
        return [(element, None, False) for element in dict.fromkeys((widest.element, FP8))]
    bits = widest.element.bits
    widths = list(range(1, 9)) if narrow else [*range(bits, 9), *range(bits - 1, 0, -1)]
    # A format that gains nothing from narrowing keeps the source's form, and so its bytes.
    origins = _ORIGINS if narrow else tuple(dict.fromkeys(((widest.zero, widest.centered), *_ORIGINS)))
    codings = [(integer(width), zero, centered) for width, (zero, centered) in product(widths, origins)]
    if expert and not any(scheme.zero for scheme in sources):
        # Servers reject zero points in experts, so fewer bits must not bring them in.
        codings.sort(key=lambda coding: coding[1] is not None)
    return [*codings, (CODEBOOK3, None, True)]


def _cells(sources: Collection[Scheme]) -> list[tuple[int, int]]:
    height = math.gcd(*(scheme.cell_rows for scheme in sources))
    width = math.gcd(*(scheme.cell_columns for scheme in sources))
    return list(
        dict.fromkeys([(height, width), (1, width), *((1, split) for split in _COMMON_WIDTHS), (1, WHOLE)])
    )


def nearest_first(source: Scheme) -> list[Scheme]:
    """Schemes for new codes: those with no fewer bits first, and among them the most alike."""
    own = (
        source.cell_columns
        if source.cell_rows == 1 and source.cell_columns % 32 == 0
        else min(source.cell_columns, 128)
    )
    widths = dict.fromkeys((max(own, 32) if own else WHOLE, *_COMMON_WIDTHS, WHOLE))
    zeros = (None, "int") if source.element.kind != "int" or source.zero is None else ("int", None)
    options = [
        Scheme(integer(bits), 1, width, ANY_FLOAT, zero)
        for bits, zero, width in product((2, 3, 4, 8), zeros, widths)
    ]
    if source.element.kind == "int" and source.element.bits in (5, 6, 7):
        options = [
            replace(option, element=source.element) for option in options if option.element.bits == 8
        ] + options
    options += [MXFP4, NVFP4] if source.is_microscaled else [NVFP4, MXFP4]
    options += [Scheme(FP8, *cell, ANY_FLOAT) for cell in ((1, WHOLE), (128, 128), (WHOLE, WHOLE))]
    options += [codebook_scheme(128), replace(codebook_scheme(128), input_transform=None)]
    # Evenly spaced levels need a bit more than a fitted codebook to do as well.
    needed = source.element.bits + (source.element.kind == "codebook")
    kind = "int" if source.element.kind == "codebook" else source.element.kind

    def distance(option: Scheme) -> tuple[bool, int, bool]:
        return option.element.bits < needed, abs(option.element.bits - needed), option.element.kind != kind

    return sorted(options, key=distance)


def spellings(scheme: Scheme, dtype: str) -> Iterator[Scheme]:
    """The ways in which a format may store new codes of this scheme."""
    dtypes = (
        dict.fromkeys((dtype, *_WIDE_FLOATS)) if scheme.scale_dtype == ANY_FLOAT else (scheme.scale_dtype,)
    )
    globals_: dict[GlobalKind | None, None] = dict.fromkeys((scheme.global_scale, "tensor", None))
    for global_scale, scale_dtype in product(globals_, dtypes):
        yield replace(scheme, scale_dtype=scale_dtype, global_scale=global_scale)
    if scheme.zero == "int" and scheme.cell_rows == 1:
        yield from (replace(scheme, scale_dtype=scale_dtype, centered=True) for scale_dtype in dtypes)
