"""ModelOpt's algorithms, as schemes."""

from dataclasses import replace

from weighbridge.formats.common.settings import Settings
from weighbridge.ir.findings import UnsupportedError
from weighbridge.ir.scheme import (
    FP4,
    FP8,
    FP8_DYNAMIC,
    FP8_STATIC,
    MXFP4_ACTIVATIONS,
    NVFP4_ACTIVATIONS,
    WHOLE,
    Activations,
    Scheme,
    integer,
)

MIXED = "MIXED_PRECISION"
# The one written algorithm whose modules may scale each input column.
SMOOTHED = "NVFP4_AWQ"
LOW_RANK = "NVFP4_SVD"
# All whose modules may.
SMOOTHING = (SMOOTHED, LOW_RANK, "W4A16_AWQ", "W4A8_AWQ", "W8A8_SQ_PER_CHANNEL")

_NVFP4 = Scheme(FP4, 1, 16, "F8_E4M3", global_scale="tensor")
_MXFP4 = Scheme(FP4, 1, 32, "F8_E8M0")
_INT4, _INT8 = (Scheme(integer(bits), 1, WHOLE, "F32") for bits in (4, 8))
WRITTEN = {
    "NVFP4": replace(_NVFP4, activations=NVFP4_ACTIVATIONS),
    "W4A16_NVFP4": _NVFP4,
    SMOOTHED: replace(_NVFP4, activations=NVFP4_ACTIVATIONS),
    "FP8": Scheme(FP8, WHOLE, WHOLE, "F32", activations=FP8_STATIC),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme(FP8, 1, WHOLE, "F32", activations=FP8_DYNAMIC),
    "FP8_PB_WO": Scheme(FP8, 128, 128, "F32", activations=Activations(FP8, "group", 128)),
    "MXFP8": Scheme(FP8, 1, 32, "F8_E8M0", activations=Activations(FP8, "group", 32, scale_dtype="F8_E8M0")),
}
# These have no usual group size, so the config must give one.
_GROUPED = {"W4A16_AWQ": _INT4, "W4A8_AWQ": replace(_INT4, activations=FP8_STATIC), "INT8_PB_WO": _INT8}
_READ = {
    **WRITTEN,
    **_GROUPED,
    LOW_RANK: WRITTEN[SMOOTHED],
    "FP8_BLOCK_SCALES": WRITTEN["FP8_PB_WO"],
    "MXFP4": replace(_MXFP4, activations=MXFP4_ACTIVATIONS),
    "W4A16_MXFP4": _MXFP4,
    "W4A8_MXFP4_FP8": replace(_MXFP4, activations=FP8_STATIC),
    "W4A8_NVFP4_FP8": replace(_NVFP4, cell_columns=32, activations=FP8_STATIC),
    "W8A16": _INT8,
    "W8A8_SQ_PER_CHANNEL": replace(_INT8, activations=Activations(integer(8), "tensor", static=True)),
}

# An algorithm's name, and its scheme at the group size that the config gives.
Algorithm = tuple[str, Scheme]


def parse_algorithm(settings: Settings) -> Algorithm:
    """From the whole config, or from one entry of `quantized_layers`."""
    name = settings.text("quant_algo").upper()
    if name not in _READ:
        raise unsupported(settings, f"quant_algo {name[:80]}", ", ".join([*_READ, MIXED]))
    if settings.has("weight_scale_encoding"):
        raise unsupported(settings, "weight_scale_encoding", "plain scales")
    scheme = _READ[name]
    if name in _GROUPED:
        return name, replace(scheme, cell_columns=settings.integer("group_size", least=1))
    if scheme.cell_columns == WHOLE:
        return name, scheme
    size, inputs = settings.integer("group_size", scheme.cell_columns, least=1), scheme.activations
    if inputs and inputs.granularity == "group":
        inputs = replace(inputs, group_size=size)
    height = size if scheme.granularity == "block" else 1
    return name, replace(scheme, cell_rows=height, cell_columns=size, activations=inputs)


def native_algorithm(is_fp8: bool) -> Algorithm:
    """What a hybrid's unlisted modules amount to: block FP8, or DeepSeek V4's FP4 experts."""
    name = "FP8_PB_WO" if is_fp8 else "W4A16_MXFP4"
    return name, _READ[name]


def written_with_cells(scheme: Scheme) -> dict[str, Scheme]:
    """The written algorithms whose weights have this scheme's element and cells."""
    cells = (scheme.element, scheme.cell_rows, scheme.cell_columns)
    return {
        name: known
        for name, known in WRITTEN.items()
        if (known.element, known.cell_rows, known.cell_columns) == cells
        and (name == SMOOTHED) == (scheme.input_transform is not None)
    }


def written_as(scheme: Scheme) -> str | None:
    options = written_with_cells(scheme).items()
    return next((name for name, known in options if known.activations == scheme.activations), None)


def unsupported(settings: Settings, what: str, supported: str) -> UnsupportedError:
    return UnsupportedError(
        f"{settings.file}: ModelOpt's {what} is not supported. Weighbridge reads {supported}."
    )
