"""Weights in side files against the reference's. Each file is compared as a small checkpoint of its own."""

import filecmp
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path, PurePosixPath

from weighbridge.formats.registry import read_checkpoint
from weighbridge.ir.checkpoint import Checkpoint, Origin
from weighbridge.ir.dtypes import DENSE_FLOATS
from weighbridge.ir.findings import CheckpointError, Finding, Severity, WeighbridgeError
from weighbridge.ir.scheme import Fidelity
from weighbridge.reports.model import Check
from weighbridge.storage import inventory
from weighbridge.storage.output.provenance import read_left_out
from weighbridge.storage.side_weights import read_side_weights
from weighbridge.storage.source import Source
from weighbridge.storage.text import read_json, reading
from weighbridge.verifiers.job import Job, Outcome
from weighbridge.verifiers.weights.check import check_weights, worst_figures

_COPY_IT = "Copy it from the reference."


def with_side_weights(job: Job, main: Outcome) -> Outcome:
    """The weights check, once the side files have been added to it."""
    if job.reference is None or main.check.status == "skipped":
        return main
    findings, outcomes = list(unpaired_files(job.checkpoint, job.reference)), {}
    for name, original in paired_files(job.checkpoint, job.reference):
        if job.options.selects(name):
            outcomes[name] = _compare(job, job.reference, name, original)
        else:
            message = "--layers leaves this file out, so its values are not compared with the reference"
            findings.append(Finding("tensor-unselected", "info", message, name))
    if not (findings or outcomes):
        return main
    check, fidelities = main.check.model_copy(), [main.fidelity]
    for name, outcome in outcomes.items():
        findings += (replace(finding, file=name) for finding in outcome.findings)
        fidelities.append(outcome.fidelity)
        check.layers = check.layers + [
            layer.model_copy(update={"module": f"{name}:{layer.module}"}) for layer in outcome.check.layers
        ]
        check.layers_total += outcome.check.layers_total
    check.figures = check.figures | worst_figures(check.layers)
    if None in fidelities[1:] or any(finding.severity == "error" for finding in findings):
        check.status, check.summary = "failed", f"{check.summary}; the weights in side files differ"
    elif outcomes:
        check.summary += f"; side files with weights: {len(outcomes):,}"
    fidelity = None if check.status == "failed" else Fidelity.worst(*filter(None, fidelities))
    return Outcome(check, [*main.findings, *findings], fidelity)


def paired_files(checkpoint: Checkpoint, reference: Checkpoint) -> Iterator[tuple[str, str]]:
    """Each side file with weights, and its counterpart: the same name, or the same in another container."""
    theirs = _weight_files(reference)
    by_role = {_role(name): name for name in theirs}
    for name in _weight_files(checkpoint):
        if original := name if name in theirs else by_role.get(_role(name)):
            yield name, original


def unpaired_files(checkpoint: Checkpoint, reference: Checkpoint) -> Iterator[Finding]:
    # A single file takes its side files from a base model.
    if not (checkpoint.origin.root.is_dir() and reference.origin.root.is_dir()):
        return
    ours, theirs = _weight_files(checkpoint), _weight_files(reference)
    for name in _holding_tensors(theirs, ours):
        is_named = name in checkpoint.left_out or name in read_left_out(checkpoint.origin.root)
        severity: Severity = "warning" if is_named else "error"
        message = "a side file of the reference holds weights, and the checkpoint lacks it"
        yield Finding("tensor-lost", severity, message, name, fix=_COPY_IT)
    for name in _holding_tensors(ours, theirs):
        # The reference may hold this very file, as a second copy of its own weights.
        if name not in reference.left_out:
            message = "this side file holds weights, and the reference has no such file"
            yield Finding(
                "tensor-added", "error", message, name, fix="Check that this is the right reference."
            )


def side_checkpoint(owner: Checkpoint, name: str) -> Checkpoint | None:
    """Quantized tensors are decoded by the nearest config, where that describes them."""
    path = owner.side_files[name]
    if (tensors := read_side_weights(path)) is None:
        return None
    plain = Checkpoint("dense", Origin(name, path), {"tie_word_embeddings": False}, {}, tensors)
    configs = (folder / inventory.CONFIG for folder in (path.parent, owner.origin.root))
    config = next(filter(Path.is_file, configs), None)
    if config and any(tensor.dtype not in DENSE_FLOATS for tensor in tensors.values()):
        with suppress(WeighbridgeError):
            read = read_checkpoint(Source(plain.origin, read_json(config), dict(tensors)))
            return replace(plain, format=read.format, weights=read.weights, tensors=read.tensors)
    return plain


def _weight_files(checkpoint: Checkpoint) -> dict[str, Path]:
    return {name: path for name, path in checkpoint.side_files.items() if inventory.is_weight_file(name)}


def _role(name: str) -> PurePosixPath:
    path = PurePosixPath(name)
    return path.with_name(path.stem.removeprefix("pytorch_") or path.name)


def _holding_tensors(files: dict[str, Path], others: dict[str, Path]) -> Iterator[str]:
    """Those of the files that have no counterpart among the others."""
    roles = set(map(_role, others))
    for name, path in files.items():
        if _role(name) not in roles:
            try:
                # A file that only the Hub lists is taken at its name.
                if not path.exists() or read_side_weights(path):
                    yield name
            except CheckpointError:
                yield name


def _compare(job: Job, reference: Checkpoint, name: str, original: str) -> Outcome:
    with reading(name):
        if filecmp.cmp(job.checkpoint.side_files[name], reference.side_files[original], shallow=False):
            return Outcome(Check(name="weights", status="passed", summary=""), [], Fidelity.EXACT)
    found, wanted = side_checkpoint(job.checkpoint, name), side_checkpoint(reference, original)
    if not (found and wanted):
        message = "the file differs from the reference's, and its values cannot be read"
        finding = Finding("weight-differs", "error", message, fix=_COPY_IT)
        return Outcome(Check(name="weights", status="failed", summary=""), [finding])
    options = replace(job.options, layers=None)
    return check_weights(replace(job, checkpoint=found, reference=wanted, options=options))
