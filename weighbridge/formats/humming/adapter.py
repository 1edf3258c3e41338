"""Reading and writing Humming checkpoints, and what the kernel computes rightly."""

from dataclasses import replace

from weighbridge.families import family_of
from weighbridge.formats.adapter import Adapter, Output, ReadOptions, Site, Target, extras_objection
from weighbridge.formats.common.reading import FLOATS, Module, Reader
from weighbridge.formats.common.settings import find_quantization
from weighbridge.formats.common.stacked_codes import unstack_modules
from weighbridge.formats.humming.config import SCALE_DTYPES, Config, LayerSettings, write_config
from weighbridge.formats.humming.keys import KEYS
from weighbridge.ir.checkpoint import Checkpoint
from weighbridge.ir.dtypes import CONFIG_NAMES, DENSE_FLOATS
from weighbridge.ir.scheme import (
    FP4,
    FP8,
    FP8_DYNAMIC,
    FP8_STATIC,
    INT8_DYNAMIC,
    WHOLE,
    Activations,
    Scheme,
    cell_grid,
    integer,
    shared_scheme,
)
from weighbridge.ir.tensor import Tensor, cast
from weighbridge.ir.transform import hadamard
from weighbridge.ir.weight import Codes, Packing, StaticScale, Weight
from weighbridge.kernels.codes import as_stream
from weighbridge.kernels.fields import PackedDownColumns, pack_down_columns, word_count
from weighbridge.storage.source import Source

_REPAIR = "Repair it with `weighbridge convert SRC DST --to humming`."
_LARGEST_HADAMARD = 512


class Humming(Adapter):
    name = "humming"
    summary = "1 to 8 bit weights for the Humming kernels in vLLM and SGLang"
    methods = ("humming",)
    model_dtypes = ("BF16", "F16")
    known_keys = KEYS
    sharing = "fused"
    sharing_required = True
    narrows = True

    def read(self, source: Source, options: ReadOptions) -> Checkpoint:
        family = family_of(source.config)
        settings = find_quantization(source.config, source.config_file)
        assert settings is not None
        config, reader = Config(settings), Reader(source, self.name)
        if config.has_legacy_rules or config.has_short_keys:
            message = (
                "this legacy config (`-:` overrides, or `dtype` or `group_size` for weights) "
                "cannot run on Humming 0.1.14 or later"
            )
            reader.note("humming-legacy-config", "error", message, None, _REPAIR)
        unstack_modules(reader, _stored_codes)
        if reader.stacked_as:
            message = "Humming's loaders cannot read experts that are stacked on a leading axis"
            reader.note("humming-stacked-experts", "warning", message, None, _REPAIR)

        def read_module(module: Module) -> Weight:
            names = (
                module.name,
                reader.stacked_as.get(module.name, module.name),
                family.serving_unit(module.name),
            )
            return _read_weight(module, config.layer(*names), reader)

        reader.read_modules(lambda parts: _stored_codes(parts) is not None, read_module)
        # Servers fall back to a plain Linear for a float weight, so only a wrong skip does harm.
        return reader.finish(lambda module: module in reader.weights and not config.skips(module))

    def objection(self, scheme: Scheme, site: Site) -> str | None:
        return (
            extras_objection(self.name, scheme, input_transforms=("hadamard",))
            or _shape_objection(scheme, site)
            or _zero_point_objection(scheme, site)
            or _scale_objection(scheme, site)
        )

    def activation_objection(self, scheme: Scheme) -> str | None:
        activations, element = scheme.activations, scheme.element
        if scheme.output_activations or activations is None:
            return "Humming does not quantize outputs"
        if activations.element == FP4:
            return "Humming runs FP4 activations only on Blackwell GPUs, and Weighbridge does not write them"
        if activations == INT8_DYNAMIC:
            zeros_fit = not scheme.zero or (scheme.zero, element.bits) == ("int", 4)
            fits = element.kind == "int" and zeros_fit and scheme.cell_columns % 32 == 0
        elif element == FP8:
            widths = {Activations(FP8, "group", 128): (0, 128), FP8_DYNAMIC: (0, 128), FP8_STATIC: (0,)}
            fits = scheme.cell_columns in widths.get(activations, ())
        else:
            fits = (activations, element, scheme.cell_columns, scheme.zero) == (
                FP8_DYNAMIC,
                integer(4),
                128,
                None,
            )
        return None if fits else f"Humming is not known to run {activations} activations on these weights"

    def write(self, checkpoint: Checkpoint, target: Target) -> Output:
        tensors = dict(checkpoint.tensors)
        for module, weight in checkpoint.weights.items():
            tensors.update({f"{module}.{part}": tensor for part, tensor in _write_weight(weight).items()})
        # Humming's own loader reads only `torch_dtype`, and assumes bfloat16 without it.
        dtypes = dict.fromkeys(("dtype", "torch_dtype"), CONFIG_NAMES[target.dtype])
        config = checkpoint.config | dtypes | {"quantization_config": write_config(checkpoint)}
        return Output(tensors, config)


def _stored_codes(parts: dict[str, Tensor]) -> Tensor | None:
    weight = parts.get("weight")
    return (
        weight if weight is not None and len(weight.shape) > 1 and weight.dtype not in DENSE_FLOATS else None
    )


