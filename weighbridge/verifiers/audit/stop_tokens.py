"""Whether a checkpoint still stops generating where its reference stops."""

from collections.abc import Iterator
from contextlib import suppress

from weighbridge.ir.checkpoint import Checkpoint, text_config
from weighbridge.ir.findings import CheckpointError, Finding
from weighbridge.storage.inventory import CONFIG
from weighbridge.storage.text import read_json

_GENERATION_CONFIG = "generation_config.json"


def check_stop_tokens(checkpoint: Checkpoint, reference: Checkpoint) -> Iterator[Finding]:
    with suppress(CheckpointError):  # other rules report a file that cannot be parsed
        (file, found), (_, wanted) = map(_stop_tokens, (checkpoint, reference))
        if found is not None and wanted and set(wanted) - set(found):
            message = "a token that ends the reference's answers no longer stops generation"
            fix = "Restore eos_token_id."
            yield Finding("stop-token-lost", "error", message, file, None, str(wanted), str(found), fix)


def _stop_tokens(checkpoint: Checkpoint) -> tuple[str, list[int] | None]:
    """The file that names them, and their ids. None if it cannot be known."""
    config, path = checkpoint.config, checkpoint.side_files.get(_GENERATION_CONFIG)
    if not config or (path and not path.is_file()):
        return CONFIG, None
    if path:  # transformers then takes nothing from the model's config
        file, stated = _GENERATION_CONFIG, read_json(path).get("eos_token_id")
    else:
        values = [part["eos_token_id"] for part in (config, text_config(config)) if "eos_token_id" in part]
        if not values:  # the class of the model may have a default
            return CONFIG, None
        file, stated = CONFIG, next((value for value in values if value is not None), None)
    return file, [each for each in (stated if isinstance(stated, list) else [stated]) if type(each) is int]
