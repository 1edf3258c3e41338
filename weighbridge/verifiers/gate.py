"""`gate`: whether a report is good enough to release a checkpoint, and is still about that checkpoint."""

import filecmp
import math
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from weighbridge.execution.runner import Threads
from weighbridge.ir.findings import Finding, fold_findings
from weighbridge.ir.scheme import Fidelity
from weighbridge.reports.files import RENDERERS
from weighbridge.reports.model import Check, Report, Subject
from weighbridge.reports.wording import figure_text
from weighbridge.storage import inventory
from weighbridge.storage.digests import digest_files
from weighbridge.storage.source import open_source
from weighbridge.verifiers.documents import read_policy, read_report
from weighbridge.verifiers.policy import CheckName, Limit, Policy, Waiver

_VERIFY = "Run `weighbridge verify PATH --against REF --report FILE.json` again."


@dataclass(frozen=True)
class GateResult:
    """`findings` say why the gate failed; the warnings among them do not fail it."""

    findings: list[Finding]
    # The waivers that accepted a finding of the report.
    waived: list[Waiver]
    checks: list[CheckName]
    files_compared: int

    @property
    def passed(self) -> bool:
        return all(finding.severity != "error" for finding in self.findings)


def gate(
    report: str | Path | Report, checkpoint: str | Path, *, policy: str | Path | Policy | None = None
) -> GateResult:
    """Hold a report against a policy, and its hashes against the files of `checkpoint` as they are now.

    Without a policy it takes a passed audit, and every weight `rounded` or better against a reference.
    """
    if not isinstance(policy, Policy):
        policy = Policy() if policy is None else read_policy(Path(policy).expanduser())
    saved_as = None
    if not isinstance(report, Report):
        saved_as = Path(report).expanduser()
        report = read_report(saved_as)
    root = Path(checkpoint).expanduser()
    is_sidecar = report.checkpoint.format == "sidecar" and root.is_file()
    if not (str(checkpoint) and root.is_dir()) and not is_sidecar:
        root = open_source(checkpoint, faults=[]).origin.root
    now = digest_files(root, Threads())
    findings = [
        *_judge_results(report, policy),
        *_judge_files(report.checkpoint, now, policy, root, saved_as),
    ]
    for name in policy.demanded_checks:
        findings += _judge_check(name, report, policy)
    codes = {finding.code for finding in report.findings}
    for waiver in policy.waivers:
        if waiver.code not in codes:
            message = "the policy waives a code that the report does not have"
            findings.append(
                Finding("waiver-unused", "warning", message, tensor=waiver.code, fix="Remove the waiver.")
            )
    waived = [waiver for waiver in policy.waivers if waiver.code in codes]
    return GateResult(fold_findings(findings), waived, policy.demanded_checks, len(now))


def _judge_results(report: Report, policy: Policy) -> Iterator[Finding]:
    """Whatever failed counts, required or not."""
    waived = {waiver.code for waiver in policy.waivers}
    grave = ("error", "warning") if policy.fail_on_warnings else ("error",)
    for finding in report.findings:
        if finding.severity in grave and finding.code not in waived:
            message = f"the report has the {finding.severity} {finding.code}: {finding.message}"
            fix = finding.fix or "Mend it, or waive its code in the policy."
            yield Finding(
                "finding-not-waived",
                "error",
                message,
                finding.file,
                finding.tensor,
                fix=fix,
                count=finding.count,
            )
    errors = {finding.code for finding in report.findings if finding.severity == "error"}
    failed = [check for check in report.checks if check.status == "failed" or _failed_layers(check)]
    for check in failed:
        # Audits fail only through their findings. No waiver makes up for a failed measurement.
        if not (check.name.startswith(("audit", "sidecar-")) and errors and errors <= waived):
            yield Finding("check-failed", "error", f"the {check.name} check failed", found=check.summary)
    if not report.passed and not failed and not errors:
        yield Finding("check-failed", "error", "the report's verdict is fail", fix=_VERIFY)


def _failed_layers(check: Check) -> bool:
    return any(layer.status == "failed" for layer in check.layers)


def _judge_check(name: CheckName, report: Report, policy: Policy) -> Iterator[Finding]:
    ran = [check for check in report.checks if check.name == name and check.status != "skipped"]
    if name == "weights":
        yield from _judge_reference(report)
    if not ran:
        reason = check.summary if (check := report.check(name)) else "it is not in the report"
        yield Finding(
            "check-missing", "error", f"the required {name} check did not run", found=reason, fix=_VERIFY
        )
        return
    if backend := policy.backends.get(name):
        backends = [check.backend or "none" for check in ran]
        if backend.lower() not in map(str.lower, backends):
            message = f"the {name} check ran on another backend"
            yield Finding(
                "backend-wrong", "error", message, None, None, backend, ", ".join(backends), _VERIFY
            )
    for check in ran:
        yield from _judge_coverage(check, policy.min_coverage.get(name, 1.0))
        yield from _judge_figures(check, policy.limits.get(name, {}))
        if name == "weights" and check.status == "passed":
            yield from _judge_fidelity(report, check, Fidelity(policy.min_fidelity))


