"""Whether the files of a checkpoint, and of its base model, are still those that a report describes."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import PurePosixPath

from weighbridge.ir.findings import Finding
from weighbridge.reports.files import RENDERERS
from weighbridge.reports.model import Subject
from weighbridge.storage import inventory
from weighbridge.verifiers.gate.policy import Policy
from weighbridge.verifiers.gate.releases import FoundReport, Release
from weighbridge.verifiers.gate.unsaved import UNKNOWN_DIGEST

VERIFY_AGAIN = "Run `weighbridge verify PATH --against REF --report FILE.json` again."

# The Hub adds it to every repository, and rewrites it as large files arrive.
_ADDED_BY_THE_HUB = ".gitattributes"


@dataclass(frozen=True)
class FileJudge:
    found: FoundReport
    policy: Policy

    def judge(self, then: Subject, release: Release, place: str = "") -> Iterator[Finding]:
        """Findings name a file after `place`."""
        if not then.files:
            message = "the report has no file hashes, so it cannot be tied to this checkpoint"
            fix = "Write it with --report, without --dry-run or --headers-only."
            yield Finding("hashes-missing", "error", message, fix=fix)
            return
        now, reports = release.digests, self._report_files(release)
        # The checks leave some of a repository's files on the Hub. Its commit pins those.
        is_same_commit = then.hub_commit is not None and then.hub_commit == release.commit
        for name in sorted({*then.files, *release.names, *now}):
            before, after = then.files.get(name), now.get(name)
            if after is not None and before == after:
                continue
            if is_same_commit and before is None and inventory.reason_to_leave_out(name):
                continue
            if inventory.decides_the_weights(name):
                yield _difference(place, name, before, after, release, VERIFY_AGAIN)
            elif not inventory.is_loaded(name) and (name in reports or self._is_no_part(name, after)):
                continue
            elif not any(fnmatchcase(name, pattern) for pattern in self.policy.editable_files):
                fix = "Verify the checkpoint again, or list the file under editable_files in a policy."
                yield _difference(place, name, before, after, release, fix)
            elif inventory.is_loaded(name):
                message = "loaders read this file, and editable_files lets it differ from the report"
                yield Finding("file-unchecked", "warning", message, place + name)

    def _is_no_part(self, name: str, digest: str | None) -> bool:
        """Whether a file is a signature, the Hub's own, or the report itself under any name."""
        if inventory.is_signature(name) or name == _ADDED_BY_THE_HUB:
            return True
        report, render = self.found.report, RENDERERS.get(PurePosixPath(name).suffix.lower())
        if render is None or (name.lower().endswith(".json") and name in report.checkpoint.files):
            return False
        return hashlib.sha256(render(report).encode()).hexdigest() == digest

    def _report_files(self, release: Release) -> set[str]:
        """The saved report, wherever in the checkpoint it was put, and the renderings named like it."""
        copies = [
            PurePosixPath(name)
            for name, digest in release.digests.items()
            if digest == self.found.digest and PurePosixPath(name).name == self.found.name
        ]
        renderings = [
            path.with_suffix(suffix) for path in copies for suffix in RENDERERS if suffix != ".json"
        ]
        return set(map(str, copies + renderings))


def unread_weights(subject: Subject) -> Iterator[Finding]:
    """A hash shows that a file is unchanged, and not that any check looked into it."""
    copies = [name for name in subject.files if inventory.is_duplicate_weights(name)]
    if any(inventory.is_weight_file(name) and "/" not in name for name in subject.files.keys() - copies):
        message = "this file holds weights for another runtime, and no check has read it"
        fix = "Remove it, or verify it on its own."
        yield from (Finding("file-unchecked", "warning", message, name, fix=fix) for name in copies)


def _difference(
    place: str, name: str, before: str | None, after: str | None, release: Release, fix: str
) -> Finding:
    file = place + name
    if after is None and name in release.names:
        if release.root is None:
            message = "the Hub lists no SHA-256 for this file, and it is too large to fetch"
            return Finding(
                "file-unhashable", "error", message, file, fix="Download the model, and gate its folder."
            )
        message = "this is a link to nothing or a special file, so no hash covers it"
        return Finding("file-unhashable", "error", message, file, fix="Remove it, or mend the link.")
    if after is None:
        return Finding("file-removed", "error", "the file was removed after the report", file, fix=fix)
    if before is None:
        return Finding("file-added", "error", "the file was added after the report", file, fix=fix)
    message = "the file was changed after the report"
    if before == UNKNOWN_DIGEST:
        return Finding("file-changed", "error", f"{message}, or written again", file, fix=fix)
    expected, found = f"SHA-256 {before[:16]}", f"SHA-256 {after[:16]}"
    return Finding("file-changed", "error", message, file, None, expected, found, fix)
