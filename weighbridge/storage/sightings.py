"""A checkpoint's files as this process saw them. Hashing can then wait until someone needs the hashes."""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from weighbridge.ir.findings import WeighbridgeError
from weighbridge.storage.changes import stamp_of
from weighbridge.storage.digests import files_of

Mark = tuple[int, ...]


@dataclass(frozen=True)
class Sighting:
    # Reports with the same content are equal, whenever they were made.
    files: dict[str, tuple[Path, Mark]] = field(default_factory=dict, compare=False)


def sight(root: Path) -> Sighting:
    with suppress(WeighbridgeError, OSError):  # the gate then says that the report has no hashes
        paths = files_of(root.absolute())
        return Sighting({name: (path, mark) for name, path in paths.items() if (mark := mark_of(path))})
    return Sighting()


def mark_of(path: Path) -> Mark | None:
    """Equal marks mean the same file, and that nothing wrote to it."""
    with suppress(OSError):
        status = path.stat()
        return status.st_dev, status.st_ino, *stamp_of(status)
    return None
