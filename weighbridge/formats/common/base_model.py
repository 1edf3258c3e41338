"""Completing a state dict or a package from the model that it was made from."""

from itertools import islice

import numpy as np

from weighbridge.families import family_of
from weighbridge.formats.common.experts import split_like
from weighbridge.formats.common.naming import dense_matrices
from weighbridge.ir.checkpoint import Checkpoint, Json, with_text_sections
from weighbridge.ir.dtypes import to_float
from weighbridge.ir.findings import Finding, damaged
from weighbridge.ir.reference import decode_reference
from weighbridge.storage.source import Source

_NAME_THE_BASE = "Name the model that was quantized with --base."
_SAMPLED_MODULES = 4
_SAMPLED_ROWS = 16


def untied(config: Json) -> Json:
    return with_text_sections(config, lambda section: section | {"tie_word_embeddings": False})


def embedding_name(checkpoint: Checkpoint) -> str | None:
    """The tensor of the token embedding, whether it is stored plain or quantized."""
    modules = (*dense_matrices(checkpoint), *checkpoint.weights)
    found = [
        f"{module}.weight" for module in filter(family_of(checkpoint.config).is_token_embedding, modules)
    ]
    return found[0] if len(found) == 1 else None


def weight_shape(checkpoint: Checkpoint, tensor_name: str) -> tuple[int, ...] | None:
    """The shape of a tensor, whether it is stored plain or quantized."""
    found = checkpoint.tensors.get(tensor_name) or checkpoint.weights.get(tensor_name.removesuffix(".weight"))
    return None if found is None else found.shape


def note_missing_base(checkpoint: Checkpoint, lacking: str) -> None:
    message = f"the file holds no {lacking}, and no base model was given"
    checkpoint.notes.append(
        Finding("base-missing", "warning", message, checkpoint.origin.label, fix=_NAME_THE_BASE)
    )


def check_base(checkpoint: Checkpoint, base: Checkpoint, source: Source, plausible_error: float) -> None:
    """Report a base of another shape, and warn of one that is further off than quantizing explains."""
    base = split_like(base, checkpoint)
    quantized = [f"{module}.weight" for module in checkpoint.weights]
    required = {*quantized, *checkpoint.derived} - {f"{family_of(base.config).head}.weight"}
    for name in (*quantized, *checkpoint.tensors):
        own, expected = weight_shape(checkpoint, name), weight_shape(base, name)
        if own != expected and (expected is not None or name in required):
            error = damaged(
                "base-mismatch",
                "the base model has no such tensor" if expected is None else "the base model's shape differs",
                file=checkpoint.origin.label,
                tensor=name,
                expected=expected and list(expected),
                found=own and list(own),
                fix=_NAME_THE_BASE,
            )
            source.report(error)
            return
    if source.headers_only:
        return
    sampled = (module for module in checkpoint.weights if f"{module}.weight" in base.tensors)
    for module in islice(sampled, _SAMPLED_MODULES):
        original = base.tensors[f"{module}.weight"]
        rows = min(original.shape[0], _SAMPLED_ROWS)
        wanted = to_float(original.read_rows(0, rows), original.dtype, np.float64)
        size = float(np.linalg.norm(wanted))
        distance = float(np.linalg.norm(decode_reference(checkpoint.weights[module], 0, rows) - wanted))
        if size and distance > plausible_error * size:
            finding = Finding(
                "base-disagrees",
                "warning",
                "the weights are further from the base model's than quantizing usually leaves them",
                tensor=module,
                expected=f"a relative error under {plausible_error}",
                found=f"{distance / size:.2f}",
                fix=f"{_NAME_THE_BASE} If this is that model, check the result with `weighbridge verify`.",
            )
            checkpoint.notes.append(finding)


def adopt_base(checkpoint: Checkpoint, base: Checkpoint, source: Source) -> list[str]:
    """Take the base's config, side files and every tensor that is lacking. Returns those tensors' names."""
    base = split_like(base, checkpoint)
    checkpoint.base, checkpoint.config = base.origin, dict(base.config)
    checkpoint.side_files = base.side_files | checkpoint.side_files
    # A module that could not be read stays absent: the base's copy would hide the damage from later checks.
    faulty = {fault.tensor or "" for fault in source.faults or ()}
    faulty |= {name.rpartition(".")[0] for name in faulty}

    def is_lacking(name: str) -> bool:
        return weight_shape(checkpoint, name) is None and not faulty & {name, name.removesuffix(".weight")}

    tensors = {name: tensor for name, tensor in base.tensors.items() if is_lacking(name)}
    weights = {module: weight for module, weight in base.weights.items() if is_lacking(f"{module}.weight")}
    checkpoint.tensors |= tensors
    checkpoint.weights |= weights
    checkpoint.derived |= base.derived & tensors.keys()
    return [*tensors, *(f"{module}.weight" for module in weights)]
