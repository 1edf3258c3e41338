"""Reading a package, with guards where the format is inferred and not confirmed."""

import math
from dataclasses import replace

from weighbridge.families import family_of
from weighbridge.formats.adapter import ReadOptions
from weighbridge.formats.common.base_model import (
    adopt_base,
    check_base,
    embedding_name,
    note_missing_base,
    untied,
    weight_shape,
)
from weighbridge.formats.common.reading import Module, Reader
from weighbridge.formats.common.settings import KnownKeys, Settings
from weighbridge.formats.rotorquant.records import (
    Recipe,
    decoded_flat,
    read_weight,
    record_tensors,
    recorded_shape,
    refuse_unknown_tensors,
    row_layout,
    take_residual,
    with_residual,
)
from weighbridge.formats.rotorquant.stream import BITS, better_bit_order
from weighbridge.ir.checkpoint import Checkpoint
from weighbridge.ir.dtypes import same_bytes
from weighbridge.ir.findings import Finding, UnsupportedError, damaged
from weighbridge.ir.name_order import natural_key
from weighbridge.ir.tensor import Tensor
from weighbridge.ir.weight import Weight
from weighbridge.kernels.decode import Decoded
from weighbridge.storage.containers.stored import StoredTensor
from weighbridge.storage.source import Source

HEAD_WEIGHT = "lm_head.weight"
# Read rightly, a package is about 0.19 from its base; with a wrong seed, 0.40 or more.
_PLAUSIBLE_ERROR = 0.35
_LARGEST_BLOCK = 1 << 20
_RECIPE = KnownKeys("bits block_size seed rotor_angle_scale lowrank_rank rowwise")
_RECORD = KnownKeys(
    """n_rows row_size row_rot_size row_padded_size shape orig_shape original_shape dtype orig_dtype numel
    packed_indices codebook scales centers lowrank_A lowrank_B"""
)
_KEYS = KnownKeys("model_id passthrough") | _RECIPE | (_RECIPE | _RECORD).under("quantized.*")


def read_package(source: Source, options: ReadOptions, format_name: str) -> Checkpoint:
    package = Settings(source.package, source.origin.label, "the package")
    recipe = _read_recipe(package)
    refuse_unknown_tensors(package, ("quantized", "passthrough"))
    package.text("model_id")
    reader = Reader(replace(source, tensors=_passthrough(package)), format_name)
    base = options.open_base(package.values["model_id"])

    records = _Records(package, recipe, reader, base)
    for name in sorted(package.section("quantized").values, key=lambda name: natural_key(str(name))):
        with source.surviving_damage():
            records.read(name)
    if not source.headers_only and (order := better_bit_order(records.as_stored)):
        message = "the codes fit another bit order clearly better than the one known, the lowest bit first"
        fix = "Dequantize the package with the code that wrote it."
        source.report(damaged("rotorquant-bit-order", message, file=package.file, found=order, fix=fix))

    checkpoint = reader.finish()
    _KEYS.note_others(checkpoint, [package])
    checkpoint.model_id = package.values["model_id"]
    checkpoint.tensors |= records.dense
    checkpoint.derived |= records.dense.keys()
    if base is None:
        note_missing_base(checkpoint, "config or tokenizer")
        return checkpoint
    check_base(checkpoint, base, source, _PLAUSIBLE_ERROR)
    lacking = adopt_base(checkpoint, base, source)
    if family_of(checkpoint.config).ties_head:
        if HEAD_WEIGHT in lacking:
            lacking.remove(HEAD_WEIGHT)
            checkpoint.tensors.pop(HEAD_WEIGHT, None)
        _settle_tied_head(checkpoint, source.headers_only)
    for name in lacking:
        message = "the package lacks this tensor, so it is taken from the base model"
        checkpoint.notes.append(Finding("tensor-from-base", "warning", message, tensor=name))
    return checkpoint


