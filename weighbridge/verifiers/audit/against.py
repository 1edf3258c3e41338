"""What a checkpoint lost or changed, of the tensors, side files and settings of its reference."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress

from weighbridge.families import Family, family_of
from weighbridge.ir.checkpoint import Checkpoint, Json, text_config
from weighbridge.ir.findings import CheckpointError, Finding
from weighbridge.storage import inventory
from weighbridge.storage.text import read_json
from weighbridge.verifiers.audit.side_files import check_beside_weights

_COMPUTED_AT_LOAD = re.compile(r"\.(inv_freq|position_ids|masked_bias)$")
_STACKED = re.compile(r"(.*\bexperts)\.[a-z_]")


def shapes_by_name(checkpoint: Checkpoint) -> dict[str, tuple[int, ...]]:
    """Every tensor as a dense save would have it."""
    shapes = {name: tensor.shape for name, tensor in checkpoint.tensors.items()}
    return shapes | {f"{module}.weight": weight.shape for module, weight in checkpoint.weights.items()}


def check_against(
    checkpoint: Checkpoint, reference: Checkpoint, unread: set[str] | None, allow_lossy: bool
) -> Iterator[Finding]:
    """`unread` names the tensors that exist but are damaged. None: whole files are, so any might exist."""
    dropped = _named_as_dropped(checkpoint)
    yield from _check_tensors(checkpoint, reference, unread, dropped, allow_lossy)
    yield from check_beside_weights(checkpoint, reference, dropped)


def _named_as_dropped(checkpoint: Checkpoint) -> Json:
    with suppress(CheckpointError):  # the reader has reported a damaged one
        path = checkpoint.origin.root / inventory.PROVENANCE
        if path.is_file() and isinstance(left_out := read_json(path).get("left_out"), dict):
            return left_out | checkpoint.left_out
    return checkpoint.left_out


def _check_tensors(
    checkpoint: Checkpoint, reference: Checkpoint, unread: set[str] | None, dropped: Json, allow_lossy: bool
) -> Iterator[Finding]:
    family = family_of(checkpoint.config)
    found, wanted = shapes_by_name(checkpoint), shapes_by_name(reference)
    for name, shape in wanted.items():
        if found.get(name, shape) != shape:
            message = "the tensor has another shape than in the reference"
            fix = "Check that the reference is the model that this one was made from."
            yield Finding(
                "tensor-changed", "error", message, None, name, str(list(shape)), str(list(found[name])), fix
            )
    if unread is None:
        return
    damaged = {name.rpartition(".")[0] for name in unread}
    lost = [name for name in _only_in(reference, wanted, found) if name.rpartition(".")[0] not in damaged]
    added = dict.fromkeys(_only_in(checkpoint, found, wanted))
    candidates = defaultdict(list)
    for name in reversed(added):
        candidates[_tail(name), found[name]].append(name)
    for name in lost:
        if twins := candidates[_tail(name), wanted[name]]:
            del added[new_name := twins.pop()]
            if new_name not in family.loader_names([name]) and not _is_loader_rename(family, name, new_name):
                message = "the tensor has another name than in the reference, so loaders will not find it"
                yield Finding(
                    "tensor-renamed", "error", message, None, new_name, name, fix="Restore the name."
                )
        elif name in dropped or (allow_lossy and name.endswith(".bias")):
            message = "a tensor of the reference was left out on purpose"
            yield Finding(
                "tensor-lost", "warning", message, tensor=name, found=dropped.get(name) and str(dropped[name])
            )
        else:
            message = "a tensor of the reference is neither carried, converted nor named as left out"
            fix = "Copy it from the reference; the class that saved the model may never have built it."
            yield Finding("tensor-lost", "error", message, tensor=name, fix=fix)
    for name in added:
        message = "the reference has no such tensor"
        yield Finding("tensor-added", "warning", message, tensor=name, fix="Check what reads it.")


def _is_loader_rename(family: Family, name: str, new_name: str) -> bool:
    return new_name.rpartition(".")[0] in family.loader_names([name.rpartition(".")[0]])


def _tail(name: str) -> str:
    """What stays of a name when its prefix is rewritten."""
    match = re.search(r"\.\d+\..*", name)
    return match[0] if match else ".".join(name.split(".")[-2:])


def _only_in(
    owner: Checkpoint, own: dict[str, tuple[int, ...]], other: dict[str, tuple[int, ...]]
) -> list[str]:
    """The names that the other side lacks, apart from those that it may store in another way."""
    names = [name for name in own if name not in other and not _COMPUTED_AT_LOAD.search(name)]
    if not names:
        return []
    family = family_of(owner.config)
    sections = (owner.config, text_config(owner.config))
    is_untied = all(section.get("tie_word_embeddings", True) is False for section in sections)
    split = {family.expert_bank(name) for name in other} - {None}
    stacked = {match[1] for name in other if (match := _STACKED.match(name))}
    return [
        name
        for name in names
        if (is_untied or not name.endswith("lm_head.weight") or name.removesuffix(".weight") in owner.weights)
        and family.expert_bank(name) not in stacked
        and not ((match := _STACKED.match(name)) and match[1] in split)
    ]
