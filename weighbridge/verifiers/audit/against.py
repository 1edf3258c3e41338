"""What a checkpoint lost or changed, of the tensors, side files and settings of its reference."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from weighbridge.families import family_of
from weighbridge.ir.checkpoint import Checkpoint, Json, text_sections
from weighbridge.ir.findings import Finding
from weighbridge.ir.tensor import Tensor
from weighbridge.storage.output.provenance import read_left_out
from weighbridge.verifiers.alignment import Items, aligned_items, by_tensor_name, embedding_like, head_of
from weighbridge.verifiers.audit.converter_mistakes import same_values
from weighbridge.verifiers.audit.side_files import check_beside_weights
from weighbridge.verifiers.configs import TIE

Shapes = dict[str, tuple[int, ...]]


def check_against(
    checkpoint: Checkpoint,
    reference: Checkpoint,
    unread: set[str] | None,
    allow_lossy: bool,
    headers_only: bool,
) -> Iterator[Finding]:
    """`unread` names the tensors that exist but are damaged. None: whole files are, so any might exist."""
    dropped = read_left_out(checkpoint.origin.root) | checkpoint.left_out
    ours, theirs = aligned_items(checkpoint, reference, headers_only)
    if head := _lost_head(checkpoint, ours, theirs, headers_only):
        del ours[head]
    found, wanted = (
        {name: item.shape for name, item in by_tensor_name(items, checkpoint, reference).items()}
        for items in (ours, theirs)
    )
    yield from _check_tensors(found, wanted, unread, dropped, allow_lossy)
    yield from check_beside_weights(checkpoint, reference, dropped)


def with_new_shadows_failing(findings: list[Finding], reference: Checkpoint) -> Iterator[Finding]:
    """No comparison holds for a loader that takes its weights from a file which the reference lacks."""
    known = {*reference.side_files, *reference.left_out}
    for finding in findings:
        is_new = finding.code == "weights-shadowed" and finding.file not in known
        yield replace(finding, severity="error") if is_new else finding


def _lost_head(checkpoint: Checkpoint, ours: Items, theirs: Items, headers_only: bool) -> str | None:
    """The reference's own head, for which the embedding stands in although the config does not say so."""
    family = family_of(checkpoint.config)
    head = head_of(family, theirs)
    is_declared = any(section.get(TIE) for section in text_sections(checkpoint.config).values())
    if head is None or head not in ours or is_declared:
        return None
    table = embedding_like(family, ours, ours[head]) or ""
    own, shared = theirs[head], theirs.get(table)
    if ours[head] is not ours.get(table) or own is shared:
        return None
    if headers_only or not (isinstance(own, Tensor) and isinstance(shared, Tensor)):
        return None if family.ties_head else head
    return None if own.shape == shared.shape and same_values(own, shared) else head


def _check_tensors(
    found: Shapes, wanted: Shapes, unread: set[str] | None, dropped: Json, allow_lossy: bool
) -> Iterator[Finding]:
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
    lost = [name for name in wanted if name not in found and name.rpartition(".")[0] not in damaged]
    added = dict.fromkeys(name for name in found if name not in wanted)
    candidates = defaultdict(list)
    for name in reversed(added):
        candidates[_tail(name), found[name]].append(name)
    for name in lost:
        if twins := candidates[_tail(name), wanted[name]]:
            del added[new_name := twins.pop()]
            message = "the tensor has another name than in the reference, so loaders will not find it"
            yield Finding("tensor-renamed", "error", message, None, new_name, name, fix="Restore the name.")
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


def _tail(name: str) -> str:
    """What stays of a name when its prefix is rewritten."""
    match = re.search(r"\.\d+\..*", name)
    return match[0] if match else ".".join(name.split(".")[-2:])
