"""`gate`: whether a report is good enough to release a checkpoint, and is still about that checkpoint."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from weighbridge.formats.opening import Opener
from weighbridge.ir.findings import Finding, WeighbridgeError, fold_findings
from weighbridge.reports.commands import WITHOUT_MODEL_CHECK, gating_command, measuring_advice
from weighbridge.reports.model import Report
from weighbridge.storage import inventory
from weighbridge.storage.paths import local_path
from weighbridge.verifiers.gate.baseline import Comparison, Move, compare_with_baseline
from weighbridge.verifiers.gate.documents import GivenPolicy, read_policy
from weighbridge.verifiers.gate.file_hashes import FileJudge, unread_weights
from weighbridge.verifiers.gate.policy import CheckName, Waiver
from weighbridge.verifiers.gate.releases import FoundReport, Release, find_report, open_release
from weighbridge.verifiers.gate.results import doubts_about_quality, judge_report
from weighbridge.verifiers.gate.unsaved import with_hashes


@dataclass(frozen=True)
class GateResult:
    """`findings` say why the gate failed; the warnings among them do not fail it."""

    findings: list[Finding]
    # The waivers that accepted a finding of the report.
    waived: list[Waiver]
    checks: list[CheckName]
    files_compared: int
    # What moved since the baseline.
    moves: list[Move] = field(default_factory=list)
    # Where the gate found the report, if it had to look for it.
    report_found: str | None = None
    # The commit whose files were compared, for a model on the Hub.
    hub_commit: str | None = None

    @property
    def passed(self) -> bool:
        return all(finding.severity != "error" for finding in self.findings)


def gate(
    report: str | Path | Report,
    checkpoint: str | Path | None = None,
    *,
    policy: GivenPolicy = None,
    base: str | Path | None = None,
    baseline: str | Path | Report | None = None,
) -> GateResult:
    """Hold a report against a policy, and its hashes against the files of `checkpoint` as they are now.

    `report` may be a folder or a Hub id with a report inside, and is then the checkpoint too.
    `policy` is a file, a dict or "quantized". Without one it takes a passed audit, and every weight `rounded`
    or better against a reference. `baseline` is the last release's report, and a worse release fails.
    `base` is where the base model of a state dict or a package is now, if not where the report says.
    """
    demands, opener = read_policy(policy), Opener()
    found = _of_one_checkpoint(find_report(opener, report))
    last = None if baseline is None else with_hashes(_of_one_checkpoint(find_report(opener, baseline)).report)
    release = _release(opener, found, checkpoint)
    judged = with_hashes(found.report, release)
    files = FileJudge(found, demands)
    comparison = Comparison() if last is None else compare_with_baseline(judged, last)
    notes = [*doubts_about_quality(judged, demands), *comparison.findings]
    findings = [
        *judge_report(judged, demands, _if_lossy(found, release, checkpoint)),
        *files.judge(judged.checkpoint, release),
        *unread_weights(judged.checkpoint),
        *_judge_base(opener, files, judged, base),
        *(
            replace(note, severity="error") if demands.fail_on_warnings else note
            for note in notes + opener.notes
        ),
        *(note for note in judged.findings if note.code == "hub-unreachable" and note.found),
    ]
    codes = {finding.code for finding in judged.findings}
    return GateResult(
        fold_findings(findings),
        [waiver for waiver in demands.waivers if waiver.code in codes],
        demands.demanded_checks,
        len(release.digests),
        comparison.moves,
        found.location if found.release else None,
        release.commit,
    )


def _of_one_checkpoint(found: FoundReport) -> FoundReport:
    if found.report.members:
        raise WeighbridgeError(
            f"{found.location or 'report'}: this is an audit of several checkpoints. "
            "The gate needs a report of one."
        )
    return found


def _release(opener: Opener, found: FoundReport, checkpoint: str | Path | None) -> Release:
    subject = found.report.checkpoint
    if checkpoint is not None:
        return open_release(opener, checkpoint, subject.format == "sidecar")
    if found.release is not None:
        return found.release
    if found.location is None:
        return open_release(opener, subject.path, subject.format == "sidecar")
    raise WeighbridgeError(
        f"{found.location}: name the checkpoint that this report is about with --checkpoint, "
        "or give the folder that holds both."
    )


def _if_lossy(found: FoundReport, release: Release, checkpoint: str | Path | None) -> str:
    report = found.report
    if report.reference is None:
        return "Verify it against its original with --checks audit,weights,model, and use --policy quantized."
    if (model := report.check("model")) and model.status != "skipped":
        if found.location is None:
            return 'If new codes are intended, pass policy="quantized".'
        given = found.release.label if found.release else found.location
        return f"If new codes are intended, run `{gating_command(given, checkpoint)}`."
    # A release should hold one report, so the new one takes the place of one that is inside.
    path = None if found.location is None or release.root is None else Path(found.location)
    is_inside = path and release.root and path.resolve().is_relative_to(release.root.resolve())
    here = report.checkpoint.model_copy(update={"path": release.label, "hub_commit": release.commit})
    advice = measuring_advice(report.model_copy(update={"checkpoint": here}), path if is_inside else None)
    if any(finding.code == "check-not-run" for finding in report.findings):
        advice += f" {WITHOUT_MODEL_CHECK}"
    return f"New codes need their quality measured. {advice}"


def _judge_base(
    opener: Opener, files: FileJudge, report: Report, given: str | Path | None
) -> Iterator[Finding]:
    then = report.base
    if then is None:
        message = "the report has no base model, so nothing shows which one fits this checkpoint"
        fix = "Run `weighbridge verify PATH --against REF --base MODEL --report FILE.json`."
        if given is not None:
            yield Finding("base-unchecked", "error", message, fix=fix)
        elif len(names := list(report.checkpoint.files)) == 1 and names[0].lower().endswith(
            inventory.TORCH_SUFFIXES
        ):
            yield Finding("base-unchecked", "warning", message, fix=fix)
    elif given is None and not then.hub_commit and not local_path(then.path).exists():
        message = "the base model is no longer where the report says"
        yield Finding("base-unchecked", "error", message, expected=then.path, fix="Name it with --base.")
    elif then.files:
        location = then.path if given is None else given
        yield from files.judge(then, open_release(opener, location), f"{str(location).rstrip('/')}/")
