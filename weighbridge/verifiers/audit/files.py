"""Rules for the files beside the weights."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from weighbridge.ir.findings import CheckpointError, Finding
from weighbridge.storage import inventory
from weighbridge.storage.containers.stored import read_range
from weighbridge.storage.source import Source
from weighbridge.storage.text import is_plain_utf8, read_json, refuse_lfs_pointer
from weighbridge.verifiers.tokenizers import check_tokenizer_files

# Parsing a tokenizer's tens of megabytes would take longer than the rest of the audit.
PARSED_JSON_BYTES = 1 << 20
_EDGE_BYTES = 64


def check_files(source: Source, runtime: str | None) -> Iterator[Finding]:
    for name, path in source.files.items():
        try:
            _check_side_file(name, path)
        except CheckpointError as error:
            yield (
                error.finding
                if inventory.is_read_by_loaders(name)
                else replace(error.finding, severity="warning")
            )
    yield from check_tokenizer_files(source.files)
    if source.origin.root.is_dir() and source.package is None and source.tensors:
        yield from _check_config(source, runtime)


def _check_side_file(name: str, path: Path) -> None:
    if not path.is_file() and not path.is_symlink():
        return  # listed by the Hub, and not fetched
    size = path.stat().st_size if path.is_file() else 1
    refuse_lfs_pointer(read_range(str(path), 0, min(size, _EDGE_BYTES)).tobytes(), path)
    if inventory.is_read_by_loaders(name) and name.endswith(".json"):
        edge = min(size, _EDGE_BYTES)
        ending = read_range(str(path), size - edge, edge).tobytes()
        if size <= PARSED_JSON_BYTES or not ending.rstrip().endswith(b"}"):
            read_json(path)


def _check_config(source: Source, runtime: str | None) -> Iterator[Finding]:
    path = Path(source.config_file)
    if not source.config:
        if all(fault.file != source.config_file for fault in source.faults or ()):
            message = "the folder has no model config, so no loader can build the model"
            fix = "Copy config.json from the model that these weights came from."
            yield Finding("config-missing", "error", message, inventory.CONFIG, fix=fix)
        return
    if not path.is_file() or not is_plain_utf8(path):
        message = "loaders read only a config named config.json, in UTF-8 without a byte order mark"
        fix = "Save it that way, or rewrite the model with `weighbridge convert`."
        finding = Finding("config-unreadable-by-loader", "warning", message, inventory.CONFIG, fix=fix)
        yield replace(finding, severity="error") if runtime else finding
    classes = source.config.get("auto_map")
    for target in classes.values() if isinstance(classes, dict) else ():
        if isinstance(target, str) and (file := inventory.code_file(target)) and file not in source.files:
            message = "the config's auto_map names a code file that is not here"
            fix = "Copy it from the original model, or remove the entry."
            yield Finding("code-file-missing", "warning", message, file, fix=fix)
