"""Whether a checkpoint still stops generating where its reference stops, and nowhere else."""

from collections.abc import Iterator
from contextlib import suppress

from weighbridge.formats.common.tokenizer_files import FAST, GENERATION, TokenizerFiles
from weighbridge.ir.checkpoint import Checkpoint, text_config
from weighbridge.ir.findings import CheckpointError, Finding, Severity
from weighbridge.storage.inventory import CONFIG
from weighbridge.storage.text import read_json

_KEY = "eos_token_id"
_FIX = f"Restore {_KEY}."
# The ids by the file that states them, with the one that transformers takes first. None: not known.
_Stops = dict[str, list[int] | None]


def check_stop_tokens(checkpoint: Checkpoint, reference: Checkpoint) -> Iterator[Finding]:
    with suppress(CheckpointError):  # other rules report a file that cannot be parsed
        ours, theirs = _stop_tokens(checkpoint), _stop_tokens(reference)
        (file, found), (_, wanted) = (next(iter(stops.items())) for stops in (ours, theirs))
        if found is not None and wanted and set(wanted) - set(found):
            message = "a token that ends the reference's answers no longer stops generation"
            yield Finding("stop-token-lost", "error", message, file, None, str(wanted), str(found), _FIX)
        elif wanted is not None:
            yield from _check_added(checkpoint, ours, theirs)


def _check_added(checkpoint: Checkpoint, ours: _Stops, theirs: _Stops) -> Iterator[Finding]:
    """SGLang stops at the tokens of both files. One more special token is a common mend, and only warns."""
    tokenizer = TokenizerFiles(checkpoint.side_files, checkpoint.config)
    known = {token for tokens in theirs.values() for token in tokens or ()}
    for file, tokens in ours.items():
        added = set(tokens or ()) - known
        # A config may now spell out its class's default, and llama.cpp adds tokens by their names.
        if not added or (file == CONFIG and theirs[CONFIG] is None) or tokenizer.rebuilt:
            continue
        is_special = not tokenizer.is_at_hand or set(map(str, added)) <= _added_token_ids(tokenizer)
        severity: Severity = "warning" if is_special else "error"
        message = "a token that does not end the reference's answers now stops generation"
        yield Finding(
            "stop-token-added", severity, message, file, None, str(sorted(known)), str(tokens), _FIX
        )


def _added_token_ids(tokenizer: TokenizerFiles) -> set[str]:
    listed, by_id = (
        tokenizer.document(FAST).get("added_tokens"),
        tokenizer.settings.get("added_tokens_decoder"),
    )
    ids = (
        {str(each.get("id")) for each in listed if isinstance(each, dict)}
        if isinstance(listed, list)
        else set()
    )
    return ids.union(by_id if isinstance(by_id, dict) else ())


def _stop_tokens(checkpoint: Checkpoint) -> _Stops:
    config, path = checkpoint.config, checkpoint.side_files.get(GENERATION)
    if not config or (path and not path.is_file()):
        return {CONFIG: None}
    values = [part[_KEY] for part in (config, text_config(config)) if _KEY in part]
    # Without the key, the class of the model may have a default.
    of_config = _ids(next((value for value in values if value is not None), None)) if values else None
    return ({GENERATION: _ids(read_json(path).get(_KEY))} if path else {}) | {CONFIG: of_config}


def _ids(stated: object) -> list[int]:
    return [each for each in (stated if isinstance(stated, list) else [stated]) if type(each) is int]
