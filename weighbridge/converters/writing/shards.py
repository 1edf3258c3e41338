"""Writing the files of a plan into the staging folder, going on from an earlier run's finished shards."""

import hashlib
import re
import shutil
import uuid
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import closing
from functools import partial
from itertools import islice
from pathlib import Path

from weighbridge.converters.writing.output_files import Files
from weighbridge.converters.writing.receipts import Receipts
from weighbridge.execution.progress import progress, size_text
from weighbridge.execution.runner import Runner, Task, awaited, batches
from weighbridge.ir.dtypes import ceil_div
from weighbridge.ir.findings import Finding
from weighbridge.storage.changes import StampedPath
from weighbridge.storage.containers.safetensors import library_objection
from weighbridge.storage.containers.stored import read_range
from weighbridge.storage.digests import digest_file
from weighbridge.storage.output.shared_file import SharedFile
from weighbridge.storage.output.staging import Staging
from weighbridge.storage.output.writer import (
    PIECE_BYTES,
    FilePlan,
    Piece,
    flush,
    holds_pieces,
    write_into,
    write_pieces,
)
from weighbridge.storage.text import unreadable

# What opening, reading and closing cost, in bytes copied: it keeps tasks of tiny tensors short too.
_PIECE_OVERHEAD = 1 << 16
# A thread computes for about as long as it writes, so two seldom want their file at once.
_THREADS_A_SHARD = 2

# The receipt of a file that is on the disk up to some batch.
_PARTLY = re.compile(r"batches (\d{1,12})")


def fingerprint(files: Files, job: str) -> str:
    """Follows the options and the layout. Changed values show when finished shards are checked."""
    digest = hashlib.sha256(job.encode(errors="backslashreplace"))
    for name, content in (
        *((name, shard.header) for name, shard in files.shards.items()),
        *files.documents.items(),
    ):
        digest.update(name.encode() + content)
    return digest.hexdigest()


class Writing:
    """Once it is made, every file but a cluster's shards exists at its final size. `run` fills the shards.

    `trust_receipts`: the source is fixed and dear to read, so a digest vouches for a finished shard.
    """

    def __init__(self, files: Files, receipts: Receipts, runner: Runner, trust_receipts: bool) -> None:
        self._files, self._receipts, self._runner = files, receipts, runner
        self._trust_receipts, staging = trust_receipts, receipts.staging
        self._folder = staging.output
        self._complete: dict[str, Future[StampedPath]] = {name: Future() for name in files.shards}
        self._tensor_counts = {name: len(shard.placed) for name, shard in files.shards.items()}
        self._in_sections = bool(files.section_bytes) and not runner.is_remote
        self._earlier_batches = self._batches_on_disk(staging) if self._in_sections else 0
        finished = [
            name for name in files.shards if not self._in_sections and staging.receipt(name) is not None
        ]
        intact = [name for name in finished if self._is_intact(name, staging)]
        self._resumed = list(_resumed(finished, intact, len(files.shards)))
        self.pending = {name: shard for name, shard in files.shards.items() if name not in intact}
        _write_small_files(files, self._folder)
        for name in intact:
            self._announce(name)
        for name, shard in () if self._earlier_batches else self.pending.items():
            staging.forget(name)
            if not runner.is_remote:
                shard.create(self._folder / name)

    def run(self) -> list[Finding]:
        """Returns when the files hold their bytes. The receipts wait for the disk."""
        try:
            with progress("writing", sum(shard.size for shard in self.pending.values())) as advance:
                if self._runner.is_remote:
                    self._write_remotely(advance)
                elif self._in_sections:
                    self._write_in_sections(advance)
                else:
                    self._write_locally(advance)
        finally:
            self.abandon()
            self.pending.clear()
        return self._resumed

    def rejected_shards(self) -> Iterator[Finding]:
        """Our reader shares its idea of the format with our writer, so the library is a second witness."""
        for name, count in self._tensor_counts.items():
            if name.endswith(".safetensors") and (cause := library_objection(self._folder / name, count)):
                message = "the safetensors library cannot open the shard that was written"
                yield Finding("shard-rejected", "error", message, name, found=cause)

    def abandon(self) -> None:
        """Whoever waits for a shard that is not complete gets an error."""
        for future in self._complete.values():
            future.cancel()

    def wait_for(self, path: Path) -> str:
        """The path of an output file, once it holds all its bytes."""
        is_shard = path.parent == self._folder and path.name in self._complete
        return awaited(self._complete[path.name]) if is_shard else str(path)

    def _write_locally(self, advance: Callable[[int], object]) -> None:
        files = {name: SharedFile(self._folder / name) for name in self.pending}

        def tasks(name: str) -> Iterator[tuple[str, list[Piece]]]:
            yield from ((name, pieces) for pieces in _batches(self.pending[name]))
            yield name, []

        def work(task: tuple[str, list[Piece]]) -> tuple[str, int]:
            name, pieces = task
            if pieces:
                write_into(files[name], pieces)
            return name, sum(piece.nbytes for piece in pieces)

        # A download is read in its order, and loses least to a crash if shards are finished one by one.
        at_once = 1 if self._trust_receipts else ceil_div(self._runner.workers, _THREADS_A_SHARD)
        with closing(self._runner.map(work, _in_turns(map(tasks, self.pending), at_once))) as results:
            for name, size in results:
                if not size:
                    self.pending[name].finish(self._folder / name)
                    self._finish(name)
                advance(size or len(self.pending[name].header))
                self._receipts.check()

    def _write_in_sections(self, advance: Callable[[int], object]) -> None:
        """What an earlier run finished of the one file is checked, and rewritten only where it differs."""
        ((name, shard),) = self.pending.items()
        path, earlier = self._folder / name, self._earlier_batches

        def work(task: tuple[int, list[Piece]]) -> tuple[int, bool]:
            number, pieces = task
            is_kept = number < earlier and holds_pieces(path, pieces)
            if not is_kept:
                write_into(file, pieces)
            return sum(piece.nbytes for piece in pieces), is_kept

        count = kept = unrecorded = 0
        with SharedFile(path) as file, closing(self._runner.map(work, enumerate(_batches(shard)))) as results:
            for count, (size, is_kept) in enumerate(results, start=1):
                advance(size)
                kept, unrecorded = kept + size * is_kept, unrecorded + size
                if unrecorded >= (self._files.section_bytes or 0) and count > earlier:
                    self._receipts.record(name, f"batches {count}")
                    unrecorded = 0
                self._receipts.check()
        self._announce(name)
        self._receipts.record(name, f"batches {count}")
        if kept:
            self._resumed.append(
                Finding("resumed", "info", f"went on from {size_text(kept)} that were written")
            )

    def _write_remotely(self, advance: Callable[[int], object]) -> None:
        tasks = [(self._folder / name, shard) for name, shard in self.pending.items()]
        for (path, shard), written in zip(tasks, self._runner.map(_write_whole, tasks), strict=True):
            written.replace(path)
            self._finish(path.name)
            advance(shard.size)

    def _finish(self, name: str) -> None:
        self._announce(name)
        self._receipts.record(name, digest_file(self._folder / name) if self._trust_receipts else "")

    def _announce(self, name: str) -> None:
        self._complete[name].set_result(StampedPath.of(self._folder / name))

    def _batches_on_disk(self, staging: Staging) -> int:
        ((name, shard),) = self._files.shards.items()
        partly = _PARTLY.fullmatch(staging.receipt(name) or "")
        return int(partly[1]) if partly and is_laid_out(self._folder / name, shard) else 0

    def _is_intact(self, name: str, staging: Staging) -> bool:
        path, shard = self._folder / name, self._files.shards[name]
        if self._trust_receipts:
            return staging.receipt(name) == digest_file(path)
        # A file that ends in checksums is quicker to write again than to check.
        if type(shard) is not FilePlan or not is_laid_out(path, shard):
            return False
        with closing(self._runner.map(partial(holds_pieces, path), _batches(shard))) as results:
            return all(results)


