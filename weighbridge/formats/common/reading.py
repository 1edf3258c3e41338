"""What every reader does: take a module's tensors, check them, and account for all the rest."""

import math
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace

import numpy as np

from weighbridge.families import family_of
from weighbridge.formats.common.naming import dense_matrices
from weighbridge.formats.common.settings import without_quantization
from weighbridge.ir.checkpoint import Checkpoint
from weighbridge.ir.dtypes import DENSE_FLOATS, round_to
from weighbridge.ir.findings import CheckpointError, Finding, Severity, damaged
from weighbridge.ir.name_order import natural_key
from weighbridge.ir.stack import Stack
from weighbridge.ir.tensor import Tensor
from weighbridge.ir.weight import Factor, Weight
from weighbridge.storage import inventory
from weighbridge.storage.output.provenance import read_reciprocal_originals
from weighbridge.storage.source import Source

FLOATS = ("BF16", "F16", "F32")
EXPORT_AGAIN = "Export the model again."
STALE_CONFIG = "No layer is quantized. Remove the quantization config, or convert with --to dense."

# A tensor with one of these names changes what its module's weight means, so it must never pass as plain.
_QUANTIZATION_TENSORS = frozenset(
    """weight_packed weight_scale weight_scale_2 weight_scale_inv weight_zero_point weight_global_scale
    weight_g_idx weight_codebook zero_point qweight dqweight qzeros g_idx e2m1 scale_quant pre_quant_scale
    scale_packed forward_hadamard_matrix SCB absmax""".split()  # noqa: SIM905
)
_SCALES_OF_STACKS = ("_weight_scale", "_weight_scale_2", "_scale_inv")
# A longer vector of bytes is taken for packed weights, and not for flags or a small table.
_MOST_PLAIN_BYTES = 256


class Module:
    """The tensors of one module that the reader has not taken yet."""

    def __init__(self, name: str, tensors: dict[str, Tensor], reader: "Reader") -> None:
        self.name, self.tensors, self._reader = name, tensors, reader
        self._first = next(iter(tensors.values()), None)

    def take(self, part: str, dtypes: Collection[str], shape: tuple[int, ...] | None = None) -> Tensor:
        """A required tensor. Axes of length one may be missing from its shape, or extra."""
        tensor = self.tensors.pop(part, None)
        if tensor is None:
            raise self.fault(
                "tensor-missing", part, "the module's scheme needs this tensor, and it is missing"
            )
        if tensor.dtype not in dtypes:
            raise self.fault(
                "tensor-dtype", part, "the dtype is wrong", tensor, " or ".join(dtypes), tensor.dtype
            )
        if shape is None or tensor.shape == shape:
            return tensor
        is_vector = math.prod(shape) == max(shape, default=1) and len(tensor.shape) < 2
        if tensor.size == math.prod(shape) and (is_vector or tensor.size == 1 or tensor.shape == (*shape, 1)):
            return tensor.reshape(*shape)
        message = "the shape does not fit the module's bits and group size"
        raise self.fault("tensor-shape", part, message, tensor, list(shape), list(tensor.shape))

    def take_matrix(self, part: str, dtypes: Collection[str]) -> Tensor:
        tensor = self.take(part, dtypes)
        if len(tensor.shape) != 2 or tensor.size == 0:
            raise self.fault("tensor-shape", part, "this must be a matrix", tensor, found=list(tensor.shape))
        return tensor

    def take_factor(self, part: str, divides: bool = False, length: int = 1) -> Factor:
        values = self.take(part, FLOATS, (length,))
        role = "weight" if part.startswith("weight") else "input"
        original = self._reader.originals.get(f"{self.name}.{role}")
        if original is not None:
            with np.errstate(divide="ignore"):
                # The record is stale if someone has changed the tensor since.
                if round_to(1 / np.array([original]), "F32").tolist() != values.read_floats().tolist():
                    original = None
        return Factor(values, divides, original)

    def discard(self, part: str, reason: str) -> None:
        """Take an optional tensor that carries no information."""
        if self.tensors.pop(part, None) is not None:
            self.leave_out(part, reason)

    def leave_out(self, part: str, reason: str) -> None:
        self._reader.source.left_out[f"{self.name}.{part}"] = reason

    def fault(
        self,
        code: str,
        part: str,
        message: str,
        tensor: Tensor | None = None,
        expected: object = None,
        found: object = None,
    ) -> CheckpointError:
        file = (
            (tensor and tensor.file) or (self._first and self._first.file) or self._reader.source.origin.label
        )
        name = f"{self.name}.{part}" if part else self.name
        return damaged(
            code, message, file=file, tensor=name, expected=expected, found=found, fix=EXPORT_AGAIN
        )


