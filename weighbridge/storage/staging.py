"""Atomic output: work happens in a hidden folder beside the destination, and a rename publishes it."""

import ctypes
import errno
import fcntl
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from weighbridge.ir.findings import Interrupted, WeighbridgeError
from weighbridge.storage import inventory
from weighbridge.storage.writer import flush

_OUT_OF_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_AT_CURRENT_FOLDER, _RENAME_EXCHANGE = -100, 2


def check_destination(destination: Path, inputs: Iterable[Path], overwrite: bool) -> None:
    """Refuse a destination whose writing or replacing would harm an input or unrelated files."""
    target = destination.resolve()
    for path in inputs:
        for spelling in (path.resolve(), path.parent.resolve() / path.name):
            if target.is_relative_to(spelling):
                place = "is the source" if target == spelling else f"is inside the source {path}"
                raise WeighbridgeError(f"{destination}: the destination {place}. Choose a path outside it.")
            if spelling.is_relative_to(target):
                raise WeighbridgeError(
                    f"{destination}: the destination contains the source {path}. Choose another."
                )
    if not target.exists() or (target.is_dir() and not any(target.iterdir())):
        return
    if not overwrite:
        raise WeighbridgeError(
            f"{destination}: the destination already exists. Pass --overwrite to replace it."
        )
    if target.is_dir() and Path.cwd().is_relative_to(target):
        raise WeighbridgeError(f"{destination}: --overwrite will not replace the working directory")


def staging_folder(destination: Path) -> Path:
    target = destination.resolve()
    return target.with_name(f".{target.name}.partial")


def free_bytes(destination: Path) -> int:
    """The space that a conversion can use, counting what an interrupted one already took."""
    target, partial = destination.resolve(), staging_folder(destination)
    existing = next(parent for parent in target.parents if parent.exists())
    names = inventory.list_files(partial) if partial.is_dir() else []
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
            for entry in self.folder.iterdir():
                if entry.name != "lock":
                    _remove(entry)
            marker.write_text(fingerprint)
        shutil.rmtree(self.scratch, ignore_errors=True)
        for folder in (self.output, self.scratch, self._finished):
            folder.mkdir(exist_ok=True)
        return previous in (None, b"", fingerprint.encode())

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
        flush(self.destination.parent)


@contextmanager
def staged(destination: Path) -> Iterator[Staging]:
    """Hold the destination's lock. Finished shards outlive only an interruption or a full disk."""
    staging = Staging(destination)
    try:
        lock = _lock(staging.folder, destination)
    except OSError as error:
        raise WeighbridgeError(f"{destination}: cannot write there: {error.strerror}") from error
    keep = False
    try:
        if (staging.folder / "replaced").exists() and not staging.destination.exists():
            (staging.folder / "replaced").rename(staging.destination)
        yield staging
    except (KeyboardInterrupt, Interrupted):
        keep = staging.has_finished_work
        raise
    except OSError as error:
        if error.errno not in _OUT_OF_SPACE:
            raise WeighbridgeError(
                f"{error.filename or destination}: cannot be written: {error.strerror}"
            ) from error
        keep = staging.has_finished_work
        kept = f" It goes on from the finished shards in {staging.folder}." if keep else ""
        raise WeighbridgeError(
            f"{destination}: the disk is full ({error.strerror}). "
            f"Free some space and run the same command again.{kept}"
        ) from error
    finally:
        if not keep:
            _discard(staging.folder)
        os.close(lock)


def _lock(folder: Path, destination: Path) -> int:
    while True:
        folder.mkdir(parents=True, exist_ok=True)
        try:
            descriptor = os.open(folder / "lock", os.O_RDWR | os.O_CREAT, 0o644)
        except FileNotFoundError:
            continue
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            os.close(descriptor)
            if isinstance(error, BlockingIOError):
                raise WeighbridgeError(f"{destination}: another conversion is writing there now") from None
            raise
        # The previous holder deletes the file as it ends; a lock on a deleted file guards nothing.
        if os.fstat(descriptor).st_nlink:
            return descriptor
        os.close(descriptor)


def _discard(folder: Path) -> None:
    # The lock goes last, so that a run which starts meanwhile never has its files deleted.
    with suppress(OSError):
        for entry in sorted(
            folder.iterdir(), key=lambda entry: (entry.name == "lock", entry.name != "fingerprint")
        ):
            _remove(entry)
        folder.rmdir()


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
