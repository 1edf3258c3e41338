"""One record of a package, to and from a Weight."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from weighbridge.formats.common.reading import FLOATS, Module
from weighbridge.formats.common.settings import Settings
from weighbridge.formats.rotorquant.stream import BITS, read_codes, stream_bytes, write_codes
from weighbridge.ir.dtypes import Array, ceil_div, round_up, to_float
from weighbridge.ir.findings import UnsupportedError
from weighbridge.ir.rotor import rotor
from weighbridge.ir.scheme import CODEBOOK3, Scheme
from weighbridge.ir.tensor import Computed, Tensor
from weighbridge.ir.weight import Weight
from weighbridge.kernels.decode import Decoded

_TENSOR_KEYS = ("packed_indices", "codebook", "scales", "centers", "lowrank_A", "lowrank_B")
_SHAPE_KEYS = ("shape", "orig_shape", "original_shape")


@dataclass(frozen=True, slots=True)
class Recipe:
    """The settings that a package gives all its records."""

    block_size: int = 128
    seed: int = 1337
    rotor_angle_scale: float = 1.0

    def row_sizes(self, columns: int) -> dict[str, int]:
        rotated = round_up(columns, 3)
        return {
            "row_size": columns,
            "row_rot_size": rotated,
            "row_padded_size": round_up(rotated, self.block_size),
        }


def refuse_unknown_tensors(settings: Settings, known: tuple[str, ...]) -> None:
    for key, value in settings.values.items():
        if key not in known and _holds_tensors(value):
            raise UnsupportedError(
                f"{settings.file}: {settings.where}: the key {key!r} holds tensors that may change the "
                "weights, and its meaning is unknown. Dequantize the package with the code that wrote it."
            )


def record_tensors(record: Settings, recipe: Recipe) -> dict[str, Tensor]:
    refuse_unknown_tensors(record, _TENSOR_KEYS)
    for key in ("bits", "block_size", "seed", "rotor_angle_scale"):
        if record.has(key) and record.values[key] != getattr(recipe, key, BITS):
            raise record.invalid(f"{record.where}.{key} differs from the package's", record.values[key])
    tensors = {key: record.values[key] for key in _TENSOR_KEYS if record.has(key)}
    for key, value in tensors.items():
        if not isinstance(value, Tensor):
            raise record.invalid(f"{record.where}.{key} must be a tensor", value)
    return {key: tensor for key, tensor in tensors.items() if tensor.size}


def recorded_shape(record: Settings) -> tuple[int, ...] | None:
    shape = next((record.values[key] for key in _SHAPE_KEYS if record.has(key)), None)
    if shape is not None and not (isinstance(shape, list) and all(type(n) is int and n > 0 for n in shape)):
        raise record.invalid(f"the shape of {record.where} must be a list of positive whole numbers", shape)
    return None if shape is None else tuple(shape)


def row_layout(record: Settings, recipe: Recipe) -> tuple[int, int]:
    rows, columns = record.integer("n_rows", least=1), record.integer("row_size", least=1)
    for key, size in recipe.row_sizes(columns).items():
        if record.integer(key, size) != size:
            message = f"{record.where}.{key} must be {size}, for this row_size and block_size"
            raise record.invalid(message, record.values[key])
    return rows, columns


def read_weight(module: Module, recipe: Recipe, rows: int, columns: int) -> Weight:
    """The record without its residual. `module.name` is the tensor's name, which seeds the rotor."""
    padded = recipe.row_sizes(columns)["row_padded_size"]
    grid = (rows, padded // recipe.block_size)
    packed = _take_flat(module, "packed_indices", ("U8",), stream_bytes(rows * padded))
    scales, centers = (_take_flat(module, part, FLOATS, math.prod(grid)) for part in ("scales", "centers"))
    transform = (
        rotor(module.name, recipe.seed, recipe.rotor_angle_scale) if recipe.rotor_angle_scale else None
    )
    kind = transform.kind if transform else None
    return Weight(
        module.name.removesuffix(".weight"),
        (rows, columns),
        Scheme(CODEBOOK3, 1, recipe.block_size, scales.dtype, centered=True, input_transform=kind),
        read_codes(packed, rows, padded),
        scales.reshape(*grid),
        centers=centers.reshape(*grid),
        codebook=_take_flat(module, "codebook", FLOATS, 1 << BITS),
        input_transform=transform,
    )


def take_residual(module: Module, rows: int, columns: int) -> tuple[Tensor, Tensor] | None:
    if not module.tensors.keys() & {"lowrank_A", "lowrank_B"}:
        return None
    left = module.take_matrix("lowrank_A", FLOATS)
    if left.shape[0] != rows:
        message = "the residual's rows are not the weight's"
        raise module.fault("tensor-shape", "lowrank_A", message, left, rows, left.shape[0])
    return left, module.take("lowrank_B", FLOATS, (left.shape[1], columns))


def with_residual(weight: Weight, residual: tuple[Tensor, Tensor] | None) -> Weight:
    rank = residual[0].shape[1] if residual else 0
    return replace(weight, scheme=replace(weight.scheme, residual_rank=rank), residual=residual)


def decoded_flat(line: Weight, rows: int, residual: tuple[Tensor, Tensor] | None) -> Tensor:
    """A record of one long row as a float32 matrix. Its blocks and triples run across the matrix's rows."""
    columns = line.shape[1] // rows
    return Computed("F32", (rows, columns), partial(_flat_rows, line, columns, residual))


def write_record(weight: Weight, recipe: Recipe) -> dict[str, Any]:
    sizes = recipe.row_sizes(weight.shape[1])
    if weight.codes.columns != sizes["row_padded_size"] or weight.centers is None:
        raise ValueError(f"{weight.name}: the codes are not padded to {sizes['row_padded_size']} columns")
    left, right = weight.residual or (None, None)
    return {
        "n_rows": weight.shape[0],
        **sizes,
        "packed_indices": write_codes(weight.codes),
        "centers": weight.centers.reshape(weight.centers.size),
        "scales": weight.scales.reshape(weight.scales.size),
        "codebook": weight.codebook,
        "lowrank_A": left,
        "lowrank_B": right,
    }


def _take_flat(module: Module, part: str, dtypes: tuple[str, ...], count: int) -> Tensor:
    tensor = module.take(part, dtypes)
    if tensor.size != count or sum(length > 1 for length in tensor.shape) > 1:
        message = "the size does not fit the record's shape and the package's block_size"
        raise module.fault("tensor-shape", part, message, tensor, [count], list(tensor.shape))
    return tensor.reshape(count)


def _flat_rows(
    line: Weight, columns: int, residual: tuple[Tensor, Tensor] | None, start: int, stop: int
) -> Array:
    # A stretch that begins on a byte, a triple and a block is a weight of its own.
    block, begin, end = line.scheme.cell_columns, start * columns, stop * columns
    first = begin - begin % math.lcm(8, 3, block)
    last = round_up(round_up(end, 3), block)

    def cells(tensor: Tensor | None) -> Tensor:
        assert tensor is not None
        return (
            tensor.reshape(tensor.size)
            .slice_rows(first // block, ceil_div(last, block))
            .reshape(1, (last - first) // block)
        )

    packed = line.codes.tensor.reshape(line.codes.tensor.size).slice_rows(
        stream_bytes(first), stream_bytes(last)
    )
    stretch = replace(
        line,
        shape=(1, end - first),
        codes=read_codes(packed, 1, last - first),
        scales=cells(line.scales),
        centers=cells(line.centers),
    )
    values: Array = Decoded(stretch).read()[0, begin - first :].reshape(stop - start, columns)
    if residual is not None:
        values = (
            values
            + to_float(residual[0].read_rows(start, stop), residual[0].dtype) @ residual[1].read_floats()
        )
    return values


def _holds_tensors(value: object) -> bool:
    if isinstance(value, dict | list):
        return any(map(_holds_tensors, value.values() if isinstance(value, dict) else value))
    return isinstance(value, Tensor) and value.size > 0
