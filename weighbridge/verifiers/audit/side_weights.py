"""Rules for the weights in side files, and for what a training run left in the folder."""

from collections.abc import Iterator
from dataclasses import replace

from weighbridge.ir.checkpoint import Checkpoint
from weighbridge.ir.findings import CheckpointError, Finding
from weighbridge.storage import inventory
from weighbridge.verifiers.alignment import aligned_items
from weighbridge.verifiers.audit.values import scan_values
from weighbridge.verifiers.job import Job
from weighbridge.verifiers.weights.side_weights import paired_files, side_checkpoint, unpaired_files


def check_side_weights(job: Job) -> Iterator[Finding]:
    checkpoint, reference = job.checkpoint, job.reference
    yield from _leftovers(checkpoint)
    originals = dict(paired_files(checkpoint, reference)) if reference else {}
    for name in filter(inventory.is_weight_file, checkpoint.side_files):
        try:
            found = side_checkpoint(checkpoint, name)
        except CheckpointError as error:
            yield error.finding
            continue
        if found and not job.source.headers_only:
            yield from (replace(each, file=name) for each in scan_values(found, {}, job.runner).findings)
        if found and reference and name in originals:
            yield from _changed_shapes(name, found, side_checkpoint(reference, originals[name]))
    if reference is not None:
        for finding in unpaired_files(checkpoint, reference):
            yield replace(finding, severity="warning") if finding.code == "tensor-added" else finding


def _leftovers(checkpoint: Checkpoint) -> Iterator[Finding]:
    fix = "Leave it out of the release, as `weighbridge convert` does."
    for name in filter(inventory.is_training_leftover, checkpoint.left_out):
        if inventory.is_training_state(name):
            yield Finding(
                "training-leftover", "warning", "this serves only to resume training", name, fix=fix
            )
        else:
            yield Finding("training-leftover", "info", "this is a record of the training run", name, fix=fix)


def _changed_shapes(file: str, found: Checkpoint, wanted: Checkpoint | None) -> Iterator[Finding]:
    if wanted is None:
        return
    (ours, theirs), fix = aligned_items(found, wanted, headers_only=True), "Copy the file from the reference."
    for name, item in theirs.items():
        if name not in ours:
            message = "the reference has this tensor in the file, and the checkpoint does not"
            yield Finding("tensor-lost", "error", message, file, name, fix=fix)
        elif ours[name].shape != item.shape:
            message = "the tensor has another shape than in the reference"
            expected, actual = (str(list(side.shape)) for side in (item, ours[name]))
            yield Finding("tensor-changed", "error", message, file, name, expected, actual, fix)