class Reader:
    """Turns a source's tensors into a checkpoint, module by module."""

    def __init__(self, source: Source, format_name: str, own_files: Iterable[str] = ()) -> None:
        self.source, self.format_name = source, format_name
        self.weights: dict[str, Weight] = {}
        self.modules: dict[str, dict[str, Tensor]] = defaultdict(dict)
        # The stacked module that each expert was cut from.
        self.stacked_as: dict[str, str] = {}
        self.stacks: dict[str, tuple[Stack, ...]] = {}
        # For a module that is read together with its fused siblings: what cuts its own rows out.
        self.cuts: dict[str, Callable[[Weight], Weight]] = {}
        self.originals: dict[str, float] = {}
        for name, tensor in source.tensors.items():
            module, _, part = name.rpartition(".")
            self.modules[module][sys.intern(part) if module else name] = tensor
        self.side_files = dict(source.files)
        for own in own_files:
            if name := inventory.find_name(self.side_files, own) or "":
                del self.side_files[name]
                source.left_out[name] = f"describes the {format_name} quantization"
        provenance = self.side_files.pop(inventory.PROVENANCE, None)
        if provenance is not None and not source.headers_only:
            with source.surviving_damage():
                self.originals = read_reciprocal_originals(provenance)

    def module(self, name: str) -> Module:
        return Module(name, self.modules[name], self)

    def note(self, code: str, severity: Severity, message: str, tensor: str | None, fix: str | None) -> None:
        file = None if tensor else self.source.config_file
        self.source.notes.append(Finding(code, severity, message, file, tensor, fix=fix))

    def read_modules(
        self, is_quantized: Callable[[dict[str, Tensor]], bool], read: Callable[[Module], Weight]
    ) -> None:
        for name in sorted(
            (name for name, parts in self.modules.items() if is_quantized(parts)), key=natural_key
        ):
            try:
                weight = read(self.module(name))
                self.weights[name] = self.cuts[name](weight) if name in self.cuts else weight
            except CheckpointError as error:
                del self.modules[name]
                named = error.finding if error.finding.tensor else replace(error.finding, tensor=name)
                self.source.report(CheckpointError(named))

    def record_stack(self, block: str, stack: Stack) -> None:
        self.stacks[block] = (*self.stacks.get(block, ()), stack)

    def finish(self, is_declared_quantized: Callable[[str], bool] | None = None, fix: str = "") -> Checkpoint:
        """The checkpoint. Whatever the adapter did not take is a plain tensor, unless it cannot be.

        `fix` is for a wrong declaration in a format that cannot be rewritten.
        """
        source = self.source
        tensors = {}
        for module, parts in self.modules.items():
            if not parts or self._has_strays(module, parts):
                continue
            for part, tensor in parts.items():
                tensors[f"{module}.{part}" if module else part] = tensor
                if module in self.weights and part != "bias":
                    message = "an unknown tensor of a quantized module; it is carried as it is"
                    self.note(
                        "tensor-unknown", "warning", message, f"{module}.{part}", "Check what reads it."
                    )
        checkpoint = Checkpoint(
            self.format_name,
            source.origin,
            without_quantization(source.config),
            self.weights,
            tensors,
            side_files=self.side_files,
            left_out=source.left_out,
            notes=source.notes,
            stacks=self.stacks,
        )
        if is_declared_quantized is not None:
            self._check_declarations(checkpoint, is_declared_quantized, fix)
        return checkpoint

    def _has_strays(self, module: str, parts: dict[str, Tensor]) -> bool:
        strays = sorted(parts.keys() & _QUANTIZATION_TENSORS)
        strays += [part for part, tensor in parts.items() if _holds_codes(part, tensor)]
        if "weight" in parts and module in self.weights:
            strays.append("weight")
        if not strays:
            return False
        if self.format_name == "dense":
            code, message = "quantization-undeclared", "this tensor is quantized, but no config declares how"
            fix = "Restore the quantization_config of config.json; the parameters cannot be guessed."
        else:
            code, fix = "tensor-unexpected", EXPORT_AGAIN
            message = (
                f"the {self.format_name} config gives this tensor no meaning, or its module is incomplete"
            )
        name = f"{module}.{strays[0]}" if module else strays[0]
        self.source.report(damaged(code, message, file=parts[strays[0]].file, tensor=name, fix=fix))
        return True

    def _check_declarations(
        self, checkpoint: Checkpoint, is_declared_quantized: Callable[[str], bool], fix: str
    ) -> None:
        family = family_of(checkpoint.config)
        rewrite = f"Rewrite the config with `weighbridge convert SRC DST --to {self.format_name}`."
        fix = (fix or rewrite) if self.weights else STALE_CONFIG
        for module in dense_matrices(checkpoint):
            if (family.is_block_linear(module) or module == family.head) and is_declared_quantized(module):
                message = "the config calls this layer quantized, but it is stored dense"
                self.note("dense-layer-not-ignored", "error", message, module, fix)
        for module in self.weights:
            if not is_declared_quantized(module):
                message = "the layer is quantized, but the config tells loaders to skip it"
                self.note("quantized-layer-ignored", "error", message, module, fix)


def is_plain_order(group_index: Tensor, group_size: int) -> bool:
    values = group_index.read()
    return bool(np.array_equal(values, np.arange(len(values)) // (group_size or len(values))))


def _holds_codes(part: str, tensor: Tensor) -> bool:
    """Whether a tensor can only be part of a quantized weight, whatever it is called."""
    axes = len(tensor.shape)
    if part.endswith(_SCALES_OF_STACKS):
        return True
    if tensor.dtype.startswith(("F8_", "F4_")):
        return tensor.size > 1
    if tensor.dtype in ("U8", "I8"):
        # Old checkpoints store a causal mask as bytes, and Transformer Engine a pickle of its own state.
        is_mask = axes == 4 and tensor.shape[:2] == (1, 1) and tensor.shape[2] == tensor.shape[3]
        return not is_mask and part != "_extra_state" and (axes > 1 or tensor.size > _MOST_PLAIN_BYTES)
    is_weight = part == "weight" and axes > 1
    return tensor.dtype not in DENSE_FLOATS and (is_weight or (axes > 2 and tensor.dtype in ("I32", "U32")))
