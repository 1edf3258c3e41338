"""auto-round's integer modules. Their shapes give the bits and the groups, since `extra_config` can err."""

from dataclasses import replace

import numpy as np

from weighbridge.formats.auto_round.config import INTERLEAVED, Config, Declared
from weighbridge.formats.common.packed_words import V1, LayerSettings, read_column_stream, read_interleaved
from weighbridge.formats.common.reading import Module, Reader
from weighbridge.formats.common.transposed import group_width
from weighbridge.ir.dtypes import ceil_div
from weighbridge.ir.rearranged import transposed
from weighbridge.ir.scheme import WHOLE
from weighbridge.ir.tensor import mapped
from weighbridge.ir.weight import Weight
from weighbridge.kernels.fields import PackedDownColumns

_FIX = "Correct extra_config, or convert the model to another format."


def read_integers(module: Module, declared: Declared, config: Config, reader: Reader) -> Weight:
    if declared.origin == "pattern" and declared.is_dense:
        # The entry for a router, `.*mlp\.gate.*`, also matches `mlp.gate_proj`.
        _note_conflict(module, declared, reader, "16 bits")
        declared = config.default
    kind = declared.settings.text("data_type", "int")
    if not declared.is_dense and (not kind.startswith(("int", "rtn_int", "opt_rtn_int")) or "_dq" in kind):
        raise config.unsupported(f"data_type {kind[:80]!r} in qweight")
    if declared.activation_bits:
        raise config.unsupported(f"act_bits {declared.activation_bits} on integer weights")
    said = (declared.bits, group_width(declared.settings, "group_size"))
    if config.packing == INTERLEAVED and not declared.is_dense and declared.bits != 4:
        raise config.unsupported(f"AWQ packing of {declared.bits} bits")
    bits, width = _stored_form(module, said, config)
    if (bits, width) != said:
        _note_conflict(module, declared, reader, f"{said[0]} bits, group size {said[1] or -1}")
    is_symmetric = declared.settings.flag("sym", False)
    if config.packing == INTERLEAVED:
        # Symmetric layers store zero points too, so their absence is a fault either way.
        has_zeros = not is_symmetric or "qzeros" not in module.tensors
        return read_interleaved(module, width, has_zeros, reader.source.headers_only)
    layer = LayerSettings(bits, width, is_symmetric, desc_act=False)
    weight = read_column_stream(module, layer, config.packing, reader)
    return (
        weight if config.packing != V1 or reader.source.headers_only else _unwrapped(weight, module, reader)
    )


def _stored_form(module: Module, said: tuple[int, int], config: Config) -> tuple[int, int]:
    """The bits and the group size. Where shapes cannot give them, the config's, to be found wanting."""
    shapes = [
        tensor.shape for part in ("qweight", "qzeros", "scales") if (tensor := module.tensors.get(part))
    ]
    bits, width = min(said[0], 8), said[1]
    if len(shapes) < 3 or any(len(shape) != 2 or 0 in shape for shape in shapes):
        return bits, width
    (height, _), (groups, zero_words), (_, rows) = shapes
    if config.packing == INTERLEAVED:
        bits, columns = 4, height
    else:
        if 32 * zero_words % rows == 0 and 1 <= 32 * zero_words // rows <= 8:
            bits = 32 * zero_words // rows
        columns = 32 * height // bits
    # A short last group makes the quotient wrong, so it is believed only if it is a usual size.
    quotient = columns // groups
    options = [width, group_width(config.settings, "group_size"), WHOLE]
    options += [quotient] if quotient.bit_count() == 1 else []
    return bits, next((size for size in options if ceil_div(columns, size or columns) == groups), width)


def _unwrapped(weight: Weight, module: Module, reader: Reader) -> Weight:
    """auto-round adds 1 to each field alone, so one of all ones is a zero point past the highest code."""
    if weight.zeros is None or all(tile.all() for tile in weight.zeros.tiles()):
        return weight
    message = "a zero point of 0 wrapped around when stored less one, and kernels decode it differently"
    reader.note("zero-point-wrapped", "warning", message, f"{module.name}.qzeros", "Quantize it again.")
    fields = PackedDownColumns(
        transposed(reader.source.tensors[f"{module.name}.qzeros"]), weight.codes.bits, weight.shape[0]
    )
    zeros = mapped(fields, "F32", lambda stored: stored + np.float32(1))
    return replace(weight, scheme=replace(weight.scheme, zero="float"), zeros=zeros)


def _note_conflict(module: Module, declared: Declared, reader: Reader, said: str) -> None:
    message = f"the config says {said}, which is not what the tensors hold; they were followed"
    reader.note(
        "config-conflict", "warning" if declared.origin == "pattern" else "error", message, module.name, _FIX
    )
