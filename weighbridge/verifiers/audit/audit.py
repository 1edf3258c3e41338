"""`audit`: what is wrong with a checkpoint, from its own files."""

import gc
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from weighbridge.execution.runner import Threads
from weighbridge.formats.adapter import ReadOptions
from weighbridge.formats.common.settings import without_quantization
from weighbridge.formats.registry import Location, read_checkpoint
from weighbridge.ir.checkpoint import Checkpoint, Origin
from weighbridge.ir.findings import CheckpointError, Finding, UnsupportedError, WeighbridgeError
from weighbridge.reports.model import Report
from weighbridge.storage.hub.remote import open_remote
from weighbridge.storage.source import Source, open_source
from weighbridge.verifiers.audit.loaders import runtime_name
from weighbridge.verifiers.audit.rules import UNKNOWN, run_rules
from weighbridge.verifiers.job import CheckOptions, Job, Outcome, skipped
from weighbridge.verifiers.reporting import ReportPaths, Watch, assemble, describe, report_paths, save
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
    paths, runner = report_paths(report), Threads(workers)
    if tensor_parallel < 1:
        raise WeighbridgeError(f"--tensor-parallel must be at least 1, not {tensor_parallel}")
    options = CheckOptions(
        runtime=runtime_name(runtime),
        tensor_parallel=tensor_parallel,
        kernel_source=None if kernel_source is None else Path(kernel_source).expanduser(),
    )
    hash_with = runner if paths and not headers_only else None
    with ExitStack() as stack:
        _collect_seldom(stack)
        opener = _Opener(stack, headers_only)
        reference = None if against is None else opener.checkpoint(against, opener.reading(base, []))
        if is_sidecar_input(path):
            outcomes = audit_sidecar_input(path, options, reference, headers_only)
            subject = describe(Origin(str(path), Path(path).expanduser().absolute()), "sidecar", hash_with)
        else:
            source = opener.source(path, faults=[])
            watch = Watch([source.origin] if hash_with else [])
            # As in `verify`, a dense reference completes a state dict or a package that has no other base.
            if base is None and source.package is not None and reference and not reference.weights:
                base = reference
            checkpoint = read_despite_damage(source, opener.reading(base, source.notes))
            outcomes = _outcomes(Job(source, checkpoint, reference, options, runner), compare_values=True)
            format_name = None if checkpoint.format == UNKNOWN else checkpoint.format
            subject = describe(source.origin, format_name, hash_with)
            watch.confirm()
        compared = describe(reference.origin, reference.format, hash_with) if reference else None
    _insist(outcomes, options)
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
        source.notes.append(
            Finding("format-unreadable", "error", "what is left cannot be read", found=str(error))
        )
    config = without_quantization(source.config)
    return Checkpoint(
        UNKNOWN, source.origin, config, {}, {}, side_files=dict(source.files), notes=source.notes
    )


def _insist(outcomes: list[Outcome], options: CheckOptions) -> None:
    """An option that nothing acted on must not look like a check that passed."""
    checks = [outcome.check for outcome in outcomes]
    if any(check.status == "failed" for check in checks):
        return
    for option, is_given, name in (
        ("--runtime", options.runtime, "audit"),
        ("--tensor-parallel", options.tensor_parallel != 1, "audit"),
        ("--kernel-source", options.kernel_source, "sidecar-pins"),
    ):
        own = [check for check in checks if check.name == name]
        if is_given and not any(check.status == "passed" for check in own):
            reason = own[0].summary if own else "this is no model's own folder"
            raise WeighbridgeError(f"{option} applies to the {name} check, which did not run: {reason}")


def _collect_seldom(stack: ExitStack) -> None:
    """Headers become millions of objects without cycles, which the collector would walk again and again."""
    young, *older = gc.get_threshold()
    stack.callback(gc.set_threshold, young, *older)
    gc.set_threshold(young and max(young, 1_000_000), *older)


def _outcomes(job: Job, compare_values: bool) -> list[Outcome]:
    outcomes = [run_rules(job, compare_values), *sidecar_checks(job, compare_values)]
    if job.source.headers_only:
        outcomes.append(skipped("values", "--headers-only reads no scales or codes"))
    return outcomes


@dataclass(frozen=True)
class _Opener:
    """Opens the checkpoint, its reference and its base alike: whole, or from their headers."""

    stack: ExitStack
    headers_only: bool

    def source(self, location: Location, faults: list[Finding] | None = None) -> Source:
        if self.headers_only and not Path(location).expanduser().exists():
            return self.stack.enter_context(open_remote(str(location), faults))
        source = open_source(location, faults)
        source.headers_only = self.headers_only
        return source

    def checkpoint(self, given: Location | Checkpoint, options: ReadOptions | None = None) -> Checkpoint:
        return given if isinstance(given, Checkpoint) else read_checkpoint(self.source(given), options)

    def reading(self, base: Location | Checkpoint | None, notes: list[Finding]) -> ReadOptions:
        @cache
        def open_base(suggested: str | None) -> Checkpoint | None:
            if base is not None:
                try:
                    return self.checkpoint(base)
                except CheckpointError as error:  # no fault of the checkpoint under audit
                    raise WeighbridgeError(f"the base model cannot be opened: {error}") from error
            try:
                return None if suggested is None else self.checkpoint(suggested)
            except WeighbridgeError as error:
                message = "the base model that the file names cannot be opened, so the structure is unchecked"
                fix = "Name it with --base."
                notes.append(Finding("base-unreachable", "warning", message, found=str(error), fix=fix))
                return None

        return ReadOptions(open_base)
