"""`audit`: what is wrong with a checkpoint, from its own files."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from weighbridge.execution.runner import Threads
from weighbridge.formats.adapter import ReadOptions
from weighbridge.formats.registry import Location, read_checkpoint, read_options
from weighbridge.formats.settings import without_quantization
from weighbridge.ir.checkpoint import Checkpoint, Origin
from weighbridge.ir.findings import CheckpointError, Finding, UnsupportedError, WeighbridgeError
from weighbridge.reports.model import Report
from weighbridge.storage.remote import open_remote
from weighbridge.storage.source import Source, open_source
from weighbridge.verifiers.audit.checks import UNKNOWN, run_rules
from weighbridge.verifiers.audit.loaders import runtime_name
from weighbridge.verifiers.job import CheckOptions, Job, Outcome, skipped
from weighbridge.verifiers.reporting import ReportPaths, assemble, describe, report_paths, save
from weighbridge.verifiers.sidecars import audit_sidecar_input, is_sidecar_input, sidecar_checks


def audit(
    path: Location,
    *,
    against: Location | Checkpoint | None = None,
    base: Location | Checkpoint | None = None,
    runtime: str | None = None,
    tensor_parallel: int = 1,
    headers_only: bool = False,
    kernel_source: Location | None = None,
    workers: int | None = None,
    report: ReportPaths = None,
) -> Report:
    """Check a checkpoint's files, config, structure and values. Damage is a finding, not an exception.

    `against` adds what was lost or changed since a reference. `runtime` and `tensor_parallel` add what a
    loader needs. `headers_only` reads no values, and of a Hub model downloads only headers and configs.
    """
    paths, runner, reading = report_paths(report), Threads(workers), read_options(base)
    if tensor_parallel < 1:
        raise WeighbridgeError(f"--tensor-parallel must be at least 1, not {tensor_parallel}")
    options = CheckOptions(
        runtime=runtime_name(runtime),
        tensor_parallel=tensor_parallel,
        kernel_source=None if kernel_source is None else Path(kernel_source).expanduser(),
    )
    hash_with = runner if paths and not headers_only else None
    with ExitStack() as stack:
        reference = against if isinstance(against, Checkpoint) else None
        if against is not None and not isinstance(against, Checkpoint):
            reference = read_checkpoint(stack.enter_context(_opened(against, headers_only, None)), reading)
        if is_sidecar_input(path):
            outcomes = audit_sidecar_input(path, options, reference)
            subject = describe(Origin(str(path), Path(path).expanduser().absolute()), "sidecar", hash_with)
        else:
            source = stack.enter_context(_opened(path, headers_only, []))
            # As in `verify`, a dense reference completes a state dict or a package that has no other base.
            if base is None and source.package is not None and reference and not reference.weights:
                reading = read_options(reference)
            checkpoint = read_despite_damage(source, reading)
            outcomes = _outcomes(Job(source, checkpoint, reference, options, runner), compare_values=True)
            format_name = None if checkpoint.format == UNKNOWN else checkpoint.format
            subject = describe(source.origin, format_name, hash_with)
        compared = reference and describe(reference.origin, reference.format, hash_with)
    return save(assemble("audit", outcomes, subject, compared), paths)


def audit_checks(job: Job) -> list[Outcome]:
    """The audit as `verify` and `convert` run it, which compare the values themselves."""
    return _outcomes(job, compare_values=False)


def read_despite_damage(source: Source, options: ReadOptions) -> Checkpoint:
    """If no reader can make sense of a damaged source, a checkpoint of its side files alone."""
    try:
        return read_checkpoint(source, options)
    except CheckpointError as error:
        source.report(error)
    except UnsupportedError as error:
        if not source.faults:
            raise
        source.notes.append(Finding("format-unreadable", "error", str(error)))
    config = without_quantization(source.config)
    return Checkpoint(
        UNKNOWN, source.origin, config, {}, {}, side_files=dict(source.files), notes=source.notes
    )


def _outcomes(job: Job, compare_values: bool) -> list[Outcome]:
    outcomes = [run_rules(job, compare_values), *sidecar_checks(job)]
    if job.source.headers_only:
        outcomes.append(skipped("values", "--headers-only reads no scales or codes"))
    return outcomes


@contextmanager
def _opened(location: Location, headers_only: bool, faults: list[Finding] | None) -> Iterator[Source]:
    if headers_only and not Path(location).expanduser().exists():
        with open_remote(str(location), faults) as source:
            yield source
    else:
        source = open_source(location, faults)
        source.headers_only = headers_only
        yield source
