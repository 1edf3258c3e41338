"""One writer at a time in a folder, across processes and machines."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock, SoftFileLock, Timeout

from weighbridge.ir.findings import WeighbridgeError

_LOCK, _CLAIM = LOCK_FILES = ("lock", "claim")


@contextmanager
def locked(folder: Path, label: object) -> Iterator[None]:
    """Create and hold `folder`. At the end it is removed, if nothing else is in it."""
    try:
        lock = _acquire(folder)
    except Timeout:
        raise WeighbridgeError(
            f"{label}: another conversion is writing there now. If it was killed on a file system without "
            f"locks, delete the files {_LOCK} and {_CLAIM} in {folder}."
        ) from None
    except OSError as error:
        raise WeighbridgeError(f"{label}: cannot write there: {error.strerror}") from error
    try:
        yield
    finally:
        with suppress(OSError):
            (folder / _LOCK).unlink()
        lock.release()
        # Only now, since NFS keeps a deleted file in its folder for as long as it is open.
        with suppress(OSError):
            folder.rmdir()


def _acquire(folder: Path) -> BaseFileLock:
    try:
        return FileLock(folder / _LOCK).acquire(blocking=False).lock
    except OSError as error:
        # Cluster file systems without locks answer in three ways, and the library knows only ENOSYS.
        if error.errno not in (errno.ENOLCK, errno.EOPNOTSUPP):
            raise
    return SoftFileLock(folder / _CLAIM).acquire(blocking=False).lock
