"""`audit`: what is wrong with a checkpoint, from its own files."""

import gc
import os
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

from weighbridge.execution.runner import Threads, computing_threads
from weighbridge.formats.opening import UNKNOWN, Opener
from weighbridge.formats.registry import Location
from weighbridge.ir.checkpoint import Checkpoint, Origin
from weighbridge.ir.findings import WeighbridgeError
from weighbridge.reports.assembly import as_named, assemble, describe
from weighbridge.reports.files import ReportPaths, report_paths, save
from weighbridge.reports.model import Report
from weighbridge.runtimes.registry import runtime_name
from weighbridge.storage.paths import local_path
from weighbridge.verifiers.audit.many import audit_each, models_in
from weighbridge.verifiers.audit.rules import run_rules
from weighbridge.verifiers.demands import insist
from weighbridge.verifiers.job import CheckOptions, Job, Outcome, skipped
from weighbridge.verifiers.sidecars import audit_sidecar_input, is_sidecar_input, sidecar_checks


def audit(
    path: Location | Sequence[Location],
    *,
    against: Location | Checkpoint | None = None,
    base: Location | Checkpoint | None = None,
    runtime: str | None = None,
    gpu: str | None = None,
    tensor_parallel: int = 1,
    headers_only: bool = False,
    kernel_source: Location | None = None,
    workers: int | None = None,
    report: ReportPaths = None,
) -> Report:
    """Check a checkpoint's files, config, structure and values. Damage is a finding, not an exception.

    `against` adds what was lost or changed since a reference. `runtime`, `gpu` and `tensor_parallel` add
    what a loader needs. `headers_only` reads no values, and of a Hub model downloads only headers and
    configs. A list of paths, or a folder of models, gives one report with each model's in `members`.
    """
    paths, runner = report_paths(report), computing_threads(workers)
    options = CheckOptions(
        runtime=runtime_name(runtime),
        gpu=gpu,
        tensor_parallel=tensor_parallel,
        kernel_source=None if kernel_source is None else local_path(kernel_source),
    )
    audit_one = partial(_audit_one, against, base, options, runner, headers_only, bool(paths))
    if isinstance(path, str | os.PathLike) and models_in(path) is None:
        return save(audit_one(path), paths)
    given = [path] if isinstance(path, str | os.PathLike) else list(path)
    if not given:
        raise WeighbridgeError("the list of checkpoints to audit is empty")
    # What all the audits share is no fault of each checkpoint.
    with Opener(base, headers_only=headers_only, needs_base=False) as opener:
        for shared in filter(None, (against, base)):
            opener.open(shared)
    return save(audit_each(given, audit_one), paths)


def _audit_one(
    against: Location | Checkpoint | None,
    base: Location | Checkpoint | None,
    options: CheckOptions,
    runner: Threads,
    headers_only: bool,
    with_hashes: bool,
    path: Location,
) -> Report:
    hash_with = runner if with_hashes and not headers_only else None
    with Opener(base, headers_only=headers_only, needs_base=False) as opener:
        _collect_seldom(opener)
        reference = None if against is None else opener.open(against)
        if is_sidecar_input(path):
            outcomes = audit_sidecar_input(path, options, reference, headers_only)
            subject = describe(Origin(str(path), local_path(path).absolute()), "sidecar", hash_with)
        else:
            source = opener.source(path, faults=[])
            checkpoint = opener.read(source, reference)
            reference = opener.part_to_compare(reference, checkpoint)
            outcomes = _outcomes(Job(source, checkpoint, reference, options, runner), compare_values=True)
            format_name = None if checkpoint.format == UNKNOWN else checkpoint.format
            subject = describe(source.origin, format_name, hash_with)
        compared = describe(reference.origin, reference.format, hash_with) if reference else None
        opener.confirm_unchanged()
    insist(outcomes, [], options)
    outcomes = as_named(outcomes, reference.origin if reference else None)
    return assemble("audit", outcomes, subject, compared, notes=opener.notes)


def audit_checks(job: Job) -> list[Outcome]:
    """The audit as `verify` and `convert` run it, which compare the values themselves."""
    return _outcomes(job, compare_values=False)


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
