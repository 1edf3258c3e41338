"""The quantization arguments of a config group, to and from our schemes."""

import re
from dataclasses import dataclass, replace

from weighbridge.formats.common.settings import Settings
from weighbridge.ir.checkpoint import Json
from weighbridge.ir.findings import UnsupportedError
from weighbridge.ir.scheme import (
    FP4,
    FP6,
    FP8,
    FP8_DYNAMIC,
    FP8_STATIC,
    MXFP4_ACTIVATIONS,
    NVFP4_ACTIVATIONS,
    WHOLE,
    Activations,
    Element,
    Scheme,
    integer,
)

_FLOAT_ELEMENTS = {4: FP4, 6: FP6, 8: FP8}
_SCALE_DTYPES = {"uint8": "F8_E8M0", "float8_e8m0fnu": "F8_E8M0", "float8_e4m3fn": "F8_E4M3"}
_SCALE_DTYPE_NAMES = {"F8_E8M0": "torch.uint8", "F8_E4M3": "torch.float8_e4m3fn"}
_STRATEGIES = ("tensor", "channel", "group", "block", "token", "tensor_group", "attn_head")


@dataclass(frozen=True, slots=True)
class WeightArguments:
    element: Element
    cell_rows: int
    cell_columns: int
    symmetric: bool = True
    has_global_scale: bool = False
    needs_group_index: bool = False
    activations: Activations | None = None
    output_activations: Activations | None = None


def parse_group(group: Settings) -> WeightArguments | None:
    """None for a group that quantizes no weights."""
    if not group.has("weights"):
        return None
    weights = group.section("weights")
    strategy, group_size = _strategy(weights)
    if strategy in ("token", "attn_head") or weights.values.get("dynamic"):
        raise UnsupportedError(
            f"{weights.file}: {weights.where} is dynamic or per token, so no scales are stored"
        )
    cells = {"tensor": (WHOLE, WHOLE), "channel": (1, WHOLE)}.get(strategy, (1, group_size))
    inputs, outputs = (
        parse_activations(group.section(key)) if group.has(key) else None
        for key in ("input_activations", "output_activations")
    )
    return WeightArguments(
        _element(weights),
        *(_block_structure(weights) if strategy == "block" else cells),
        symmetric=weights.flag("symmetric", True),
        has_global_scale=strategy == "tensor_group",
        needs_group_index=str(weights.values.get("actorder")).lower() in ("true", "group", "dynamic"),
        activations=inputs,
        output_activations=outputs,
    )


def parse_activations(arguments: Settings) -> Activations:
    strategy, group_size = _strategy(arguments)
    dynamic = arguments.values.get("dynamic")
    static = str(dynamic).lower() == "local" or not arguments.flag("dynamic", False)
    element, symmetric = _element(arguments), arguments.flag("symmetric", True)
    if strategy in ("group", "tensor_group"):
        if static and strategy == "group":
            raise UnsupportedError(f"{arguments.file}: {arguments.where} has static group scales")
        scale_dtype = _SCALE_DTYPES.get(arguments.text("scale_dtype", "").removeprefix("torch."))
        if element == FP4 and scale_dtype is None:
            scale_dtype = "F8_E4M3" if strategy == "tensor_group" else "F8_E8M0"
        return Activations(element, "group", group_size, static, symmetric, scale_dtype)
    match strategy:
        case "tensor":
            return Activations(element, "tensor", 0, static, symmetric)
        case "token":
            return Activations(element, "token", 0, static, symmetric)
        case "channel":
            return Activations(element, "channel", 0, static, symmetric)
        case "attn_head":
            return Activations(element, "head", 0, static, symmetric)
    raise arguments.invalid(f"{arguments.where}.strategy does not apply to activations", strategy)


def preset(name: str) -> WeightArguments | None:
    """The arguments that a preset's name stands for, if it is one."""
    name = name.upper()
    if match := re.fullmatch(r"W([2-8])A(4|8|16)(_ASYM)?", "W8A8" if name == "INT8" else name):
        bits, activation_bits = int(match[1]), int(match[2])
        activations = None if activation_bits == 16 else Activations(integer(activation_bits), "token")
        width = WHOLE if (bits, activation_bits) == (8, 8) else 128
        return WeightArguments(integer(bits), 1, width, symmetric=not match[3], activations=activations)
    nvfp4 = WeightArguments(FP4, 1, 16, has_global_scale=True)
    groups_of_128, microscaled = Activations(FP8, "group", 128), replace(MXFP4_ACTIVATIONS, element=FP8)
    return {
        "W4AFP8": WeightArguments(integer(4), 1, 128, activations=FP8_DYNAMIC),
        "FP8": WeightArguments(FP8, WHOLE, WHOLE, activations=FP8_STATIC),
        "FP8_DYNAMIC": WeightArguments(FP8, 1, WHOLE, activations=FP8_DYNAMIC),
        "FP8_BLOCK": WeightArguments(FP8, 128, 128, activations=groups_of_128),
        "NVFP4A16": nvfp4,
        "NVFP4": replace(nvfp4, activations=NVFP4_ACTIVATIONS),
        "MXFP4A16": WeightArguments(FP4, 1, 32),
        "MXFP4": WeightArguments(FP4, 1, 32, activations=MXFP4_ACTIVATIONS),
        "MXFP4XFP8": WeightArguments(FP4, 1, 32, activations=groups_of_128),
        "MXFP6A16": WeightArguments(FP6, 1, 32),
        "MXFP6A8": WeightArguments(FP6, 1, 32, activations=microscaled),
        "MXFP8A16": WeightArguments(FP8, 1, 32),
        "MXFP8": WeightArguments(FP8, 1, 32, activations=microscaled),
    }.get(name)


