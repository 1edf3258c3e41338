"""Atomic output: work happens in a hidden folder beside the destination, and a rename publishes it."""

import ctypes
import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from weighbridge.ir.findings import CheckpointError, RefusedError, UnsupportedError, WeighbridgeError
from weighbridge.storage import inventory
from weighbridge.storage.output.destination import check_destination
from weighbridge.storage.output.lock import LOCK_FILES, locked
from weighbridge.storage.output.writer import flush

_OUT_OF_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_AT_CURRENT_FOLDER, _RENAME_EXCHANGE = -100, 2


def staging_folder(destination: Path) -> Path:
    target = destination.resolve()
    return target.with_name(f".{target.name}.partial")


def free_bytes(destination: Path) -> int:
    """The space that a conversion can use, counting what an interrupted one already took."""
    target, partial = destination.resolve(), staging_folder(destination)
    existing = next(parent for parent in target.parents if parent.exists())
    names = inventory.list_files(partial) if os.path.isdir(partial) else []
    taken = 0
    for name in names:
        with suppress(OSError):  # another run may be moving these files; the lock deals with that
            taken += (partial / name).stat().st_blocks * 512
    return shutil.disk_usage(existing).free + taken


class Staging:
    def __init__(self, destination: Path) -> None:
        self.destination = destination.resolve()
        self.folder = staging_folder(destination)
        self.output = self.folder / "output"
        self.scratch = self.folder / "scratch"
        self._finished = self.folder / "finished"

    def begin(self, fingerprint: str) -> bool:
        """Prepare the folder. Returns False if an earlier run's work was there, but for another job."""
        marker = self.folder / "fingerprint"
        previous = marker.read_bytes() if marker.exists() else None
        if previous != fingerprint.encode():
            self.discard()
            marker.write_text(fingerprint)
        shutil.rmtree(self.scratch, ignore_errors=True)
        for folder in (self.output, self.scratch, self._finished):
            folder.mkdir(exist_ok=True)
        return previous in (None, b"", fingerprint.encode())

    def discard(self) -> None:
        # The fingerprint goes first, so that no later run trusts what a crash leaves of the rest.
        for entry in sorted(self.folder.iterdir(), key=lambda entry: entry.name != "fingerprint"):
            if entry.name not in LOCK_FILES:
                _remove(entry)

    def mark_finished(self, name: str, receipt: str = "") -> None:
        (self._finished / name).write_text(receipt)

    def forget(self, name: str) -> None:
        """Before a file is written again, so that a crash meanwhile leaves it unfinished."""
        (self._finished / name).unlink(missing_ok=True)

    def receipt(self, name: str) -> str | None:
        """What `mark_finished` recorded for an output file, if that file was finished and is still there."""
        marker = self._finished / name
        return (
            marker.read_text(errors="replace") if marker.exists() and (self.output / name).exists() else None
        )

    @property
    def has_finished_work(self) -> bool:
        return self._finished.is_dir() and any(self._finished.iterdir())

    def publish(self, single_file: str | None, overwrite: bool) -> None:
        """Move the output, or its one file, to the destination. An old destination goes only after that."""
        result = self.output / single_file if single_file else self.output
        for parent, _, _ in os.walk(self.output):
            flush(Path(parent))
        check_destination(self.destination, (), overwrite)
        if not self.destination.exists() or (result.is_file() and self.destination.is_file()):
            result.replace(self.destination)
        elif not _exchange(result, self.destination):
            self.destination.rename(self.folder / "replaced")
            try:
                result.rename(self.destination)
            except BaseException:
                (self.folder / "replaced").rename(self.destination)
                raise
        shutil.rmtree(self._finished)
        flush(self.destination.parent)


@contextmanager
def staged(destination: Path) -> Iterator[Staging]:
    """Hold the destination's lock. Finished shards outlive any error that a second run may not meet."""
    staging, keep = Staging(destination), False
    with locked(staging.folder, destination):
        try:
            with _naming_write_errors(destination):
                if (staging.folder / "replaced").exists() and not staging.destination.exists():
                    (staging.folder / "replaced").rename(staging.destination)
                yield staging
        except (CheckpointError, RefusedError, UnsupportedError):
            raise
        except BaseException as error:
            if keep := staging.has_finished_work:
                error.add_note(f"The same command goes on from the finished shards in {staging.folder}.")
            raise
        finally:
            with suppress(OSError):
                _remove(staging.scratch) if keep else staging.discard()


@contextmanager
def _naming_write_errors(destination: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in _OUT_OF_SPACE:
            message = f"{destination}: the disk is full ({error.strerror}). Free some space, and run again."
        else:
            message = f"{error.filename or destination}: cannot be written: {error.strerror or error}"
        raise WeighbridgeError(message) from error


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink()


def _exchange(first: Path, second: Path) -> bool:
    """Swap two paths in one step, where the system can."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    arguments = (_AT_CURRENT_FOLDER, bytes(first), _AT_CURRENT_FOLDER, bytes(second), _RENAME_EXCHANGE)
    return rename is not None and rename(*arguments) == 0