def _read_weight(module: Module, layer: LayerSettings, reader: Reader) -> Weight:
    element = layer.element
    packed = module.take_matrix("weight", ("I32",))
    if packed.shape[1] * 32 % element.bits:
        raise module.fault(
            "tensor-shape", "weight", f"rows hold no whole number of {element.bits}-bit codes", packed
        )
    rows, columns = packed.shape[0], packed.shape[1] * 32 // element.bits
    if (
        columns % (layer.cell_columns or 1)
        or rows % (layer.cell_rows or 1)
        or columns % (layer.hadamard_size or 1)
    ):
        message = (
            f"the config's groups or blocks do not divide {rows} x {columns}, which Humming computes wrongly"
        )
        raise module.fault("tensor-shape", "weight", message, packed)
    grid = cell_grid(rows, columns, layer.cell_rows, layer.cell_columns)
    if "global_scale" in module.tensors:  # the name up to 0.1.11
        new_name = "weight_scale" if layer.cell_rows == layer.cell_columns == WHOLE else "weight_scale_2"
        module.tensors.setdefault(new_name, module.tensors.pop("global_scale"))
        reader.note("humming-legacy-config", "error", "Humming 0.1.12 renamed global_scale", None, _REPAIR)
    if layer.scale_dtype is None or layer.cell_rows != 1:
        scales = module.take("weight_scale", FLOATS, grid)
    else:
        stored_as = "U8" if layer.scale_dtype == "F8_E5M3" else layer.scale_dtype
        scales = module.take("weight_scale", (stored_as,), grid).view(layer.scale_dtype)
    zeros = None
    if layer.zero and element.kind == "float":
        raise module.fault("config-invalid", "", "the config gives zero points to floating-point codes")
    if layer.zero == "float":
        zeros = module.take("zero_point", FLOATS, grid)
    elif layer.zero == "int":
        words = module.take("zero_point", ("I32",), (word_count(grid[0], element.bits), grid[1]))
        zeros = PackedDownColumns(words, element.bits, grid[0])
    factor = None
    if layer.second_scale:
        factor = module.take_factor("weight_scale_2", length=rows if layer.second_scale == "row" else 1)
    transform = hadamard(layer.hadamard_size) if layer.hadamard_size > 1 else None
    input_scale = None
    if layer.activations and layer.activations.static:
        part = "input_scale_2" if layer.activations.granularity == "group" else "input_scale"
        input_scale = StaticScale(module.take_factor(part))
    return Weight(
        module.name,
        (rows, columns),
        shared_scheme(
            element,
            layer.cell_rows,
            layer.cell_columns,
            scales.dtype,
            zero=layer.zero,
            global_scale=layer.second_scale,
            input_transform=transform.kind if transform else None,
            activations=layer.activations,
        ),
        Codes(packed, Packing.STREAM, element.bits, rows, columns),
        scales,
        zeros=zeros,
        global_scale=factor and replace(factor, applied_last=True),
        input_transform=transform,
        input_scale=input_scale,
    )


def _write_weight(weight: Weight) -> dict[str, Tensor]:
    scheme, bits = weight.scheme, weight.scheme.element.bits
    parts = {"weight": as_stream(weight.codes, "I32", word_count(weight.shape[1], bits))}
    shape = (1,) if scheme.granularity == "tensor" else weight.scales.shape
    parts["weight_scale"] = weight.scales.view(
        "U8" if scheme.scale_dtype == "F8_E5M3" else scheme.scale_dtype, shape
    )
    if weight.zeros is not None:
        parts["zero_point"] = pack_down_columns(weight.zeros, bits) if scheme.zero == "int" else weight.zeros
    if weight.global_scale is not None:
        parts["weight_scale_2"] = weight.global_scale.values
    if weight.input_scale is not None:
        parts["input_scale"] = cast(weight.input_scale.scale.values, "F32")
    return parts


def _shape_objection(scheme: Scheme, site: Site) -> str | None:
    width, height = scheme.cell_columns, scheme.cell_rows
    if site.columns % 32:
        return f"Humming needs a multiple of 32 columns, not {site.columns}"
    if site.rows % 8:
        return f"Humming needs a multiple of 8 rows, not {site.rows}"
    if width % 16:
        return f"Humming needs groups of a multiple of 16 columns, not {width}"
    if width and site.columns % width:
        return (
            f"Humming computes wrong results where groups of {width} do not divide the {site.columns} columns"
        )
    sides_fit = all(side >= 64 and side.bit_count() == 1 for side in (height, width))
    if scheme.granularity == "block" and (not sides_fit or site.rows % height):
        return f"Humming needs blocks whose sides are powers of two from 64, and divide the {site.rows} rows"
    if scheme.input_transform and scheme.input_transform.size > _LARGEST_HADAMARD:
        return f"Humming rotates at most {_LARGEST_HADAMARD} columns together"
    return None


def _zero_point_objection(scheme: Scheme, site: Site) -> str | None:
    if scheme.zero and scheme.cell_rows != 1:
        return "Humming has zero points only with group or channel scales"
    if scheme.zero == "int" and site.rows % 32:
        return f"Humming's integer zero points need a multiple of 32 rows, not {site.rows}"
    if scheme.zero == "int" and scheme.element.bits == 5 and site.fused:
        return "servers misplace 5-bit integer zero points in fused layers"
    return None


def _scale_objection(scheme: Scheme, site: Site) -> str | None:
    if scheme.cell_rows != 1:
        fits = scheme.scale_dtype == "F32" and not scheme.global_scale
        return None if fits else "Humming's tensor and block scales are float32, with no second scale"
    if scheme.scale_dtype not in (site.target.dtype, *SCALE_DTYPES.values()):
        return f"Humming stores group and channel scales as {CONFIG_NAMES[site.target.dtype]} in this model"
    if scheme.global_scale == "row" and scheme.granularity != "group":
        return "Humming has a second scale for each row only with group scales"
    return None


ADAPTER = Humming()
