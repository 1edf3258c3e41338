"""Whether a checkpoint still stops generating where its reference stops, and nowhere else."""

from collections.abc import Iterator
from contextlib import suppress

from weighbridge.families.sizes import whole_numbers
from weighbridge.formats.common.tokenizer_files import GENERATION, TokenizerFiles
from weighbridge.ir.checkpoint import Checkpoint, text_config
from weighbridge.ir.findings import CheckpointError, Finding, Severity
from weighbridge.storage.inventory import CONFIG
from weighbridge.storage.text import read_json

_KEY = "eos_token_id"
_FIX = f"Restore {_KEY}."
_USUAL_DEFAULTS = (0, 1, 2, 50256)
# The ids by the file that states them, with the one that transformers takes first. None: not known.
_Stops = dict[str, list[int] | None]


def check_stop_tokens(
    checkpoint: Checkpoint, reference: Checkpoint, tokenizer: TokenizerFiles, original: TokenizerFiles
) -> Iterator[Finding]:
    with suppress(CheckpointError):  # other rules report a file that cannot be parsed
        ours, theirs = _stop_tokens(checkpoint), _stop_tokens(reference)
        (file, found), (_, wanted) = (next(iter(stops.items())) for stops in (ours, theirs))
        if found is not None and wanted and set(wanted) - set(found):
            message = "a token that ends the reference's answers no longer stops generation"
            yield Finding("stop-token-lost", "error", message, file, None, str(wanted), str(found), _FIX)
        elif wanted is not None or (reference.config and GENERATION not in reference.side_files):
            yield from _check_added(tokenizer, ours, theirs)
            yield from _check_strings(tokenizer, original)


def _check_added(tokenizer: TokenizerFiles, ours: _Stops, theirs: _Stops) -> Iterator[Finding]:
    """SGLang stops at the tokens of both files. One more special token is a common mend, and only warns."""
    known = {token for tokens in theirs.values() for token in tokens or ()}
    for file, tokens in ours.items():
        # A file may now spell out the default of the model's class.
        may_be_default = theirs.get(file, theirs[CONFIG]) is None
        added = set(tokens or ()).difference(known, _USUAL_DEFAULTS if may_be_default else ())
        if not added or tokenizer.rebuilt:  # llama.cpp adds tokens by their names
            continue
        special = tokenizer.special_tokens
        is_special = special is None or set(map(str, added)) <= special.keys()
        if not (is_special and may_be_default):
            yield _added(file, is_special, sorted(known), tokens)


def _check_strings(tokenizer: TokenizerFiles, original: TokenizerFiles) -> Iterator[Finding]:
    found, wanted = _stop_strings(tokenizer), _stop_strings(original)
    if added := set(found) - set(wanted):
        special = tokenizer.special_tokens
        yield _added(GENERATION, special is None or added <= set(special.values()), wanted, found)


def _stop_strings(tokenizer: TokenizerFiles) -> list[str]:
    stated = tokenizer.generation.get("stop_strings") or []
    return list(map(str, stated if isinstance(stated, list) else [stated]))


def _added(file: str, is_special: bool, wanted: object, found: object) -> Finding:
    message = "a token that does not end the reference's answers now stops generation"
    severity: Severity = "warning" if is_special else "error"
    fix = "Restore the reference's setting."
    return Finding("stop-token-added", severity, message, file, None, str(wanted), str(found), fix)


def _stop_tokens(checkpoint: Checkpoint) -> _Stops:
    config, path = checkpoint.config, checkpoint.side_files.get(GENERATION)
    if not config or (path and not path.is_file()):
        return {CONFIG: None}
    values = [part[_KEY] for part in (config, text_config(config)) if _KEY in part]
    # Without the key, the class of the model may have a default.
    of_config = (
        whole_numbers(next((value for value in values if value is not None), None)) if values else None
    )
    return ({GENERATION: whole_numbers(read_json(path).get(_KEY))} if path else {}) | {CONFIG: of_config}
