"""What a checkpoint lost or changed, of the tensors, side files and settings of its reference."""

import filecmp
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from weighbridge.formats.common.naming import with_loader_names
from weighbridge.ir.checkpoint import Checkpoint, Json, text_config
from weighbridge.ir.findings import CheckpointError, Finding, Severity
from weighbridge.ir.modules import expert_bank
from weighbridge.storage import inventory
from weighbridge.storage.text import read_json, read_text
from weighbridge.verifiers.audit.files import PARSED_JSON_BYTES, is_read_by_loaders
from weighbridge.verifiers.audit.tokens import check_tokens
from weighbridge.verifiers.weights.configs import changed_settings, config_changed

_COMPUTED_AT_LOAD = re.compile(r"\.(inv_freq|position_ids|masked_bias)$")
_STACKED = re.compile(r"(.*\bexperts)\.[a-z_]")
_IN_TOKENIZER_JSON = ("vocab.json", "vocab.txt", "merges.txt", "tokenizer.model")
_TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json", "tokenizer_config.json")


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
    for key, values in changed_settings(checkpoint.config, reference.config).items():
        yield config_changed(key, values, "warning")
    # A single file takes its side files from a base model.
    if checkpoint.origin.root.is_dir():
        yield from _check_side_files(checkpoint, reference, dropped)
        yield from check_tokens(checkpoint, reference)


def _named_as_dropped(checkpoint: Checkpoint) -> Json:
    with suppress(CheckpointError):  # the reader has reported a damaged one
        path = checkpoint.origin.root / inventory.PROVENANCE
        if path.is_file() and isinstance(left_out := read_json(path).get("left_out"), dict):
            return left_out | checkpoint.left_out
    return checkpoint.left_out


def _check_tensors(
    checkpoint: Checkpoint, reference: Checkpoint, unread: set[str] | None, dropped: Json, allow_lossy: bool
) -> Iterator[Finding]:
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
            if new_name not in with_loader_names([name]) and not _is_loader_rename(name, new_name):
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


def _is_loader_rename(name: str, new_name: str) -> bool:
    return new_name.rpartition(".")[0] in with_loader_names([name.rpartition(".")[0]])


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
    sections = (owner.config, text_config(owner.config))
    is_untied = all(section.get("tie_word_embeddings", True) is False for section in sections)
    split = {expert_bank(name) for name in other} - {None}
    stacked = {match[1] for name in other if (match := _STACKED.match(name))}
    return [
        name
        for name in names
        if (is_untied or not name.endswith("lm_head.weight") or name.removesuffix(".weight") in owner.weights)
        and expert_bank(name) not in stacked
        and not ((match := _STACKED.match(name)) and match[1] in split)
    ]


def _check_side_files(checkpoint: Checkpoint, reference: Checkpoint, dropped: Json) -> Iterator[Finding]:
    files, fix = checkpoint.side_files, "Copy it from the reference."
    has_template = _has_chat_template(files)
    for name, original in reference.side_files.items():
        if name in files:
            if _differs(files[name], original):
                message = "the file differs from the reference's"
                severity: Severity = "warning" if is_read_by_loaders(name) else "info"
                yield Finding("side-file-changed", severity, message, name, fix="Check that this was meant.")
        elif name not in dropped:
            is_elsewhere = (name in _IN_TOKENIZER_JSON and "tokenizer.json" in files) or (
                name.startswith("chat_template.") and has_template
            )
            if is_read_by_loaders(name) and not is_elsewhere:
                yield Finding(
                    "side-file-lost", "error", "a file that loaders read was not carried over", name, fix=fix
                )
            else:
                yield Finding(
                    "side-file-lost", "warning", "a file of the reference was not carried over", name, fix=fix
                )
    inline = {name: path for name, path in reference.side_files.items() if name == "tokenizer_config.json"}
    if not has_template and "tokenizer_config.json" in files and _has_chat_template(inline):
        message = "the reference has a chat template in this file, and the checkpoint has none"
        yield Finding("side-file-lost", "error", message, "tokenizer_config.json", fix=fix)


def _has_chat_template(files: dict[str, Path]) -> bool:
    *own_files, shared = _TEMPLATE_FILES
    with suppress(CheckpointError):
        return any(name in files for name in own_files) or (
            shared in files and bool(read_json(files[shared]).get("chat_template"))
        )
    return False


def _differs(found: Path, wanted: Path) -> bool:
    if not (found.is_file() and wanted.is_file()) or found.samefile(wanted):
        return False
    if filecmp.cmp(found, wanted, shallow=False):
        return False
    with suppress(CheckpointError):
        if max(found.stat().st_size, wanted.stat().st_size) <= PARSED_JSON_BYTES:
            if found.suffix != ".json":
                return read_text(found) != read_text(wanted)
            ours, theirs = (read_json(path) | {"transformers_version": None} for path in (found, wanted))
            return ours != theirs
    return True
