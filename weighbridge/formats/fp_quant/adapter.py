"""Reading FP-Quant checkpoints, and those that early WUSH wrote in the same form."""

from functools import partial

import numpy as np

from weighbridge.formats.adapter import Adapter, ReadOptions
from weighbridge.formats.common.fp4 import GROUP_SIZES, SCALED_ACTIVATIONS, classify_stack, take_codes
from weighbridge.formats.common.matching import Patterns
from weighbridge.formats.common.reading import FLOATS, Module, Reader
from weighbridge.formats.common.settings import KnownKeys, find_quantization
from weighbridge.ir.checkpoint import Checkpoint
from weighbridge.ir.dtypes import Array, to_float
from weighbridge.ir.findings import UnsupportedError
from weighbridge.ir.scheme import FP4, Scheme
from weighbridge.ir.tensor import Computed, Tensor
from weighbridge.ir.weight import StaticScale, Weight
from weighbridge.kernels.decode import multiply_blocks
from weighbridge.storage import limits
from weighbridge.storage.source import Source

_SCALE_DTYPES = {"nvfp4": "F8_E4M3", "mxfp4": "F8_E8M0"}
_FOLDED = "is pseudoquantized: its weight is read as dense, without FP-Quant's activation quantization"
_QUEST = "has its activations scaled by their largest magnitude, where FP-Quant uses the Quest rule"


class FpQuant(Adapter):
    name = "fp-quant"
    summary = "FP-Quant's NVFP4 and MXFP4 with transforms"
    methods = ("fp_quant",)
    known_keys = KnownKeys(
        """forward_dtype forward_method backward_dtype hadamard_group_size transform_init pseudoquantization
        store_master_weights modules_to_not_convert"""
    )
    writable = False
    global_divides = True

    def read(self, source: Source, options: ReadOptions) -> Checkpoint:
        settings = find_quantization(source.config, source.config_file)
        assert settings is not None
        if settings.flag("store_master_weights", False):
            raise UnsupportedError(
                f"{settings.file}: this FP-Quant checkpoint holds unquantized master weights, which its "
                "loader quantizes as it runs. Export it with store_master_weights set to false."
            )
        scale_dtype = _SCALE_DTYPES[settings.text("forward_dtype", choices=_SCALE_DTYPES)]
        method = settings.text("forward_method", "abs_max", ("abs_max", "quest"))
        size = settings.integer("hadamard_group_size", GROUP_SIZES[scale_dtype], 1, limits.TRANSFORM_SIZE)
        skipped = settings.names("modules_to_not_convert")
        skipped_trees = Patterns((rf"(?:{entry})(?:(?<=\.)|\.|$)" for entry in skipped), settings.file)

        reader = Reader(source, self.name)
        folded = _fold_pseudoquantized(reader, size) if settings.flag("pseudoquantization", False) else []
        reader.read_modules(
            lambda parts: "qweight" in parts,
            lambda module: _read_weight(module, scale_dtype, size, source.headers_only),
        )
        altered = dict.fromkeys(folded, _FOLDED) | dict.fromkeys(
            reader.weights if method == "quest" else (), _QUEST
        )
        for module, reason in altered.items():
            reader.note("activations-altered", "warning", f"the layer {reason}", module, None)

        def is_declared(module: str) -> bool:
            return module in reader.weights and not (
                module.endswith(tuple(skipped)) or skipped_trees.match(module)
            )

        checkpoint = reader.finish(is_declared)
        checkpoint.altered |= altered
        checkpoint.derived |= {f"{module}.weight" for module in folded}
        return checkpoint


def _read_weight(module: Module, scale_dtype: str, size: int, headers_only: bool) -> Weight:
    group = GROUP_SIZES[scale_dtype]
    codes = take_codes(module, "qweight", group)
    scales = module.take("scales", ("U8", scale_dtype), (codes.rows, codes.columns // group))
    transform = classify_stack(_take_blocks(module, size, codes.columns), headers_only)
    scheme = Scheme(
        FP4,
        1,
        group,
        scale_dtype,
        global_scale="tensor",
        input_transform=transform.kind if transform else None,
        activations=SCALED_ACTIVATIONS[scale_dtype],
    )
    return Weight(
        module.name,
        (codes.rows, codes.columns),
        scheme,
        codes,
        scales.view(scale_dtype),
        global_scale=module.take_factor("weight_global_scale", divides=True),
        input_transform=transform,
        input_scale=StaticScale(module.take_factor("act_global_scale", divides=True)),
    )


def _take_blocks(module: Module, size: int, columns: int) -> Tensor:
    """The stored matrix multiplies activations, so each block of it is the transpose of the weight's."""
    part = "forward_hadamard_matrix"
    stored = module.take_matrix(part, FLOATS)
    if columns % size or stored.shape not in ((size, size), (size, columns)):
        message = "the shape does not fit hadamard_group_size and the module's columns"
        raise module.fault("tensor-shape", part, message, stored, [size, size], list(stored.shape))
    module.discard("backward_hadamard_matrix", "used only in training")

    def produce(start: int, stop: int) -> Array:
        return np.ascontiguousarray(stored.read_columns(start * size, stop * size).T).reshape(-1, size, size)

    return Computed(stored.dtype, (stored.shape[1] // size, size, size), produce)


def _fold_pseudoquantized(reader: Reader, size: int) -> list[str]:
    """Give each module that stores dequantized values a dense weight in the original basis."""
    folded = []
    for name in [name for name, parts in reader.modules.items() if "dqweight" in parts]:
        with reader.source.surviving_damage():
            module = reader.module(name)
            values = module.take_matrix("dqweight", FLOATS)
            blocks = _take_blocks(module, size, values.shape[1])
            if "weight" in module.tensors:
                raise module.fault("tensor-unexpected", "weight", "the module has dqweight as well")
            for part in ("weight_global_scale", "act_global_scale"):
                module.discard(part, "a pseudoquantized layer is read as dense")
            module.tensors["weight"] = Computed("F32", values.shape, partial(_folded_rows, values, blocks))
            folded.append(name)
    return folded


def _folded_rows(values: Tensor, blocks: Tensor, start: int, stop: int) -> Array:
    return multiply_blocks(to_float(values.read_rows(start, stop), values.dtype), blocks.read_floats())


ADAPTER = FpQuant()
