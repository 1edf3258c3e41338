"""Noticing that a checkpoint's files changed while they were in use."""

import os
from contextlib import suppress
from pathlib import Path

from weighbridge.ir.findings import WeighbridgeError
from weighbridge.storage import inventory
from weighbridge.storage.text import reading

Stamp = tuple[int, int, int]


def stamp_of(status: os.stat_result) -> Stamp:
    """A copy can keep a file's size and mtime, but not its ctime. Inode numbers differ between machines."""
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def changed(path: object) -> WeighbridgeError:
    return WeighbridgeError(
        f"{path} changed while it was being checked or converted. Run again once nothing writes to it."
    )


class StampedPath(str):
    """The path of a file as it was before its header was read. Offsets into it hold only for that file.

    It travels with the tensors, so a worker on another machine refuses a changed file too.
    """

    stamp: Stamp

    @staticmethod
    def of(path: Path) -> "StampedPath":
        stamped = StampedPath(path)
        stamped.stamp = _fresh_stamp(path)
        return stamped


class Watch:
    """The files that make a model, whether or not they are read again. Logs may grow beside them."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._before = self._stamps()

    def confirm(self) -> None:
        if differences := self._before ^ self._stamps():
            raise changed(min(differences)[0])

    def _stamps(self) -> set[tuple[Path, Stamp]]:
        root, stamps = self._root, set()
        if root.is_dir():
            names = filter(inventory.shapes_the_model, inventory.list_files(root))
            paths = [root / name for name in names if not inventory.is_training_leftover(name)]
        else:
            paths = [*inventory.split_paths(root), root.parent / inventory.CONFIG]
        for path in filter(Path.is_file, paths):
            with suppress(WeighbridgeError):  # whoever needs the file names that fault
                stamps.add((path, _fresh_stamp(path)))
        return stamps


def _fresh_stamp(path: Path) -> Stamp:
    # NFS answers `stat` from its cache for up to a minute, but asks the server when a file is opened.
    with reading(path), path.open("rb", buffering=0) as file:
        return stamp_of(os.fstat(file.fileno()))
