"""Settings outside `config.json` that decide a model's inputs and outputs: pooling, processors, labels."""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from weighbridge.ir.checkpoint import Checkpoint, Json
from weighbridge.ir.findings import Finding, Severity, WeighbridgeError
from weighbridge.storage.inventory import CONFIG
from weighbridge.storage.text import read_json, read_text

PROCESSOR = "processor_config.json"
# transformers 5 saves these files as sections of the processor's.
PROCESSOR_SECTIONS = {
    "preprocessor_config.json": ("image_processor", "feature_extractor"),
    "video_preprocessor_config.json": ("video_processor",),
}
# sentence-transformers runs the steps that this file lists, each configured in a folder of its own.
_STEPS = "modules.json"
_OF_STEPS = ("sentence_bert_config.json", "config_sentence_transformers.json")
# Versions and class names, which saving brings up to date. Templates are compared by what they render.
_RESTATED = ("version", "version__", "_type", "_class", "auto_map", "chat_template", "padding_side")


def pipeline_files(reference: Checkpoint) -> list[str]:
    """The files without which sentence-transformers quietly builds another model."""
    steps = _steps(reference)
    return [_STEPS, *_OF_STEPS, *(f"{folder}/{CONFIG}" for folder in steps if folder)] if steps else []


def check_pipeline_settings(checkpoint: Checkpoint, reference: Checkpoint) -> Iterator[Finding]:
    """Only what both sides state is compared, since the defaults lie in other libraries' code."""
    sides = checkpoint, reference
    ours, theirs = map(_steps, sides)
    if theirs and ours != theirs and ours is not None:
        yield _changed(_STEPS, "path", ours, theirs)
    for name in (*pipeline_files(reference), PROCESSOR, *PROCESSOR_SECTIONS):
        yield from _changes(name, "", *(_settings(side, name) for side in sides))
    name, key = "generation_config.json", "decoder_start_token_id"
    yield from _changes(name, key, *(_settings(side, name).get(key) for side in sides))
    labels = [side.config.get("id2label") for side in sides]
    if all(labels) and labels[0] != labels[1]:
        yield _changed(CONFIG, "id2label", labels[0], labels[1], "warning")


def _steps(checkpoint: Checkpoint) -> list[str] | None:
    """None where the file is not at hand."""
    path = checkpoint.side_files.get(_STEPS)
    if path is None or not path.is_file():
        return None
    with suppress(WeighbridgeError, ValueError, RecursionError):
        if isinstance(steps := json.loads(read_text(path)), list):
            return [str(step["path"]) for step in steps if isinstance(step, dict) and "path" in step]
    return []


def _settings(checkpoint: Checkpoint, name: str) -> Json:
    """A section of the processor's config overrides the older file."""
    for key in PROCESSOR_SECTIONS.get(name, ()):
        if isinstance(section := _settings(checkpoint, PROCESSOR).get(key), dict):
            return section
    with suppress(WeighbridgeError):  # other rules report a file that cannot be parsed
        if name in checkpoint.side_files:
            return read_json(checkpoint.side_files[name])
    return {}


def _changes(file: str, key: str, found: Any, wanted: Any) -> Iterator[Finding]:
    if isinstance(found, dict) and isinstance(wanted, dict):
        for part in wanted:
            if part in found and not part.endswith(_RESTATED):
                yield from _changes(file, f"{key}.{part}".lstrip("."), found[part], wanted[part])
    elif found != wanted and _kind(found) is _kind(wanted):
        yield _changed(file, key, found, wanted)


def _kind(value: Any) -> type:
    """Saving may spell a size of 224 as its height and width, and fill in a null."""
    return float if type(value) is int else type(value)


def _changed(file: str, key: str, found: Any, wanted: Any, severity: Severity = "error") -> Finding:
    message = "a setting that prepares the model's inputs or reads its outputs differs from the reference's"
    fix = "Restore it. If the change was meant, waive this code in the gate's policy."
    return Finding("pipeline-changed", severity, message, file, key, repr(wanted)[:80], repr(found)[:80], fix)
