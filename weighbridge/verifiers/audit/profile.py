"""What a sound checkpoint is: its size, where it came from, and which runtimes should load it."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from weighbridge.formats.inspection import size_of
from weighbridge.ir.findings import CheckpointError, Finding, UnsupportedError
from weighbridge.reports.model import Profile
from weighbridge.runtimes.registry import find_runtime
from weighbridge.storage.output.provenance import base_model, read_provenance
from weighbridge.storage.source import Source
from weighbridge.verifiers.job import Job


def profile_of(job: Job, loading: list[str]) -> Profile:
    record, deployment = None, job.options.deployment
    with suppress(CheckpointError, UnsupportedError):  # check_provenance says so
        record = read_provenance(job.source)
    return Profile(
        **size_of(job.source, job.checkpoint)._asdict(),
        base_model=base_model(record),
        runtimes={name: find_runtime(name).release for name in loading},
        gpu=deployment.gpu.name,
        tensor_parallel=deployment.tensor_parallel,
    )


def check_provenance(source: Source) -> Iterator[Finding]:
    """Only a warning, since no loader reads the record."""
    try:
        read_provenance(source)
    except CheckpointError as error:
        if all(fault.file != error.finding.file for fault in source.faults or ()):
            yield replace(error.finding, code="provenance-invalid", severity="warning")
    except UnsupportedError as error:
        yield Finding("provenance-invalid", "warning", "the record cannot be read", found=str(error))
