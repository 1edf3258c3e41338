"""What a checkpoint lost or changed, of the config and the side files of its reference."""

import filecmp
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from weighbridge.ir.checkpoint import Checkpoint, Json
from weighbridge.ir.findings import CheckpointError, Finding, Severity
from weighbridge.storage.inventory import is_read_by_loaders
from weighbridge.storage.text import read_json, read_text
from weighbridge.verifiers.audit.files import PARSED_JSON_BYTES
from weighbridge.verifiers.audit.tokens import check_tokens
from weighbridge.verifiers.weights.configs import changed_settings, config_changed

_IN_TOKENIZER_JSON = ("vocab.json", "vocab.txt", "merges.txt", "tokenizer.model")
_TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json", "tokenizer_config.json")


def check_beside_weights(checkpoint: Checkpoint, reference: Checkpoint, dropped: Json) -> Iterator[Finding]:
    """`dropped` names the files that were left out on purpose."""
    for key, values in changed_settings(checkpoint.config, reference.config).items():
        yield config_changed(key, values, "warning")
    # A single file takes its side files from a base model.
    if checkpoint.origin.root.is_dir():
        yield from _check_side_files(checkpoint, reference, dropped)
        yield from check_tokens(checkpoint, reference)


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
