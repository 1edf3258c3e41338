"""The names that `--scheme` takes."""

import re
from dataclasses import replace

from weighbridge.ir.findings import WeighbridgeError
from weighbridge.ir.scheme import (
    CODEBOOK3,
    FP4,
    FP8,
    FP8_DYNAMIC,
    FP8_STATIC,
    MXFP4_ACTIVATIONS,
    NVFP4_ACTIVATIONS,
    WHOLE,
    Activations,
    Scheme,
    TransformKind,
    affine,
    integer,
)

# As a scale dtype: whichever wide float the target stores.
ANY_FLOAT = "F32"
ROTOR = TransformKind("rotor", 3, (1337, 1.0))
NVFP4 = Scheme(FP4, 1, 16, "F8_E4M3", global_scale="tensor")
MXFP4 = Scheme(FP4, 1, 32, "F8_E8M0")
_MXFP8 = Scheme(FP8, 1, 32, "F8_E8M0")
_FP8_CHANNEL = Scheme(FP8, 1, WHOLE, ANY_FLOAT)

_NAMED = {
    "fp8": replace(_FP8_CHANNEL, activations=FP8_DYNAMIC),
    "fp8-dynamic": replace(_FP8_CHANNEL, activations=FP8_DYNAMIC),
    "fp8-static": Scheme(FP8, WHOLE, WHOLE, ANY_FLOAT, activations=FP8_STATIC),
    "fp8-block": Scheme(FP8, 128, 128, ANY_FLOAT, activations=Activations(FP8, "group", 128)),
    "fp8a16": _FP8_CHANNEL,
    "fp8a16-tensor": Scheme(FP8, WHOLE, WHOLE, ANY_FLOAT),
    "nvfp4": replace(NVFP4, activations=NVFP4_ACTIVATIONS),
    "nvfp4a16": NVFP4,
    "mxfp4": replace(MXFP4, activations=MXFP4_ACTIVATIONS),
    "mxfp4a16": MXFP4,
    "mxfp8": replace(_MXFP8, activations=replace(MXFP4_ACTIVATIONS, element=FP8)),
    "mxfp8a16": _MXFP8,
    **{f"q{bits}_0": Scheme(integer(bits), 1, 32, ANY_FLOAT) for bits in (4, 5, 8)},
    **{f"q{bits}_1": affine(bits, 32, ANY_FLOAT) for bits in (4, 5)},
}
_INTEGER = re.compile(r"w([2-8])a(8|16)(?:-(?:g([1-9]\d{0,5})|(channel)))?(?:-(a?sym))?")
_READ_ONLY = re.compile(r"(q[2-6]-k|iq[1-4]|tq[12])(-\w{1,3})?")
_ROTORQUANT = re.compile(r"rotorquant(?:-g([1-9]\d{0,5}))?(?:-rank(\d{1,3}))?")


def parse_scheme(name: str) -> Scheme:
    text = name.strip().lower().replace("_", "-")
    if named := _NAMED.get(text) or _NAMED.get(text.replace("-", "_")):
        return named
    if _READ_ONLY.fullmatch(text):
        raise WeighbridgeError(
            f"--scheme {name}: Weighbridge reads K-quants and I-quants, and writes none. Convert to a .gguf "
            f"file without a scheme, and run `llama-quantize IN OUT {text.upper().replace('-', '_')}`."
        )
    if match := _INTEGER.fullmatch(text):
        bits, activation_bits = int(match[1]), int(match[2])
        per_channel = match[4] or (bits == activation_bits and not match[3])
        scheme = Scheme(
            integer(bits),
            1,
            WHOLE if per_channel else int(match[3] or 128),
            ANY_FLOAT,
            zero="int" if match[5] == "asym" else None,
            activations=Activations(integer(8), "token") if activation_bits == 8 else None,
        )
    elif match := _ROTORQUANT.fullmatch(text):
        scheme = codebook_scheme(int(match[1] or 128), int(match[2] or 0))
    else:
        raise WeighbridgeError(
            f"{name!r} is not a scheme. Integer schemes have 2 to 8 bits and read like w4a16-g64, "
            f"w4a16-g128-asym, w8a16-channel or w8a8. The others are {', '.join(_NAMED)} "
            "and rotorquant[-gN][-rankN]."
        )
    if scheme.cell_columns % 8:
        raise WeighbridgeError(f"--scheme {name}: the group size must be a multiple of 8")
    return scheme


def integer_name(scheme: Scheme) -> str:
    """What `--scheme` calls integers of this width, in these groups."""
    cells = f"g{scheme.cell_columns}" if scheme.cell_columns else "channel"
    return f"w{scheme.element.bits}a{8 if scheme.activations else 16}-{cells}{'-asym' if scheme.zero else ''}"


def codebook_scheme(width: int, rank: int = 0) -> Scheme:
    return Scheme(CODEBOOK3, 1, width, "F16", centered=True, residual_rank=rank, input_transform=ROTOR)
