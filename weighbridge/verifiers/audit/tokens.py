"""Whether a checkpoint still reads text as its reference does, and stops where it stops."""

import filecmp
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from weighbridge.ir.checkpoint import Checkpoint, Json, text_config
from weighbridge.ir.findings import CheckpointError, Finding
from weighbridge.storage.inventory import CONFIG
from weighbridge.storage.text import read_json

_GENERATION_CONFIG = "generation_config.json"
_VOCABULARY_FILES = ("tokenizer.json", "vocab.json")


def check_tokens(checkpoint: Checkpoint, reference: Checkpoint) -> Iterator[Finding]:
    """Tokens may be added. A file that is lost or cannot be parsed is reported by other rules."""
    for name in _VOCABULARY_FILES:
        ours, theirs = (side.side_files.get(name) for side in (checkpoint, reference))
        if ours and theirs and ours.is_file() and theirs.is_file() and not filecmp.cmp(ours, theirs, False):
            with suppress(CheckpointError):
                yield from _check_vocabulary(name, read_json(ours), read_json(theirs))
    with suppress(CheckpointError):
        (file, found), (_, wanted) = map(_stop_tokens, (checkpoint, reference))
        if found is not None and wanted and set(wanted) - set(found):
            message = "a token that ends the reference's answers no longer stops generation"
            fix = "Restore eos_token_id."
            yield Finding("stop-token-lost", "error", message, file, None, str(wanted), str(found), fix)


def _check_vocabulary(file: str, found: Json, wanted: Json) -> Iterator[Finding]:
    ours, theirs = _ids(found), _ids(wanted)
    fix = "Copy the tokenizer's files from the reference."
    if moved := [token for token, number in theirs.items() if ours.get(token) != number]:
        message = "tokens of the reference are missing, or have other ids"
        expected, value = f"{theirs[moved[0]]} for {moved[0]!r}", str(ours.get(moved[0], "none"))
        yield Finding("tokenizer-differs", "error", message, file, None, expected, value, fix, len(moved))
    # Merges are not compared one by one, since transformers may derive them anew as it saves.
    elif _merges(wanted) and not _merges(found):
        yield Finding("tokenizer-differs", "error", "the tokenizer has lost its merges", file, fix=fix)


def _ids(document: Json) -> dict[str, Any]:
    model = document.get("model")
    if not isinstance(model, dict):
        return document  # vocab.json
    vocabulary, added = model.get("vocab"), document.get("added_tokens")
    ids = dict(vocabulary) if isinstance(vocabulary, dict) else {}
    if isinstance(vocabulary, list):  # Unigram lists each token with its score
        ids = {str(row[0]): number for number, row in enumerate(vocabulary) if row and isinstance(row, list)}
    rows = [row for row in added if isinstance(row, dict)] if isinstance(added, list) else []
    return ids | {str(row.get("content")): row.get("id") for row in rows}


def _merges(document: Json) -> Any:
    model = document.get("model")
    return isinstance(model, dict) and model.get("merges")


def _stop_tokens(checkpoint: Checkpoint) -> tuple[str, list[int] | None]:
    """The file that names them, and their ids. None if it cannot be known."""
    config, path = checkpoint.config, checkpoint.side_files.get(_GENERATION_CONFIG)
    if not config or (path and not path.is_file()):
        return CONFIG, None
    stated = read_json(path).get("eos_token_id") if path else None
    file = CONFIG if stated is None else _GENERATION_CONFIG
    for section in (config, text_config(config)):
        stated = section.get("eos_token_id") if stated is None else stated
    if stated is None:  # the class of the model may have a default
        return file, None
    return file, [each for each in (stated if isinstance(stated, list) else [stated]) if type(each) is int]
