"""What a checkpoint lost or changed, of the config and the side files of its reference."""

import ast
import filecmp
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from weighbridge.formats.common.settings import find_quantization
from weighbridge.ir.checkpoint import Checkpoint, Json
from weighbridge.ir.findings import CheckpointError, Finding, Severity, WeighbridgeError
from weighbridge.storage.containers.kinds import container_of
from weighbridge.storage.inventory import CONFIG, is_loaders_json, is_read_by_loaders
from weighbridge.storage.text import is_plain_utf8, read_json, read_text
from weighbridge.verifiers.audit.files import PARSED_JSON_BYTES
from weighbridge.verifiers.audit.pipeline_settings import (
    PROCESSOR,
    PROCESSOR_SECTIONS,
    check_pipeline_settings,
    pipeline_files,
)
from weighbridge.verifiers.audit.stop_tokens import check_stop_tokens
from weighbridge.verifiers.configs import config_changes
from weighbridge.verifiers.configs.custom_code import parsed_code
from weighbridge.verifiers.tokenizers import TokenizerFiles, compare_tokenizers, is_tokenizer_file

_IN_TOKENIZER_JSON = ("vocab.json", "vocab.txt", "merges.txt", "tokenizer.model")
_COPY_IT = "Copy it from the reference."


def check_beside_weights(checkpoint: Checkpoint, reference: Checkpoint, dropped: Json) -> Iterator[Finding]:
    """`dropped` names the files that were left out on purpose."""
    yield from (change.finding("warning") for change in config_changes(checkpoint, reference))
    ours, theirs = (TokenizerFiles(side.side_files, side.config) for side in (checkpoint, reference))
    if not checkpoint.origin.root.is_dir():
        # A single file has a tokenizer inside it, or takes its side files from a base model.
        if container_of(checkpoint.origin.root).holds_tokenizer:
            yield from check_stop_tokens(checkpoint, reference, ours, theirs)
            yield from compare_tokenizers(ours, theirs)
        return
    yield from _check_encodings(checkpoint, reference)
    yield from _check_method(checkpoint, reference)
    yield from check_pipeline_settings(checkpoint, reference)
    yield from check_stop_tokens(checkpoint, reference, ours, theirs)
    findings = compare_tokenizers(ours, theirs)
    yield from findings
    errors = [finding for finding in findings if finding.severity == "error"]
    reads_alike = bool(theirs.vocabularies) and ours.is_at_hand and theirs.is_at_hand and not errors
    runs_own_code = bool(reference.config.get("auto_map")) or theirs.has_own_code
    named = {finding.file for finding in errors if finding.code == "side-file-lost"}
    of_pipeline = pipeline_files(reference)
    for name, original in reference.side_files.items():
        is_needed = is_read_by_loaders(name) and not (reads_alike and is_tokenizer_file(name))
        is_needed |= name in of_pipeline
        if name in checkpoint.side_files:
            yield from _check_kept(name, checkpoint.side_files[name], original, is_needed, runs_own_code)
        elif name not in dropped and name not in named:
            is_elsewhere = (name in _IN_TOKENIZER_JSON and "tokenizer.json" in ours.files) or (
                name.startswith("chat_template.") and ours.has_template
            )
            if is_needed and not is_elsewhere and not _is_in_processor_config(name, checkpoint):
                message = "a file that loaders read was not carried over"
                yield Finding("side-file-lost", "error", message, name, fix=_COPY_IT)
            else:
                message = "a file of the reference was not carried over"
                yield Finding("side-file-lost", "warning", message, name, fix=_COPY_IT)


def _is_in_processor_config(name: str, checkpoint: Checkpoint) -> bool:
    path = checkpoint.side_files.get(PROCESSOR)
    with suppress(CheckpointError):
        return path is not None and any(map(read_json(path).get, PROCESSOR_SECTIONS.get(name, ())))
    return False


def _check_method(checkpoint: Checkpoint, reference: Checkpoint) -> Iterator[Finding]:
    """We know a format by its other keys too. Loaders go by `quant_method` alone."""
    if checkpoint.format != reference.format or not reference.weights:
        return
    with suppress(WeighbridgeError):  # other rules report a config that is lost or damaged
        ours, theirs = (
            find_quantization(read_json(side.origin.root / CONFIG), CONFIG)
            for side in (checkpoint, reference)
        )
        if ours and theirs and theirs.has("quant_method") and not ours.has("quant_method"):
            message = "the reference's config names its quant_method, and loaders reject this one without it"
            yield Finding("config-rejected", "error", message, CONFIG, ours.where, fix="Restore the key.")


def _check_encodings(checkpoint: Checkpoint, reference: Checkpoint) -> Iterator[Finding]:
    """We read any Unicode encoding, so nothing else would show that transformers has stopped reading one."""
    ours, theirs = (side.side_files | {CONFIG: side.origin.root / CONFIG} for side in (checkpoint, reference))
    for name in (name for name in theirs if name in ours and (name == CONFIG or is_loaders_json(name))):
        if not is_plain_utf8(ours[name]) and is_plain_utf8(theirs[name]):
            message = "transformers reads the reference's file, and cannot read this one"
            fix = "Save it as UTF-8 without a byte order mark."
            yield Finding("text-encoding", "error", message, name, fix=fix)


def _check_kept(
    name: str, found: Path, wanted: Path, is_needed: bool, runs_own_code: bool
) -> Iterator[Finding]:
    if not _differs(found, wanted):
        return
    if is_needed and runs_own_code and name.endswith(".py"):
        trees = [tree and ast.dump(tree) for tree in map(parsed_code, (found, wanted))]
        if trees[0] is None or trees[0] != trees[1]:
            message = "the model's own code differs from the reference's, with an effect that is unknown"
            fix = f"{_COPY_IT} If the change was meant, waive this code in the gate's policy."
            yield Finding("code-changed", "error", message, name, fix=fix)
        return
    severity: Severity = "warning" if is_needed else "info"
    message = "the file differs from the reference's"
    yield Finding("side-file-changed", severity, message, name, fix="Check that this was meant.")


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
