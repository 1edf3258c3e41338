"""Which GGUF files make one model, and their content as one."""

import re
from collections.abc import Callable, Collection
from pathlib import Path, PurePosixPath

import numpy as np

from weighbridge.ir.findings import CheckpointError, WeighbridgeError, damaged
from weighbridge.storage.containers.gguf import GgufFile
from weighbridge.storage.inventory import CONFIG, decides_the_weights, is_gguf, split_names

# A vision tower, and llama-imatrix's statistics.
_NO_MODEL = re.compile(r"(^|[-_.])mmproj|(^|\.)imatrix[^-]*\.gguf$", re.IGNORECASE)
_MOST_LISTED = 30
_FETCH_AGAIN = "Download or copy all the splits again."


def choose_model(label: str, names: Collection[str]) -> str | None:
    """The first file of the GGUF model in a folder or a repository, unless that holds other weights."""
    files = [name for name in names if is_gguf(name)]
    if any("/" not in name and decides_the_weights(name) and name.lower() != CONFIG for name in names):
        return None
    files = [name for name in files if not _NO_MODEL.search(PurePosixPath(name).name)] or files
    models = sorted({split_names(name)[0] for name in files})
    if len(models) > 1:
        place, at, revision = (label, "", "") if Path(label).exists() else label.partition("@")
        raise WeighbridgeError(
            f"{label} holds {len(models)} GGUF models. Name one, as in "
            f"{place.rstrip('/')}/{models[0]}{at}{revision}. They are: {', '.join(models[:_MOST_LISTED])}"
        )
    return next(iter(models), None)


def read_splits(
    paths: list[Path], read: Callable[[Path], GgufFile | None], report: Callable[[CheckpointError], None]
) -> GgufFile | None:
    """`read` gives None for a file that is not there. Without the first file, nothing can be read."""
    whole, is_complete = None, True
    for number, path in enumerate(paths):
        try:
            part = read(path)
            if part is None:
                message = "this split of the model is missing"
                raise damaged("shard-missing", message, file=path, fix=_FETCH_AGAIN)
            _expect(part, path, "split.count", len(paths), alone=1)
            _expect(part, path, "split.no", number, alone=0)
            if whole and (twice := whole.tensors.keys() & part.tensors.keys()):
                message = "the tensor is in two splits"
                raise damaged("tensor-duplicated", message, file=path, tensor=min(twice), fix=_FETCH_AGAIN)
        except CheckpointError as error:
            report(error)
            if whole is None:
                return None
            is_complete = False
            continue
        whole = whole or GgufFile(part.metadata)
        whole.tensors |= part.tensors
        whole.encodings |= part.encodings
    if whole and is_complete:
        try:
            _expect(whole, paths[0], "split.tensors.count", len(whole.tensors), alone=len(whole.tensors))
        except CheckpointError as error:
            report(error)
    return whole


def _expect(part: GgufFile, path: Path, key: str, wanted: int, alone: int) -> None:
    found = part.metadata.get(key, np.uint32(alone))
    # llama-gguf-split leaves a count of 0 in a file that it has merged.
    if not isinstance(found, np.integer) or (
        found != wanted and (key, int(found), wanted) != ("split.count", 0, 1)
    ):
        message = f"{key} does not fit the files, which must be named NAME-00001-of-0000N.gguf"
        raise damaged(
            "index-mismatch", message, file=path, expected=wanted, found=str(found)[:40], fix=_FETCH_AGAIN
        )