def _judge_reference(report: Report) -> Iterator[Finding]:
    ours, theirs = report.checkpoint, report.reference
    fix = "Verify it against the checkpoint that it was made from."
    # A source that was streamed from the Hub has no hashes, and is never its own conversion.
    if theirs is None or (ours.files and not theirs.files and report.command != "convert"):
        yield Finding("reference-missing", "error", "the report has no reference with hashed files", fix=fix)
    # A conversion may write the very bytes that it read, and still be a new checkpoint.
    elif ours.files and (
        ours.files == theirs.files or (report.command != "convert" and _model(ours) == _model(theirs))
    ):
        message = "the reference is the checkpoint itself, which proves nothing"
        yield Finding("reference-is-checkpoint", "error", message, found=theirs.path, fix=fix)


def _model(subject: Subject) -> list[str]:
    """The digests that make a model what it is, whatever its files are called."""
    digests = [digest for name, digest in subject.files.items() if _is_model_file(name)]
    return sorted(digests or subject.files.values())


def _is_model_file(name: str) -> bool:
    return (
        name.lower().endswith((".safetensors", *inventory.TORCH_SUFFIXES)) or name.lower() == inventory.CONFIG
    )


def _judge_fidelity(report: Report, check: Check, least: Fidelity) -> Iterator[Finding]:
    layers = (layer.fidelity for layer in check.layers if layer.fidelity)
    fidelity = report.fidelity and Fidelity.worst(report.fidelity, *layers)
    if fidelity is None or fidelity.rank > least.rank:
        message = "the weights are less faithful to the reference than the policy demands"
        fix = 'If new codes are intended, set min_fidelity = "lossy" in a policy, with limits on the error.'
        yield Finding(
            "fidelity-too-low",
            "error",
            message,
            None,
            None,
            f"{least} or better",
            str(fidelity or "none"),
            fix,
        )


def _judge_coverage(check: Check, least: float) -> Iterator[Finding]:
    judged = len({layer.module for layer in check.layers if layer.status != "skipped"})
    total = max(check.layers_total, judged)
    if (total and judged / total < least) or (
        check.name == "weights" and not (judged and check.layers_total)
    ):
        message = f"the {check.name} check judged too few layers"
        fix = "Run it without --layers, or lower min_coverage in a policy."
        yield Finding(
            "coverage-too-low",
            "error",
            message,
            None,
            None,
            f"{100 * least:g}%",
            f"{judged:,} of {total:,}",
            fix,
        )


def _judge_figures(check: Check, limits: dict[str, Limit]) -> Iterator[Finding]:
    layers = [(layer.module, layer.figures) for layer in check.layers if layer.status != "skipped"]
    for name in dict.fromkeys(
        [*limits, *check.figures, *(name for _, figures in layers for name in figures)]
    ):
        limit = limits.get(name)
        by_layer = any(name in figures for _, figures in layers)
        values: list[tuple[str | None, float | None]] = [
            (module, figures.get(name))
            for module, figures in layers
            if name in figures or (limit and by_layer)
        ]
        if name in check.figures or not by_layer:
            values.append((None, check.figures.get(name)))
        for module, value in values:
            if value is None or not math.isfinite(value):
                message = f"the figure {name} of the {check.name} check is missing or not finite"
                known = f"The check has: {', '.join(check.figures) or 'no figures'}."
                yield Finding("figure-missing", "error", message, tensor=module, fix=known)
            elif limit and (bound := _broken_bound(limit, value)):
                message = f"the figure {name} of the {check.name} check is past its limit"
                yield Finding("figure-past-limit", "error", message, None, module, bound, figure_text(value))


def _broken_bound(limit: Limit, value: float) -> str | None:
    if limit.max is not None and value > limit.max:
        return f"at most {limit.max:g}"
    return f"at least {limit.min:g}" if limit.min is not None and value < limit.min else None


def _judge_files(
    then: Subject, now: dict[str, str], policy: Policy, root: Path, saved_as: Path | None
) -> Iterator[Finding]:
    if not then.files:
        message = "the report has no file hashes, so it cannot be tied to this checkpoint"
        yield Finding(
            "hashes-missing", "error", message, fix="Write it with --report, without --headers-only."
        )
        return
    reports = _report_files(root, saved_as)
    fix = "Verify the checkpoint again, or list the file under editable_files in a policy."
    for name in sorted(then.files.keys() | now.keys()):
        is_editable = name in reports or any(fnmatchcase(name, pattern) for pattern in policy.editable_files)
        if then.files.get(name) == now.get(name) or (is_editable and not _is_model_file(name)):
            continue
        advice = _VERIFY if _is_model_file(name) else fix
        if name not in now:
            yield Finding("file-removed", "error", "the file was removed after the report", name, fix=advice)
        elif name not in then.files:
            yield Finding("file-added", "error", "the file was added after the report", name, fix=advice)
        else:
            expected, found = (f"SHA-256 {side[name][:16]}" for side in (then.files, now))
            yield Finding(
                "file-changed",
                "error",
                "the file was changed after the report",
                name,
                None,
                expected,
                found,
                advice,
            )


def _report_files(root: Path, saved_as: Path | None) -> set[str]:
    """The report and its other renderings, where they lie in the checkpoint or were copied to its top."""
    if saved_as is None or root.is_file():
        return set()
    path, root = saved_as.parent.resolve() / saved_as.name, root.resolve()
    if not path.is_relative_to(root):
        copy = root / path.name
        if not (copy.is_file() and filecmp.cmp(copy, path, shallow=False)):
            return set()
        path = copy
    renderings = (path.with_suffix(suffix) for suffix in RENDERERS if suffix != ".json")
    return {file.relative_to(root).as_posix() for file in (path, *renderings)}