class _Records:
    """Row-wise records of matrices become weights. The others can only be decoded to dense tensors."""

    def __init__(self, package: Settings, recipe: Recipe, reader: Reader, base: Checkpoint | None) -> None:
        self.package, self.recipe, self.reader, self.base = package, recipe, reader, base
        self.dense: dict[str, Tensor] = {}
        self.as_stored: list[Weight] = []

    def read(self, name: object) -> None:
        if not isinstance(name, str):
            raise self.package.invalid("the keys of quantized must be tensor names", name)
        record = Settings(self.package.values["quantized"][name], self.package.file, name)
        module = Module(name, record_tensors(record, self.recipe), self.reader)
        if name in self.reader.source.tensors:
            raise module.fault("tensor-duplicated", "", "the tensor is both quantized and passed through")
        shape = recorded_shape(record) or (weight_shape(self.base, name) if self.base else None)
        if record.has("n_rows"):
            self._read_rows(module, record, shape)
        elif not shape:
            raise UnsupportedError(
                f"{record.file}: {name}: this flat record does not say its shape. "
                "Name a model that has the tensor with --base."
            )
        else:
            self._read_flat(module, shape)

    def _read_rows(self, module: Module, record: Settings, shape: tuple[int, ...] | None) -> None:
        rows, columns = row_layout(record, self.recipe)
        if rows > 1 and not self.package.flag("rowwise", True):
            raise record.invalid(f"the package denies rowwise records, yet {module.name} has n_rows")
        weight = read_weight(module, self.recipe, rows, columns)
        weight = with_residual(weight, take_residual(module, rows, columns))
        self.as_stored.append(weight)
        is_reshaped = shape is not None and (len(shape) != 2 or rows == 1) and shape != weight.shape
        if shape is not None and is_reshaped and math.prod(shape) == weight.size:
            self._keep_dense(module.name, Decoded(weight).reshape(*shape))
        elif not module.name.endswith(".weight"):
            self._keep_dense(module.name, Decoded(weight))
        else:
            self.reader.weights[weight.name] = weight

    def _read_flat(self, module: Module, shape: tuple[int, ...]) -> None:
        rows, size = shape[0], math.prod(shape)
        line = read_weight(module, self.recipe, 1, size)
        self.as_stored.append(line)
        matrix = decoded_flat(line, rows, take_residual(module, rows, size // rows))
        self._keep_dense(module.name, matrix.reshape(*shape))

    def _keep_dense(self, name: str, tensor: Tensor) -> None:
        self.dense[name] = tensor
        message = (
            "the record is not a row-wise matrix; its layout is inferred, and it is read as a dense tensor"
        )
        fix = "Check it with `weighbridge verify PATH --against BASE`."
        self.reader.note("layout-inferred", "warning", message, name, fix)


def _read_recipe(package: Settings) -> Recipe:
    if (bits := package.integer("bits")) != BITS:
        raise UnsupportedError(
            f"{package.file}: RotorQuant packages of {bits} bits are not supported, only of 3"
        )
    usual = Recipe()
    return Recipe(
        package.integer("block_size", usual.block_size, 1, _LARGEST_BLOCK),
        package.integer("seed", usual.seed, -(1 << 64), 1 << 64),
        package.number("rotor_angle_scale", usual.rotor_angle_scale),
    )


def _passthrough(package: Settings) -> dict[str, Tensor]:
    for key in ("quantized", "passthrough"):
        if not package.has(key):
            raise package.invalid(f"the package has no {key}")
    tensors = package.section("passthrough").values
    for name, tensor in tensors.items():
        if not (isinstance(name, str) and isinstance(tensor, Tensor)):
            raise package.invalid("passthrough must map names to tensors", name)
    return dict(tensors)


def _place(tensor: Tensor) -> object:
    return (tensor.path, tensor.offset) if isinstance(tensor, StoredTensor) else tensor


def _settle_tied_head(checkpoint: Checkpoint, headers_only: bool) -> None:
    """Leave out a head that is the embedding again, and untie one that is not."""
    name = embedding_name(checkpoint)
    if name is None or weight_shape(checkpoint, HEAD_WEIGHT) is None:
        return
    head, embedding = checkpoint.tensors.get(HEAD_WEIGHT), checkpoint.tensors.get(name)
    if head is not None and embedding is not None and head.describe() == embedding.describe():
        if _place(head) == _place(embedding):
            del checkpoint.tensors[HEAD_WEIGHT]
            checkpoint.left_out[HEAD_WEIGHT] = "tied to the embedding, whose storage it shares"
            return
        if headers_only or all(map(same_bytes, head.tiles(), embedding.tiles())):
            return
    checkpoint.config = untied(checkpoint.config)
    message = "the base ties the head to the embedding, but the package's two differ, so they are untied"
    checkpoint.notes.append(Finding("head-untied", "warning", message, tensor=HEAD_WEIGHT))
