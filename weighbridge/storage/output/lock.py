"""One writer at a time in a folder, across processes and machines."""

import errno
import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from weighbridge.ir.findings import WeighbridgeError

_LOCK, _CLAIM = LOCK_FILES = ("lock", "claim")
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


@contextmanager
def locked(folder: Path, label: object) -> Iterator[None]:
    """Create and hold `folder`. At the end it is removed, if nothing else is in it."""
    try:
        descriptor = _acquire(folder, label)
    except OSError as error:
        raise WeighbridgeError(f"{label}: cannot write there: {error.strerror}") from error
    try:
        yield
    finally:
        for name in LOCK_FILES:
            with suppress(OSError):
                (folder / name).unlink()
        os.close(descriptor)
        # Only now, since NFS keeps a deleted file in its folder for as long as it is open.
        with suppress(OSError):
            folder.rmdir()


def _acquire(folder: Path, label: object) -> int:
    while True:
        folder.mkdir(parents=True, exist_ok=True)
        try:
            descriptor = os.open(folder / _LOCK, os.O_RDWR | os.O_CREAT, 0o666)
        except FileNotFoundError:
            continue
        try:
            if _take(descriptor, folder, label):
                return descriptor
        except BaseException:
            os.close(descriptor)
            raise
        os.close(descriptor)


def _take(descriptor: int, folder: Path, label: object) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        # The previous holder deletes the file as it ends; a lock on a deleted file guards nothing.
        return os.path.samestat(os.fstat(descriptor), os.stat(folder / _LOCK))
    except FileNotFoundError:
        return False
    except BlockingIOError:
        raise WeighbridgeError(f"{label}: another conversion is writing there now") from None
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
    # Some cluster file systems are mounted without locks. A file does instead, but outlives a kill.
    try:
        (folder / _CLAIM).touch(exist_ok=False)
    except FileExistsError:
        raise WeighbridgeError(
            f"{label}: another conversion is writing there now, or was killed: this file system has no "
            f"locks to tell. If none is running, delete {folder / _CLAIM} and run again."
        ) from None
    return True
