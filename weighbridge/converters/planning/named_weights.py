"""A config can name the source's weight file. In the output, that name would be wrong."""

import posixpath
from dataclasses import replace

from weighbridge.ir.checkpoint import Checkpoint
from weighbridge.ir.findings import RefusedError
from weighbridge.storage.inventory import WEIGHTS_KEY
from weighbridge.storage.source import read_index


def without_named_weights(model: Checkpoint) -> Checkpoint:
    if WEIGHTS_KEY not in model.config:
        return model
    named = posixpath.normpath(str(model.config[WEIGHTS_KEY]))
    result = replace(model, config={key: value for key, value in model.config.items() if key != WEIGHTS_KEY})
    if named not in model.side_files and named not in model.left_out:
        return result
    read = {path.name for path in model.origin.weight_files}
    index = model.side_files.get(named) if named.endswith(".index.json") else None
    if index is None or set(read_index(index).values()) != read:
        raise RefusedError(
            f"{model.origin.label}: {WEIGHTS_KEY} in the config sends transformers to {named}, "
            f"and other loaders read {min(read, default='other files')}. "
            "Move the weights that you do not mean out of the folder."
        )
    return replace(
        result,
        side_files={name: path for name, path in model.side_files.items() if name != named},
        left_out=model.left_out | {named: "lists the source's shards"},
    )