def is_laid_out(path: Path, shard: FilePlan) -> bool:
    if path.stat().st_size != shard.size:
        return False
    return read_range(str(path), 0, len(shard.header)).tobytes() == shard.header


def _resumed(finished: list[str], intact: list[str], total: int) -> Iterator[Finding]:
    if intact:
        yield Finding("resumed", "info", f"went on from {len(intact)} of {total} finished shards")
    for name in finished:
        if name not in intact:
            message = "a finished shard was damaged, or its source has changed, so it was written again"
            yield Finding("resumed", "info", message, file=name)


def _batches(shard: FilePlan) -> Iterator[list[Piece]]:
    def cost(unit: list[Piece]) -> int:
        return sum(piece.nbytes + _PIECE_OVERHEAD for piece in unit)

    for units in batches(filter(None, shard.units()), cost, PIECE_BYTES):
        yield [piece for unit in units for piece in unit]


def _in_turns(sources: Iterator[Iterator[Task]], at_once: int) -> Iterator[Task]:
    """A task of each of the first few sources in turn. One that runs out makes room for the next."""
    active = deque(islice(sources, at_once))
    while active:
        source = active.popleft()
        if (task := next(source, None)) is None:
            active.extend(islice(sources, 1))
        else:
            yield task
            active.append(source)


def _write_whole(task: tuple[Path, FilePlan]) -> Path:
    """Each attempt has its own file: a worker that was given up for lost may still be writing."""
    path, shard = task
    attempt = path.parent.with_name("scratch") / f"{path.name}.{uuid.uuid4().hex}"
    shard.create(attempt)
    for pieces in _batches(shard):
        write_pieces(attempt, pieces)
    shard.finish(attempt)
    flush(attempt)
    return attempt


def _write_small_files(files: Files, folder: Path) -> None:
    # An interrupted run may have copied side files that the source no longer has.
    for entry in folder.iterdir():
        if entry.name not in files.shards:
            shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
    for name in (*files.copies, *files.documents):
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if name in files.documents:
            path.write_bytes(files.documents[name])
        else:
            _copy(files.copies[name], path)
        flush(path)


def _copy(source: Path, target: Path) -> None:
    try:
        shutil.copyfile(source, target)
    except OSError as error:
        if error.filename == str(source) and not error.filename2:
            raise unreadable(source, error) from error
        raise
