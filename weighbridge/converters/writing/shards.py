"""Writing the files of a plan into the staging folder, going on from an earlier run's finished shards."""

import hashlib
import re
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from weighbridge.converters.writing.output_files import Files
from weighbridge.execution.progress import progress, size_text
from weighbridge.execution.runner import Runner, batches
from weighbridge.ir.findings import Finding
from weighbridge.storage.containers.safetensors import library_objection
from weighbridge.storage.containers.stored import read_range
from weighbridge.storage.digests import digest_file
from weighbridge.storage.output.staging import Staging
from weighbridge.storage.output.writer import PIECE_BYTES, FilePlan, Piece, flush, holds_pieces, write_pieces
from weighbridge.storage.text import unreadable

# What opening, reading and closing cost, in bytes copied: it keeps tasks of tiny tensors short too.
_PIECE_OVERHEAD = 1 << 16

# The receipt of a file that is on the disk up to some batch.
_PARTLY = re.compile(r"batches (\d{1,12})")

Batch = tuple[Path, list[Piece]]


def fingerprint(files: Files, job: str) -> str:
    """Follows the options and the layout. Changed values show when finished shards are checked."""
    digest = hashlib.sha256(job.encode(errors="backslashreplace"))
    for name, content in (
        *((name, shard.header) for name, shard in files.shards.items()),
        *files.documents.items(),
    ):
        digest.update(name.encode() + content)
    return digest.hexdigest()


def write_files(files: Files, staging: Staging, runner: Runner, trust_receipts: bool) -> list[Finding]:
    """`trust_receipts`: the source is fixed and dear to read, so a digest vouches for a finished shard."""
    if files.section_bytes and not runner.is_remote:
        return _write_in_sections(files, files.section_bytes, staging, runner)
    finished = [name for name in files.shards if staging.receipt(name) is not None]
    intact = [
        name for name in finished if _is_intact(name, files.shards[name], staging, runner, trust_receipts)
    ]
    pending = {name: shard for name, shard in files.shards.items() if name not in intact}
    for name in pending:
        staging.forget(name)
    with progress("writing", sum(shard.size for shard in pending.values())) as advance:
        for sealed, written in (_write_remotely if runner.is_remote else _write_locally)(
            pending, staging.output, runner
        ):
            advance(written)
            if sealed is not None:
                staging.mark_finished(sealed, digest_file(staging.output / sealed) if trust_receipts else "")
    _write_small_files(files, staging.output)
    findings = list(_rejected_shards(files, staging.output))
    if intact:
        findings.append(
            Finding("resumed", "info", f"went on from {len(intact)} of {len(files.shards)} finished shards")
        )
    for name in finished:
        if name not in intact:
            message = "a finished shard was damaged, or its source has changed, so it was written again"
            findings.append(Finding("resumed", "info", message, file=name))
    return findings


def _write_in_sections(files: Files, section_bytes: int, staging: Staging, runner: Runner) -> list[Finding]:
    """What an earlier run finished of the one file is checked, and written again only where it differs."""
    ((name, shard),) = files.shards.items()
    path, partly = staging.output / name, _PARTLY.fullmatch(staging.receipt(name) or "")
    earlier = int(partly[1]) if partly and _is_laid_out(path, shard) else 0
    if not earlier:
        staging.forget(name)
        shard.create(path)

    def work(task: tuple[int, Batch]) -> tuple[int, bool]:
        number, batch = task
        is_kept = number < earlier and _holds(batch)
        if not is_kept:
            write_pieces(*batch)
        return sum(piece.nbytes for piece in batch[1]), is_kept

    count = kept = unrecorded = 0
    with progress("writing", shard.size - len(shard.header)) as advance:
        for count, (size, is_kept) in enumerate(runner.map(work, enumerate(_batches(path, shard))), start=1):
            advance(size)
            kept, unrecorded = kept + size * is_kept, unrecorded + size
            if unrecorded >= section_bytes and count > earlier:
                flush(path)
                staging.mark_finished(name, f"batches {count}")
                unrecorded = 0
    _seal(path, shard)
    staging.mark_finished(name, f"batches {count}")
    return [Finding("resumed", "info", f"went on from {size_text(kept)} that were written")] if kept else []


def _rejected_shards(files: Files, folder: Path) -> Iterator[Finding]:
    """Our reader shares its idea of the format with our writer, so the library is a second witness."""
    for name, shard in files.shards.items():
        if name.endswith(".safetensors") and (cause := library_objection(folder / name, len(shard.placed))):
            message = "the safetensors library cannot open the shard that was written"
            yield Finding("shard-rejected", "error", message, name, found=cause)


def _is_intact(name: str, shard: FilePlan, staging: Staging, runner: Runner, trust_receipts: bool) -> bool:
    path = staging.output / name
    if trust_receipts:
        return staging.receipt(name) == digest_file(path)
    # A file that ends in checksums is quicker to write again than to check.
    if type(shard) is not FilePlan or not _is_laid_out(path, shard):
        return False
    return all(runner.map(_holds, _batches(path, shard)))


def _is_laid_out(path: Path, shard: FilePlan) -> bool:
    if path.stat().st_size != shard.size:
        return False
    return read_range(str(path), 0, len(shard.header)).tobytes() == shard.header


def _batches(path: Path, shard: FilePlan) -> Iterator[Batch]:
    return (
        (path, pieces)
        for pieces in batches(shard.pieces(), lambda piece: piece.nbytes + _PIECE_OVERHEAD, PIECE_BYTES)
    )


def _holds(batch: Batch) -> bool:
    return holds_pieces(*batch)


def _write_locally(
    shards: dict[str, FilePlan], folder: Path, runner: Runner
) -> Iterator[tuple[str | None, int]]:
    """Yields the bytes written, and each shard's name once it is on the disk. Threads share every shard."""

    def tasks() -> Iterator[Batch | str]:
        for name, shard in shards.items():
            shard.create(folder / name)
            yield from _batches(folder / name, shard)
            yield name

    def work(task: Batch | str) -> str | int:
        if isinstance(task, str):
            return task
        write_pieces(*task)
        return sum(piece.nbytes for piece in task[1])

    for result in runner.map(work, tasks()):
        if isinstance(result, int):
            yield None, result
        else:
            _seal(folder / result, shards[result])
            yield result, len(shards[result].header)


def _write_remotely(
    shards: dict[str, FilePlan], folder: Path, runner: Runner
) -> Iterator[tuple[str | None, int]]:
    tasks = [(folder / name, shard) for name, shard in shards.items()]
    for (path, shard), written in zip(tasks, runner.map(_write_whole, tasks), strict=True):
        written.replace(path)
        yield path.name, shard.size


def _write_whole(task: tuple[Path, FilePlan]) -> Path:
    """Each attempt has its own file: a worker that was given up for lost may still be writing."""
    path, shard = task
    attempt = path.parent.with_name("scratch") / f"{path.name}.{uuid.uuid4().hex}"
    shard.create(attempt)
    for batch in _batches(attempt, shard):
        write_pieces(*batch)
    _seal(attempt, shard)
    return attempt


def _seal(path: Path, shard: FilePlan) -> None:
    shard.finish(path)
    flush(path)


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
