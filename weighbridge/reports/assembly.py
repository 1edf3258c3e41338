"""From the outcomes of checks to a report."""

import os
import platform
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from weighbridge._version import __version__
from weighbridge.execution.runner import Runner, Threads
from weighbridge.ir.checkpoint import Origin
from weighbridge.ir.findings import Finding, fold_findings
from weighbridge.ir.scheme import Fidelity
from weighbridge.reports.model import Check, Report, Subject
from weighbridge.storage.digests import Wait, digest_files

_LIBRARIES = ("numpy", "numba", "torch", "triton", "transformers", "compressed_tensors", "humming")


@dataclass(frozen=True)
class Outcome:
    check: Check
    findings: list[Finding] = field(default_factory=list)
    # From a check that compared the weights with a reference, and passed.
    fidelity: Fidelity | None = None
    # From an audit: the base model that completed the checkpoint.
    base: Origin | None = None


def describe(
    origin: Origin, format_name: str | None, hash_with: Runner | None = None, wait_for: Wait = str
) -> Subject:
    """Files are hashed only if a runner is given. Otherwise the gate can hash them later, in this process."""
    files = digest_files(origin.root, hash_with, wait_for) if hash_with else {}
    subject = Subject(path=origin.label, format=format_name, hub_commit=origin.commit, files=files)
    if not hash_with:
        subject.sight_at(origin.root)
    return subject


def assemble(
    command: Literal["convert", "verify", "audit"],
    outcomes: Sequence[Outcome],
    checkpoint: Subject,
    reference: Subject | None = None,
    fidelity: Fidelity | None = None,
    notes: Iterable[Finding] = (),
) -> Report:
    findings = fold_findings([*notes, *(finding for outcome in outcomes for finding in outcome.findings)])
    checks = [outcome.check for outcome in outcomes]
    statuses = {check.status for check in checks}
    failed = "failed" in statuses or "passed" not in statuses or any(f.severity == "error" for f in findings)
    return Report(
        command=command,
        verdict="fail" if failed else "pass",
        fidelity=fidelity,
        checkpoint=checkpoint,
        reference=reference,
        # A conversion reads its output back without the base that users will give it.
        base=None if command == "convert" else _base(outcomes, bool(checkpoint.files), reference),
        checks=checks,
        findings=findings,
        versions={c.backend: c.engine.version for c in checks if c.backend and c.engine} | _versions(),
    )


def _base(outcomes: Sequence[Outcome], with_hashes: bool, reference: Subject | None) -> Subject | None:
    origin = next((outcome.base for outcome in outcomes if outcome.base), None)
    if origin is None:
        return None
    if reference is not None and reference.path == origin.label:
        return reference
    return describe(origin, None, Threads() if with_hashes else None)


def _versions() -> dict[str, str]:
    """Those libraries that this process has loaded."""
    loaded = {name: getattr(sys.modules.get(name), "__version__", None) for name in _LIBRARIES}
    libraries = {name.replace("_", "-"): str(version) for name, version in loaded.items() if version}
    return {"weighbridge": __version__, "python": platform.python_version(), **libraries}


def as_named(outcomes: Iterable[Outcome], *origins: Origin | None) -> list[Outcome]:
    """With files under the paths that the user gave, and not in a staging folder, a cache or a home."""
    folders = {}
    for origin in filter(None, origins):
        stands_for_folder = origin.root.is_dir() and os.path.isfile(origin.label)
        folders[str(origin.root)] = os.path.dirname(origin.label) if stands_for_folder else origin.label

    def renamed(finding: Finding) -> Finding:
        for root, given in folders.items():
            if finding.file == root:
                return replace(finding, file=given or os.curdir)
            if finding.file and finding.file.startswith(root + os.sep):
                return replace(finding, file=os.path.join(given, finding.file[len(root) + 1 :]))
        return finding

    return [replace(outcome, findings=list(map(renamed, outcome.findings))) for outcome in outcomes]
