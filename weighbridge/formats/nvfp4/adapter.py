"""The WUSH state dict, and what it can hold."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from weighbridge.formats.adapter import Adapter, Output, ReadOptions, Site, Target, extras_objection
from weighbridge.formats.common.fp4 import GROUP_SIZES, SCALED_ACTIVATIONS, classify_stack
from weighbridge.formats.nvfp4.reading import read_state_dict
from weighbridge.formats.nvfp4.tensors import (
    NVFP4_GLOBAL_SCALE,
    activation_scale,
    global_scale,
    transform_stack,
    write_module,
    write_record,
)
from weighbridge.ir.checkpoint import Checkpoint
from weighbridge.ir.dtypes import Array, round_to, to_float
from weighbridge.ir.findings import Finding, RefusedError
from weighbridge.ir.scheme import FP4, Activations, Scheme
from weighbridge.ir.tensor import mapped
from weighbridge.ir.transform import hadamard
from weighbridge.ir.weight import Factor, StaticScale, Weight
from weighbridge.kernels.scales import round_scales
from weighbridge.storage.source import Source

_TRANSFORMS = ("hadamard", "signs", "shared", "per-block", "diagonal")
# An NVFP4 activation saturates at this multiple of its global scale: the largest E4M3 scale times 6.
_NVFP4_RANGE = 448 * 6
_LEAST_USEFUL_RANGE = 16


class Wush(Adapter):
    name = "nvfp4"
    summary = "WUSH's state dict of NVFP4 or MXFP4 weights with transforms, as a .pt file or a folder"
    methods = ("wush",)
    destinations = ("folder", "file")
    default_scheme = "nvfp4"

    def detect(self, source: Source, method: str | None) -> bool:
        if source.package is not None:
            return any(isinstance(record, dict) and "e2m1" in record for record in source.package.values())
        return method in self.methods or (method is None and any(n.endswith(".e2m1") for n in source.tensors))

    def read(self, source: Source, options: ReadOptions) -> Checkpoint:
        return read_state_dict(source, options, self.name)

    def objection(self, scheme: Scheme, site: Site) -> str | None:
        if extra := extras_objection(self.name, scheme, input_transforms=_TRANSFORMS):
            return extra
        group, transform = scheme.cell_columns, scheme.input_transform
        if (scheme.element, scheme.cell_rows, group) != (FP4, 1, GROUP_SIZES.get(scheme.scale_dtype)):
            return "a WUSH state dict holds only NVFP4 and MXFP4"
        if scheme.zero or scheme.global_scale == "row":
            return "a WUSH state dict has one global scale a module, and no zero points"
        if site.columns % group:
            return f"groups of {group} do not divide the {site.columns} columns"
        if transform and group % transform.size:
            return f"WUSH transforms each group of {group} columns alone, not {transform.size} together"
        return None

    def activation_objection(self, scheme: Scheme) -> str | None:
        own, activations = self.implied_activations(scheme), scheme.activations
        if scheme.output_activations or own is None or activations is None:
            return "WUSH quantizes only the inputs of NVFP4 and MXFP4 weights"
        if activations.peak is not None:
            own = replace(own, peak=activations.peak)
        return None if activations == own else f"WUSH quantizes activations by its own rule, as {own}"

    def implied_activations(self, scheme: Scheme) -> Activations | None:
        return SCALED_ACTIVATIONS.get(scheme.scale_dtype) if scheme.element == FP4 else None

    def bias_objection(self) -> str | None:
        return "WUSH's quantized layer has no bias"

    def hadamard_gain(self, size: int, target: Target) -> float:
        return float(to_float(round_to(hadamard(size).matrices()[0, 0], target.dtype), target.dtype)[0])

    def fixed_global_scale(self, scheme: Scheme, target: Target) -> float | None:
        # The dict's one global scale serves the activations too, and one fitted to weights would clip them.
        return NVFP4_GLOBAL_SCALE if target.single_file and scheme.is_nvfp4 else None

    def settle(self, weight: Weight, target: Target) -> tuple[Weight, str | None]:
        if target.single_file and activation_scale(weight) != global_scale(weight):
            weight = _with_room_for_activations(weight)
        given, own = weight.scheme.activations, self.implied_activations(weight.scheme)
        activations = own if target.single_file or given is None else given
        loss = None if activations == given else f"WUSH quantizes activations by its own rule, as {own}"
        factor = weight.global_scale or Factor.of(1.0)
        input_scale = weight.input_scale or StaticScale(Factor.of(activation_scale(weight)), assumed=True)
        if target.single_file and activation_scale(weight) != global_scale(weight):
            if not input_scale.assumed:
                loss = "the .pt form cannot hold a calibrated activation scale; a folder can"
            elif _clips_activations(weight):
                loss = "the .pt form uses this small global scale for the activations too, and clips them"
            input_scale = StaticScale(factor, assumed=True)
        transform = weight.input_transform and classify_stack(transform_stack(weight, target.dtype))
        kind = transform.kind if transform else None
        scheme = replace(weight.scheme, global_scale="tensor", input_transform=kind, activations=activations)
        settled = replace(
            weight, scheme=scheme, global_scale=factor, input_transform=transform, input_scale=input_scale
        )
        return settled, loss

    def write(self, checkpoint: Checkpoint, target: Target) -> Output:
        if target.single_file:
            if not checkpoint.weights:
                raise RefusedError("a WUSH dict holds only quantized modules, and there are none")
            records = {
                name: write_record(weight, target.dtype) for name, weight in checkpoint.weights.items()
            }
            return Output(package=records, notes=list(_dict_warnings(checkpoint)))
        tensors = dict(checkpoint.tensors)
        for module, weight in checkpoint.weights.items():
            tensors |= {
                f"{module}.{part}": tensor for part, tensor in write_module(weight, target.dtype).items()
            }
        config = checkpoint.config | {"quantization_config": {"quant_method": "wush"}}
        return Output(tensors, config)


def _clips_activations(weight: Weight) -> bool:
    return weight.scheme.is_nvfp4 and global_scale(weight) * _NVFP4_RANGE < _LEAST_USEFUL_RANGE


def _with_room_for_activations(weight: Weight) -> Weight:
    """The same weights, under a global scale as near to WUSH's own as exact group scales allow."""
    scale = global_scale(weight)
    if not (scale > 0 and _clips_activations(weight)):
        return weight
    scales, shift = weight.scales.read_floats(np.float64), 2.0 ** round(math.log2(NVFP4_GLOBAL_SCALE / scale))
    while scale * shift * _NVFP4_RANGE >= _LEAST_USEFUL_RANGE:
        if round_scales(scales / shift, "F8_E4M3")[1] == 0:
            divided = mapped(weight.scales, "F8_E4M3", partial(_divided, shift))
            return replace(weight, scales=divided, global_scale=Factor.of(scale * shift))
        shift /= 2
    return weight


def _divided(divisor: float, scales: Array) -> Array:
    return round_to(to_float(scales, "F8_E4M3", np.float64) / divisor, "F8_E4M3")


def _dict_warnings(checkpoint: Checkpoint) -> Iterator[Finding]:
    use_folder = "A folder as the destination holds the whole model."
    message = (
        "the dict holds only the quantized modules: use it with a base whose other tensors are the source's"
    )
    yield Finding("base-needed", "warning", message, fix=use_folder)
    for module, weight in checkpoint.weights.items():
        if _clips_activations(weight):
            message = "WUSH will use this small global scale for the activations too, and clip them"
            found = f"a largest activation of {global_scale(weight) * _NVFP4_RANGE:.2g}"
            yield Finding(
                "activations-clipped", "warning", message, tensor=module, found=found, fix=use_folder
            )


ADAPTER = Wush()
