"""What converts to what, found by planning a sample of each kind of weight against each adapter."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from weighbridge.converters.options import ConvertOptions
from weighbridge.converters.planning.named_schemes import MXFP4, NVFP4, codebook_scheme, parse_scheme
from weighbridge.converters.planning.plan import Recipe
from weighbridge.converters.planning.planner import make_plan
from weighbridge.converters.quantizing.nearest import placeholder
from weighbridge.formats.adapter import Adapter, Target
from weighbridge.formats.registry import ADAPTERS, writable_formats
from weighbridge.ir.checkpoint import Checkpoint, Origin
from weighbridge.ir.scheme import (
    CODEBOOK4,
    NVFP4_ACTIVATIONS,
    SCALED_MXFP4_ACTIVATIONS,
    Fidelity,
    Scheme,
    TransformKind,
    affine,
)
from weighbridge.ir.tensor import InMemory, constant
from weighbridge.ir.weight import Factor, StaticScale, Weight

_SIZE = 256
_MODULE = "model.layers.0.mlp.down_proj"
_EXPERT = "model.layers.0.mlp.experts.0.down_proj"
# A number whose reciprocal no float32 holds.
_GLOBAL_SCALE = 0.0123


def _in_bfloat16(name: str) -> Scheme:
    return replace(parse_scheme(name), scale_dtype="BF16")


_W4 = _in_bfloat16("w4a16-g128")
_W4A4 = replace(NVFP4, activations=NVFP4_ACTIVATIONS)
# Each kind of weight, with the formats that it is usually found in.
_SAMPLES: tuple[tuple[str, tuple[str, ...], Scheme], ...] = (
    ("W4", ("compressed-tensors", "humming", "gptq"), _W4),
    ("W4, zero points", ("compressed-tensors", "humming", "gptq", "awq"), replace(_W4, zero="int")),
    ("W4, g_idx", ("gptq", "compressed-tensors"), replace(_W4, reordered=True)),
    ("W3", ("compressed-tensors", "humming", "gptq"), _in_bfloat16("w3a16-g128")),
    ("W8, per channel", ("compressed-tensors", "humming", "gptq"), _in_bfloat16("w8a16-channel")),
    ("W8A8", ("compressed-tensors",), _in_bfloat16("w8a8")),
    ("FP8, dynamic", ("compressed-tensors", "humming"), _in_bfloat16("fp8")),
    ("FP8, static", ("modelopt", "fp8", "compressed-tensors"), parse_scheme("fp8-static")),
    ("FP8, blocks", ("fp8", "compressed-tensors", "modelopt"), parse_scheme("fp8-block")),
    ("NVFP4 weights", ("humming", "modelopt"), NVFP4),
    ("NVFP4 W4A4", ("compressed-tensors",), _W4A4),
    ("NVFP4 W4A4", ("modelopt", "nvfp4"), _W4A4),
    (
        "NVFP4 W4A4, Hadamard",
        ("nvfp4", "fp-quant"),
        replace(_W4A4, input_transform=TransformKind("hadamard", 16)),
    ),
    ("NVFP4 W4A4, per block", ("nvfp4",), replace(_W4A4, input_transform=TransformKind("per-block", 16))),
    ("MXFP4 weights", ("compressed-tensors", "humming", "mxfp4"), MXFP4),
    (
        "MXFP4 W4A4, scaled",
        ("nvfp4", "fp-quant"),
        replace(MXFP4, global_scale="tensor", activations=SCALED_MXFP4_ACTIVATIONS),
    ),
    ("3-bit codebook, rotor", ("rotorquant",), codebook_scheme(128)),
    ("W4, centers", ("mlx", "gguf"), affine(4, 64, "BF16")),
    ("NF4", ("bitsandbytes",), Scheme(CODEBOOK4, 1, 64, "F32")),
)


@dataclass(frozen=True)
class Row:
    weights: str
    found_in: tuple[str, ...]
    fidelities: dict[str, Fidelity]


def survey() -> list[Row]:
    rows = []
    for label, homes, scheme in _SAMPLES:
        home = ADAPTERS[homes[0]]
        model = Checkpoint(
            home.name, Origin(label, Path()), {"dtype": "bfloat16"}, {_MODULE: _sample(scheme, home)}, {}
        )
        rows.append(
            Row(label, homes, {name: _fidelity(model, ADAPTERS[name]) for name in writable_formats()})
        )
    return rows


def survey_table() -> list[list[str]]:
    header = ["weights", "found in", *writable_formats()]
    return [
        header,
        *([row.weights, ", ".join(row.found_in), *map(str, row.fidelities.values())] for row in survey()),
    ]


def _fidelity(model: Checkpoint, adapter: Adapter) -> Fidelity:
    """A format for one model type, or for experts alone, is asked about such a matrix."""
    if adapter.model_types:
        model = replace(model, config=model.config | {"model_type": adapter.model_types[0]})
    if adapter.holds_only_experts:
        model = replace(model, weights={_EXPERT: replace(model.weights[_MODULE], name=_EXPERT)})
    return make_plan(
        model, adapter, ConvertOptions(allow_lossy=True), "folder" not in adapter.destinations
    ).fidelity


def _sample(scheme: Scheme, home: Adapter) -> Weight:
    rng = np.random.default_rng(0)
    activations = scheme.activations
    static = StaticScale(Factor.of(_GLOBAL_SCALE)) if activations and activations.static else None
    plain = replace(scheme, reordered=False)
    shell = placeholder(
        Recipe(_MODULE, constant("F32", (_SIZE, _SIZE), 0), plain, _GLOBAL_SCALE, static),
        home,
        Target("BF16"),
    )
    # Bytes below 0x7F hold no NaN of any element, and still every code of the narrower ones.
    codes = InMemory(
        "U8", rng.integers(0, 0x7F if scheme.element.bits == 8 else 0x100, shell.codes.tensor.shape)
    )
    if scheme.element.kind == "int":
        codes = InMemory("U8", rng.integers(0, 0x100, codes.shape))
    scales = InMemory(scheme.scale_dtype, rng.uniform(0.5, 2, shell.scales.shape) / 16)
    zeros = shell.zeros and InMemory("U8", rng.integers(0, 1 << scheme.element.bits, shell.scales.shape))
    if zeros and scheme.is_affine:
        centers = InMemory(scheme.scale_dtype, -zeros.read_floats() * scales.read_floats())
        shell, zeros = replace(shell, centers=centers), shell.zeros
    return replace(
        shell,
        scheme=scheme,
        codes=replace(shell.codes, tensor=codes),
        scales=scales,
        zeros=zeros,
        group_index=InMemory("I32", rng.permutation(_SIZE) // scheme.cell_columns)
        if scheme.reordered
        else None,
    )
