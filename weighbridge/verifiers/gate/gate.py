"""`gate`: whether a report is good enough to release a checkpoint, and is still about that checkpoint."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from weighbridge.execution.runner import Threads
from weighbridge.formats.opening import Opener
from weighbridge.ir.findings import Finding, fold_findings
from weighbridge.ir.scheme import Fidelity
from weighbridge.reports.model import Check, Report, Subject
from weighbridge.reports.wording import figure_text
from weighbridge.storage import inventory
from weighbridge.storage.digests import digest_files
from weighbridge.verifiers.audit.structure import STRUCTURE_CODES
from weighbridge.verifiers.gate.documents import read_policy, read_report
from weighbridge.verifiers.gate.file_hashes import VERIFY_AGAIN, FileJudge
from weighbridge.verifiers.gate.policy import CheckName, Limit, Policy, Waiver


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
    report: str | Path | Report,
    checkpoint: str | Path,
    *,
    policy: str | Path | Policy | None = None,
    base: str | Path | None = None,
) -> GateResult:
    """Hold a report against a policy, and its hashes against the files of `checkpoint` as they are now.

    Without a policy it takes a passed audit, and every weight `rounded` or better against a reference.
    `base` is where the base model of a state dict or a package is now, if not where the report says.
    """
    if not isinstance(policy, Policy):
        policy = Policy() if policy is None else read_policy(policy)
    saved_as = None
    if not isinstance(report, Report):
        saved_as = Path(report).expanduser()
        report = read_report(saved_as)
    opener = Opener()
    root = _root_of(opener, checkpoint, report.checkpoint)
    now, files = digest_files(root, Threads()), FileJudge(report, saved_as, policy)
    findings = [
        *_judge_results(report, policy),
        *files.judge(report.checkpoint, now, root),
        *_judge_base(opener, files, base, root),
        *(replace(note, severity="error") if policy.fail_on_warnings else note for note in opener.notes),
        *(note for note in report.findings if note.code == "hub-unreachable" and note.found),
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


def _root_of(opener: Opener, location: str | Path, subject: Subject) -> Path:
    path = Path(location).expanduser()
    if (str(location) and path.is_dir()) or (subject.format == "sidecar" and path.is_file()):
        return path
    return opener.source(location, faults=[]).origin.root


def _judge_base(
    opener: Opener, files: FileJudge, given: str | Path | None, checkpoint: Path
) -> Iterator[Finding]:
    then = files.report.base
    if then is None:
        message = "the report has no base model, so nothing shows which one fits this checkpoint"
        fix = "Run `weighbridge verify PATH --against REF --base MODEL --report FILE.json`."
        if given is not None:
            yield Finding("base-unchecked", "error", message, fix=fix)
        elif checkpoint.is_file() and checkpoint.suffix.lower() in inventory.TORCH_SUFFIXES:
            yield Finding("base-unchecked", "warning", message, fix=fix)
    elif given is None and not then.hub_commit and not Path(then.path).expanduser().exists():
        message = "the base model is no longer where the report says"
        yield Finding("base-unchecked", "error", message, expected=then.path, fix="Name it with --base.")
    elif then.files:
        location = then.path if given is None else given
        root = _root_of(opener, location, then)
        yield from files.judge(then, digest_files(root, Threads()), root, f"{str(location).rstrip('/')}/")


def _judge_results(report: Report, policy: Policy) -> Iterator[Finding]:
    """Whatever failed counts, required or not."""
    waived = {waiver.code for waiver in policy.waivers}
    grave = ("error", "warning") if policy.fail_on_warnings else ("error",)
    for finding in report.findings:
        if finding.code in waived:
            continue
        if finding.severity in grave:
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
        elif report.command == "convert" and finding.code in STRUCTURE_CODES:
            message = f"the model may not fit its config, which `convert` only warns of: {finding.code}"
            fix = "Gate on a report of `weighbridge verify`, which says whether it is an error."
            yield Finding("structure-unproven", "error", message, None, finding.tensor, fix=fix)
    errors = {finding.code for finding in report.findings if finding.severity == "error"}
    failed = [check for check in report.checks if check.status == "failed" or _failed_layers(check)]
    for check in failed:
        # Audits fail only through their findings. No waiver makes up for a failed measurement.
        if not (check.name.startswith(("audit", "sidecar-")) and errors and errors <= waived):
            yield Finding("check-failed", "error", f"the {check.name} check failed", found=check.summary)
    if not report.passed and not failed and not errors:
        yield Finding("check-failed", "error", "the report's verdict is fail", fix=VERIFY_AGAIN)


def _failed_layers(check: Check) -> bool:
    return any(layer.status == "failed" for layer in check.layers)


def _judge_check(name: CheckName, report: Report, policy: Policy) -> Iterator[Finding]:
    ran = [check for check in report.checks if check.name == name and check.status != "skipped"]
    if name == "weights":
        yield from _judge_reference(report)
    if not ran:
        reason = check.summary if (check := report.check(name)) else "it is not in the report"
        yield Finding(
            "check-missing", "error", f"the required {name} check did not run", found=reason, fix=VERIFY_AGAIN
        )
        return
    if backend := policy.backends.get(name):
        backends = [check.backend or "none" for check in ran]
        if backend.lower() not in map(str.lower, backends):
            message = f"the {name} check ran on another backend"
            yield Finding(
                "backend-wrong", "error", message, None, None, backend, ", ".join(backends), VERIFY_AGAIN
            )
    for check in ran:
        yield from _judge_coverage(report, check, policy.min_coverage.get(name, 1.0))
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
    digests = [digest for name, digest in subject.files.items() if inventory.is_model_file(name)]
    return sorted(digests or subject.files.values())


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


def _judge_coverage(report: Report, check: Check, least: float) -> Iterator[Finding]:
    judged = len({layer.module for layer in check.layers if layer.status != "skipped"})
    total = max(check.layers_total, judged)
    is_short, found = bool(total) and judged / total < least, f"{judged:,} of {total:,}"
    if check.name == "weights" and not is_short:
        left_out = sum(finding.count for finding in report.findings if finding.code == "tensor-unselected")
        if left_out and (least == 1 or not total):
            is_short, found = True, f"all but {left_out:,} tensors"
        else:  # two dense models that are equal have tensors, and no layers
            is_short = not (judged and check.layers_total) and not check.figures.get("other_tensors")
    if is_short:
        message = f"the {check.name} check judged too few layers"
        fix = "Run it without --layers, or lower min_coverage in a policy."
        yield Finding("coverage-too-low", "error", message, None, None, f"{100 * least:g}%", found, fix)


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
