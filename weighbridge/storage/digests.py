"""SHA-256 of a checkpoint's files."""

import hashlib
from pathlib import Path

from weighbridge.execution.progress import progress
from weighbridge.execution.runner import Runner
from weighbridge.storage.inventory import CONFIG, list_files, split_paths
from weighbridge.storage.text import reading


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


def digest_files(root: Path, runner: Runner) -> dict[str, str]:
    paths = files_of(root)
    digests = {}
    with progress("hashing", sum(path.stat().st_size for path in paths.values())) as advance:
        for name, digest in zip(paths, runner.map(digest_file, paths.values()), strict=True):
            digests[name] = digest
            advance(paths[name].stat().st_size)
    return digests


def digest_file(path: Path) -> str:
    with reading(path), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
