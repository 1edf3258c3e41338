"""From a folder that mlx-lm loads to a checkpoint with the names and values of the Hugging Face one."""

from dataclasses import replace

import numpy as np

from weighbridge.families import Family, family_of
from weighbridge.families.mlx import MlxEntry
from weighbridge.families.sizes import Sizes
from weighbridge.formats.common.reading import EXPORT_AGAIN, FLOATS, Module, Reader
from weighbridge.formats.common.settings import KnownKeys, Settings
from weighbridge.formats.mlx import conventions
from weighbridge.formats.mlx.modes import AFFINE, FLOAT_MODES, KEY, Declared, Mode, unknown_keys
from weighbridge.ir.checkpoint import Checkpoint, text_config, with_text_sections
from weighbridge.ir.dtypes import Array
from weighbridge.ir.findings import UnsupportedError, damaged
from weighbridge.ir.shifted import Unshifted
from weighbridge.ir.stack import Stack
from weighbridge.ir.tensor import Tensor, mapped
from weighbridge.ir.weight import Codes, Factor, Packing, Weight, affine_weight
from weighbridge.storage import limits
from weighbridge.storage.source import Source

_ACTIVATIONS = "quantize_activations"
# A stack's global scale is its largest magnitude, which the largest E4M3 scale times the largest level makes.
_LARGEST_NVFP4 = 448 * 6
_COLOURS = 3


def read_folder(source: Source, entry: MlxEntry, format_name: str) -> Checkpoint:
    declared, family = Declared.of(source), family_of(source.config)
    _refuse_other_towers(source, entry)
    renamed, stacks = _as_original(source, entry)
    reader = Reader(replace(source, tensors=renamed), format_name)
    for block, stack in stacks:
        reader.record_stack(block, stack)
    if declared:
        modules = _Modules(declared, entry, family, Sizes(family.decoder, text_config(source.config)))
        reader.read_modules(lambda parts: not parts.keys().isdisjoint(("scales", "biases")), modules.read)
    checkpoint = reader.finish()
    checkpoint.config = with_text_sections(
        checkpoint.config, lambda section: {k: v for k, v in section.items() if k not in (KEY, _ACTIVATIONS)}
    )
    if conventions.is_shifted(entry, source.tensors):
        for name, tensor in checkpoint.tensors.items():
            if offset := conventions.norm_shift(entry, family, name, tensor):
                checkpoint.tensors[name] = Unshifted(tensor, offset)
                checkpoint.derived.add(name)
            else:
                checkpoint.tensors[name] = conventions.turned(entry, name, tensor)
    unknown = unknown_keys(source) | {_ACTIVATIONS: source.config.get(_ACTIVATIONS) or None}
    KnownKeys().note_others(checkpoint, [Settings(unknown, source.config_file, KEY)])
    if declared:
        _check_overrides(reader, checkpoint, declared, entry)
    return checkpoint


def stored_module(entry: MlxEntry, module: str) -> str:
    """The name under which mlx-lm has a module, or the stack that holds it."""
    place = entry.stack_of(module)
    return entry.stored_name(place[0] if place else module)


def _refuse_other_towers(source: Source, entry: MlxEntry) -> None:
    for name, tensor in source.tensors.items():
        has_colours_last = len(tensor.shape) > 3 and tensor.shape[-1] == _COLOURS != tensor.shape[1]
        if entry.skipped and has_colours_last:
            raise UnsupportedError(
                f"{tensor.file}: {name}: a vision tower with its colours on the last axis is not supported. "
                "Use a folder that mlx-lm wrote, or the Hugging Face original."
            )


