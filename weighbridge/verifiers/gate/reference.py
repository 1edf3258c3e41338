"""Whether a report's reference is another checkpoint than the one that it vouches for."""

import os
from collections.abc import Iterator
from pathlib import Path

from weighbridge.formats.turboquant.sidecar import find_sidecars
from weighbridge.ir.findings import Finding
from weighbridge.reports.model import Report, Subject
from weighbridge.storage import inventory


def judge_reference(report: Report) -> Iterator[Finding]:
    ours, theirs = report.checkpoint, report.reference
    fix = "Verify it against the checkpoint that it was made from."
    # A conversion never writes to its source, even where it writes the very bytes that it read.
    if theirs is not None and (report.command == "convert" or not ours.files):
        return
    if theirs is None or not theirs.files:
        yield Finding("reference-missing", "error", "the report has no reference with hashed files", fix=fix)
    elif model_digests(ours) == model_digests(theirs) and not _adds_a_sidecar(ours, theirs):
        message = "the reference is the checkpoint itself or a copy of it, which proves nothing"
        yield Finding("reference-is-checkpoint", "error", message, found=theirs.path, fix=fix)


def model_digests(subject: Subject) -> list[str]:
    """The digests that make a model what it is, whatever its files are called.

    A download from the Hub lacks the weights' duplicates and the training state, and is the same model.
    """
    names = [name for name in subject.files if inventory.is_model_file(name) or inventory.is_gguf(name)]
    own = [name for name in names if not inventory.reason_to_leave_out(name)]
    if not any(inventory.is_weight_file(name) and "/" not in name for name in own):
        own = [name for name in names if not inventory.is_training_leftover(name)]
    return sorted(subject.files[name] for name in own or subject.files)


def _adds_a_sidecar(ours: Subject, theirs: Subject) -> bool:
    """A sidecar is made to go with unchanged weights. The checkpoint's own weight file lacks it too."""
    file = Path(theirs.path)
    if file.name in theirs.files and os.path.realpath(file.parent) == os.path.realpath(ours.path):
        return False
    sidecars = find_sidecars({name: Path(name) for name in ours.files})
    return any(ours.files[path.as_posix()] not in theirs.files.values() for _, path in sidecars)
