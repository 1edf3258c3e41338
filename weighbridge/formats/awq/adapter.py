"""Reading and writing AWQ checkpoints in the GEMM layout, and what they can hold."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from weighbridge.families import family_of
from weighbridge.formats.adapter import Adapter, Output, ReadOptions, Site, Target, extras_objection
from weighbridge.formats.awq.scaled_activations import take_scaled_activations
from weighbridge.formats.common.companion import has_companion, read_companion
from weighbridge.formats.common.exclusions import dense_names
from weighbridge.formats.common.gptq_keys import GPTQ_KEYS
from weighbridge.formats.common.reading import FLOATS, Module, Reader
from weighbridge.formats.common.settings import (
    KnownKeys,
    Settings,
    find_quantization,
    refuse_unstored_rotation,
)
from weighbridge.formats.common.substrings import Substrings
from weighbridge.formats.common.transposed import (
    all_fields_equal,
    cell_objection,
    group_width,
    zero_words,
)
from weighbridge.ir.checkpoint import Checkpoint
from weighbridge.ir.dtypes import Array
from weighbridge.ir.findings import RefusedError, UnsupportedError, damaged
from weighbridge.ir.rearranged import transposed
from weighbridge.ir.scheme import Scheme, integer
from weighbridge.ir.tensor import Tensor, mapped
from weighbridge.ir.weight import Codes, Packing, Weight
from weighbridge.kernels.codes import as_interleaved
from weighbridge.kernels.fields import INTERLEAVE, PackedDownColumns
from weighbridge.storage.source import Source

_COMPANION = "quant_config.json"
_GPTQMODEL_COMPANION = "quantize_config.json"
_INT4 = integer(4)
_NIBBLE_OF_ROW = tuple(INTERLEAVE.index(row) for row in range(8))


class Awq(Adapter):
    name = "awq"
    summary = "4 bit integers in AutoAWQ's GEMM layout, for vLLM, SGLang and transformers"
    methods = ("awq",)
    own_files = (_COMPANION, _GPTQMODEL_COMPANION)
    known_keys = GPTQ_KEYS | KnownKeys("w_bit q_group_size zero_point version modules_to_not_convert")
    sharing = "model"
    sharing_required = True

    def detect(self, source: Source, method: str | None) -> bool:
        # Early AutoAWQ left config.json alone.
        is_undeclared = method is None and has_companion(source, _COMPANION)
        return method in self.methods or (
            is_undeclared and any(n.endswith(".qweight") for n in source.tensors)
        )

    def read(self, source: Source, options: ReadOptions) -> Checkpoint:
        settings = find_quantization(source.config, source.config_file) or read_companion(source, _COMPANION)
        if settings is None:
            raise damaged("file-missing", "the file is missing", file=_COMPANION, fix="Download it again.")
        _refuse_other_layouts(settings)
        for part in filter(None, (settings, read_companion(source, _GPTQMODEL_COMPANION))):
            refuse_unstored_rotation(part)
        width = group_width(settings, "q_group_size" if settings.has("q_group_size") else "group_size")
        has_zeros = settings.flag("zero_point", True)
        skipped = Substrings(settings.names("modules_to_not_convert"))
        reader = Reader(source, self.name, self.own_files)
        reader.read_modules(
            lambda parts: "qweight" in parts,
            lambda module: _read_weight(module, width, has_zeros, source.headers_only),
        )
        take_scaled_activations(reader)
        # vLLM also finds dense layers by their tensors, so only a wrong skip does harm.
        return reader.finish(lambda module: module in reader.weights and not skipped.match(module))

    def objection(self, scheme: Scheme, site: Site) -> str | None:
        if extra := extras_objection(self.name, scheme):
            return extra
        if scheme.element != _INT4:
            return f"AWQ holds 4-bit integers, not {scheme.element}"
        if site.rows % 8:
            return f"AWQ needs a multiple of 8 rows, not {site.rows}"
        if site.columns % (scheme.cell_columns or 1):
            return f"groups of {scheme.cell_columns} do not divide the {site.columns} columns"
        return cell_objection("AWQ", scheme, site)

    def write(self, checkpoint: Checkpoint, target: Target) -> Output:
        widths = {weight.scheme.cell_columns or -1 for weight in checkpoint.weights.values()}
        if len(widths) > 1:
            raise RefusedError(
                f"AWQ has one group size for the whole model, and this one has {sorted(widths)}"
            )
        tensors = dict(checkpoint.tensors)
        for module, weight in checkpoint.weights.items():
            zeros = _with_nibbles(zero_words(weight, _INT4.midpoint), INTERLEAVE)
            tensors[f"{module}.qweight"] = as_interleaved(weight.codes)
            tensors[f"{module}.qzeros"] = transposed(zeros)
            tensors[f"{module}.scales"] = transposed(weight.scales)
        dense = dense_names(checkpoint)
        dense.pop(family_of(checkpoint.config).head, None)
        settings = {
            "quant_method": "awq",
            "version": "gemm",
            "bits": _INT4.bits,
            "group_size": next(iter(widths), 128),
            "zero_point": True,
            "modules_to_not_convert": list(dense) or None,
        }
        config = checkpoint.config | {"quantization_config": settings}
        return Output(tensors, config)


def _refuse_other_layouts(settings: Settings) -> None:
    bits = settings.integer("w_bit" if settings.has("w_bit") else "bits", least=1, most=32)
    others = {settings.text(key, "gemm") for key in ("version", "format", "checkpoint_format")} - {"gemm"}
    others |= {settings.text("backend", "")} & {"llm-awq"}
    if others or bits != _INT4.bits:
        found = f"the layout {min(others)!r}" if others else f"{bits} bits"
        raise UnsupportedError(
            f"{settings.file}: AWQ with {found} is not supported. Use a 4-bit GEMM release of the model."
        )


def _read_weight(module: Module, width: int, has_zeros: bool, headers_only: bool) -> Weight:
    packed = module.take_matrix("qweight", ("I32",))
    rows, columns = 8 * packed.shape[1], packed.shape[0]
    if columns % (width or 1):
        message = "the config's group size does not divide the columns"
        raise module.fault("tensor-shape", "qweight", message, packed, f"a multiple of {width}", columns)
    groups = columns // (width or columns)
    scales = module.take("scales", FLOATS, (groups, rows))
    zeros = None
    if has_zeros or "qzeros" in module.tensors:
        words = module.take("qzeros", ("I32",), (groups, rows // 8))
        if has_zeros if headers_only else not all_fields_equal(words, _INT4.bits, _INT4.midpoint):
            if not has_zeros:
                message = "the config denies zero points, but these are not all the midpoint"
                raise module.fault("zero-point-invalid", "qzeros", message, words)
            zeros = PackedDownColumns(_with_nibbles(transposed(words), _NIBBLE_OF_ROW), _INT4.bits, rows)
    return Weight(
        module.name,
        (rows, columns),
        Scheme(_INT4, 1, width, scales.dtype, zero=None if zeros is None else "int"),
        Codes(packed, Packing.INTERLEAVED, _INT4.bits, rows, columns),
        transposed(scales),
        zeros=zeros,
    )


def _with_nibbles(words: Tensor, order: Sequence[int]) -> Tensor:
    """Words whose nibble i is nibble `order[i]` of the given ones."""
    return mapped(words, "I32", partial(_gather_nibbles, order=order))


def _gather_nibbles(words: Array, order: Sequence[int]) -> Array:
    result = np.zeros_like(words)
    for place, origin in enumerate(order):
        result |= (words >> 4 * origin & 15) << 4 * place
    return result


ADAPTER = Awq()