def _as_original(source: Source, entry: MlxEntry) -> tuple[dict[str, Tensor], list[tuple[str, Stack]]]:
    """The tensors under their Hugging Face names, each expert's apart, and the stacks that held those."""
    tensors: dict[str, Tensor] = {}
    stacks: dict[tuple[str, Stack], None] = {}
    for stored, tensor in source.tensors.items():
        name = entry.original_name(stored)
        module, _, part = name.rpartition(".")
        own, member = {name: tensor}, entry.member_of(module)
        if member is not None:
            weight = source.tensors.get(f"{stored.removesuffix(part)}weight", tensor)
            if not tensor.size or not tensor.shape or tensor.shape[:1] != weight.shape[:1]:
                message, found = "the first axis must count the stack's experts", list(tensor.shape)
                source.report(
                    damaged(
                        "tensor-shape",
                        message,
                        file=tensor.file,
                        tensor=stored,
                        found=found,
                        fix=EXPORT_AGAIN,
                    )
                )
                continue
            if len(tensors) + tensor.shape[0] > limits.TENSOR_COUNT:
                raise UnsupportedError(f"{tensor.file}: {stored}: more experts than {limits.TENSOR_COUNT:,}")
            block, _, leaf = member.partition(".experts.#.")
            stack = Stack(f"{module.removeprefix(block)[1:]}.weight", (leaf,))
            stacks[block, stack] = None
            own = {
                f"{block}.experts.{e}.{leaf}.{part}": stack.expert(tensor, e) for e in range(tensor.shape[0])
            }
        for twice in sorted(own.keys() & tensors.keys())[:1]:
            message = "the tensor is stored under mlx-lm's name and under its original one"
            source.report(
                damaged("tensor-duplicated", message, file=tensor.file, tensor=twice, fix=EXPORT_AGAIN)
            )
        tensors |= own
    return tensors, list(stacks)


class _Modules:
    def __init__(self, declared: Declared, entry: MlxEntry, family: Family, sizes: Sizes) -> None:
        self._declared, self._entry, self._family, self._sizes = declared, entry, family, sizes

    def read(self, module: Module) -> Weight:
        words = module.take_matrix("weight", ("U32",))
        stored = stored_module(self._entry, module.name)
        mode = self._declared.overrides.get(stored) or self._by_shapes(module, words) or self._declared.usual
        rows, (groups, spare) = words.shape[0], divmod(32 * words.shape[1], mode.bits * mode.group_size)
        if spare:
            message = f"a row is not a whole number of groups of {mode.group_size} codes of {mode.bits} bits"
            raise module.fault("tensor-shape", "weight", message, words, found=list(words.shape))
        codes = Codes(words, Packing.STREAM, mode.bits, rows, groups * mode.group_size)
        if mode.name == AFFINE:
            scales, centers = (module.take(part, FLOATS, (rows, groups)) for part in ("scales", "biases"))
            return affine_weight(module.name, codes, mode.group_size, scales, centers)
        scheme, factor = FLOAT_MODES[mode.name], None
        scales = module.take("scales", ("U8",), (rows, groups)).view(scheme.scale_dtype)
        if scheme.is_nvfp4 and "global_scale" in module.tensors and self._entry.stack_of(module.name):
            factor = Factor(mapped(module.take("global_scale", ("F32",), (1,)), "F32", _multiplier))
            scheme = replace(scheme, global_scale="tensor")
        for part in sorted(module.tensors.keys() & {"biases", "global_scale"}):
            raise module.fault(
                "tensor-unexpected", part, f"the mode {mode.name} gives this tensor no meaning"
            )
        return Weight(module.name, (rows, codes.columns), scheme, codes, scales, global_scale=factor)

    def _by_shapes(self, module: Module, words: Tensor) -> Mode | None:
        """The loader goes by the model's own width for a module that the config does not list."""
        part, scales = self._family.part(module.name), module.tensors.get("scales")
        axes = self._sizes.shape(part.shape) if part else []
        if scales is None or len(scales.shape) != 2 or len(axes) != 2 or len(axes[1]) != 1:
            return None
        return Mode.by_shapes(words.shape[1], scales.shape[1], axes[1][0], scales.dtype == "U8")


def _multiplier(peak: Array) -> Array:
    return peak / np.float32(_LARGEST_NVFP4)


def _check_overrides(reader: Reader, checkpoint: Checkpoint, declared: Declared, entry: MlxEntry) -> None:
    fix = f"Rewrite the config with `weighbridge convert SRC DST --to {checkpoint.format}`."
    for stored, mode in declared.overrides.items():
        name = entry.original_name(stored)
        module = (entry.member_of(name) or name).replace(".#.", ".0.")
        if mode is None and module in checkpoint.weights:
            message = "the layer is quantized, but the config tells loaders to skip it"
            reader.note("quantized-layer-ignored", "error", message, stored, fix)
        elif mode is not None and f"{module}.weight" in checkpoint.tensors:
            message = "the config calls this layer quantized, but it is stored dense"
            reader.note("dense-layer-not-ignored", "error", message, stored, fix)