def storage_format(scheme: Scheme) -> str:
    """The `format` under which loaders expect this scheme."""
    element, activations = scheme.element, scheme.activations
    matched = element.bits == 8 and activations is not None and activations.element == element
    if element.kind == "int":
        return "int-quantized" if matched else "pack-quantized"
    if scheme.is_microscaled:
        return "mxfp8-quantized" if element == FP8 else f"mxfp{element.bits}-pack-quantized"
    if element == FP4:
        return "nvfp4-pack-quantized"
    return "float-quantized" if matched else "naive-quantized"


def group_config(scheme: Scheme) -> Json:
    """A config group without its targets. Optional keys are left out, since older readers reject them."""
    weights = _element_config(scheme.element) | {
        "symmetric": scheme.zero is None,
        "strategy": "tensor_group" if scheme.global_scale else scheme.granularity,
        "dynamic": False,
    }
    if scheme.granularity == "group":
        weights["group_size"] = scheme.cell_columns
    if scheme.granularity == "block":
        weights["block_structure"] = [scheme.cell_rows, scheme.cell_columns]
    if scheme.scale_dtype in _SCALE_DTYPE_NAMES:
        weights["scale_dtype"] = _SCALE_DTYPE_NAMES[scheme.scale_dtype]
    group = {"format": storage_format(scheme), "weights": weights}
    for key, activations in (("input", scheme.activations), ("output", scheme.output_activations)):
        if activations:
            group[f"{key}_activations"] = activation_config(activations)
    return group


def activation_config(activations: Activations) -> Json:
    is_local = activations.granularity == "group" and activations.static
    config = _element_config(activations.element) | {
        "symmetric": activations.symmetric,
        "strategy": "tensor_group" if is_local else activations.granularity.replace("head", "attn_head"),
        "dynamic": "local" if is_local else not activations.static,
    }
    if activations.granularity == "group":
        config["group_size"] = activations.group_size
    if activations.scale_dtype in _SCALE_DTYPE_NAMES:
        config["scale_dtype"] = _SCALE_DTYPE_NAMES[activations.scale_dtype]
    return config


def _element_config(element: Element) -> Json:
    return {"num_bits": element.bits, "type": element.kind}


def _element(arguments: Settings) -> Element:
    kind = arguments.text("type", "int", ("int", "float", "codebook"))
    bits = arguments.integer("num_bits", 8, 1, 32)
    if kind == "codebook":
        raise UnsupportedError(
            f"{arguments.file}: lut-b codebook weights are not supported. "
            "Decompress the model with compressed-tensors, save it, and convert that."
        )
    if bits > 8 or (kind == "float" and bits not in _FLOAT_ELEMENTS):
        raise UnsupportedError(f"{arguments.file}: {arguments.where}: {bits}-bit {kind} is not supported")
    return integer(bits) if kind == "int" else _FLOAT_ELEMENTS[bits]


def _strategy(arguments: Settings) -> tuple[str, int]:
    group_size = arguments.integer("group_size", 0, least=-1)
    implied = "tensor" if group_size == 0 else "channel" if group_size < 0 else "group"
    strategy = arguments.text("strategy", implied, _STRATEGIES)
    if strategy in ("group", "tensor_group") and group_size <= 0:
        raise arguments.invalid(f"{arguments.where}.group_size must be positive for the strategy {strategy}")
    return strategy, group_size


def _block_structure(arguments: Settings) -> tuple[int, int]:
    value = arguments.values.get("block_structure")
    match = re.fullmatch(r"\[?([1-9]\d{0,8})(?:x|, )([1-9]\d{0,8})\]?", str(value).lower())
    if match is None:
        raise arguments.invalid(f"{arguments.where}.block_structure must be two positive numbers", value)
    return int(match[1]), int(match[2])
