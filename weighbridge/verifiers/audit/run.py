"""Running the audit."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from weighbridge.ir.checkpoint import Checkpoint
from weighbridge.ir.findings import Finding
from weighbridge.ir.tensor import Tensor
from weighbridge.reports.model import Check
from weighbridge.storage.source import Source
from weighbridge.verifiers.audit.against import check_against
from weighbridge.verifiers.audit.files import check_files
from weighbridge.verifiers.audit.fused import check_fused_scales, check_fused_schemes
from weighbridge.verifiers.audit.loaders import judge_note, runtime_name
from weighbridge.verifiers.audit.structure import check_names, check_structure
from weighbridge.verifiers.audit.values import scan_values
from weighbridge.verifiers.job import Job, Outcome, skipped


def audit_checks(job: Job) -> list[Outcome]:
    findings = list(_findings(job))
    failed = any(f.severity == "error" for f in findings)
    return [
        Outcome(Check(name="audit", status="failed" if failed else "passed", summary="audited"), findings)
    ]


def _findings(job: Job) -> Iterator[Finding]:
    source, checkpoint, runtime = job.source, job.checkpoint, runtime_name(job.options.runtime)
    yield from source.faults or ()
    yield from (judge_note(note, runtime) for note in checkpoint.notes)
    yield from check_files(source, runtime)
    yield from check_names(source.tensors)
    yield from check_structure(checkpoint, (), not source.faults, runtime)
    yield from check_fused_schemes(checkpoint, runtime)
    if job.reference is not None:
        yield from check_against(checkpoint, job.reference, set(), job.options.allow_lossy)
    scan = scan_values(checkpoint, {}, job.runner)
    yield from scan.findings
    yield from check_fused_scales(checkpoint, scan.global_scales, runtime)
