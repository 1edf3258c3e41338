"""SHA-256 of a checkpoint's files."""

import hashlib
from collections.abc import Callable
from pathlib import Path

from weighbridge.execution.progress import progress
from weighbridge.execution.runner import Runner
from weighbridge.storage.inventory import CONFIG, list_files, split_paths
from weighbridge.storage.text import reading

# Gives a file's path once the file is complete.
Wait = Callable[[Path], str]
# Each block takes the GIL twice, so hashlib's own small ones would wait for it most of the time.
_BLOCK_BYTES = 4 << 20


def files_of(root: Path) -> dict[str, Path]:
    """Each file below a folder, by relative path; or one file or its splits, by name.

    A lone safetensors file is decoded by the config beside it, so that counts too.
    """
    if root.is_file():
        paths = {path.name: path for path in split_paths(root)}
        if root.suffix.lower() == ".safetensors":
            paths[CONFIG] = root.parent / CONFIG
    else:
        paths = {name: root / name for name in list_files(root)}
    return {name: path for name, path in paths.items() if path.is_file()}


def digest_files(root: Path, runner: Runner, wait_for: Wait = str) -> dict[str, str]:
    paths = files_of(root)
    complete = (Path(wait_for(path)) for path in paths.values())
    digests = {}
    with progress("hashing", sum(path.stat().st_size for path in paths.values())) as advance:
        for name, digest in zip(paths, runner.map(digest_file, complete), strict=True):
            digests[name] = digest
            advance(paths[name].stat().st_size)
    return digests


def digest_file(path: Path) -> str:
    digest = hashlib.sha256()
    with reading(path), path.open("rb", buffering=0) as file:
        while block := file.read(_BLOCK_BYTES):
            digest.update(block)
    return digest.hexdigest()
