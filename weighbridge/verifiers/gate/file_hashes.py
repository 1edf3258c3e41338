"""Whether the files of a checkpoint, and of its base model, are still those that a report describes."""

import filecmp
import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from weighbridge.ir.findings import Finding
from weighbridge.reports.files import RENDERERS
from weighbridge.reports.model import Report, Subject
from weighbridge.storage import inventory
from weighbridge.verifiers.gate.policy import Policy

VERIFY_AGAIN = "Run `weighbridge verify PATH --against REF --report FILE.json` again."


@dataclass(frozen=True)
class FileJudge:
    report: Report
    saved_as: Path | None
    policy: Policy

    def judge(self, then: Subject, now: dict[str, str], root: Path, place: str = "") -> Iterator[Finding]:
        """`now` holds the digests of the files at `root`. Findings name a file after `place`."""
        if not then.files:
            message = "the report has no file hashes, so it cannot be tied to this checkpoint"
            fix = "Write it with --report, without --dry-run or --headers-only."
            yield Finding("hashes-missing", "error", message, fix=fix)
            return
        listed = inventory.list_files(root) if root.is_dir() else []
        reports = self._report_files(root)
        for name in sorted({*then.files, *now, *listed}):
            before, after, file = then.files.get(name), now.get(name), place + name
            if after is not None and before == after:
                continue
            fix = VERIFY_AGAIN
            if not inventory.decides_the_weights(name):
                if name in reports or self._is_editable(name) or self._is_rendering(name, after):
                    continue
                fix = "Verify the checkpoint again, or list the file under editable_files in a policy."
            if before is None and after is None:
                message = "this is a link to nothing or a special file, so no hash covers it"
                yield Finding("file-unhashable", "error", message, file, fix="Remove it, or mend the link.")
            elif after is None:
                yield Finding("file-removed", "error", "the file was removed after the report", file, fix=fix)
            elif before is None:
                yield Finding("file-added", "error", "the file was added after the report", file, fix=fix)
            else:
                message = "the file was changed after the report"
                expected, found = f"SHA-256 {before[:16]}", f"SHA-256 {after[:16]}"
                yield Finding("file-changed", "error", message, file, None, expected, found, fix)

    def _is_editable(self, name: str) -> bool:
        return any(fnmatchcase(name, pattern) for pattern in self.policy.editable_files)

    def _is_rendering(self, name: str, digest: str | None) -> bool:
        """Whether a new file is the report itself, under any name."""
        render = RENDERERS.get(Path(name).suffix.lower())
        if render is None or (name.lower().endswith(".json") and name in self.report.checkpoint.files):
            return False
        return hashlib.sha256(render(self.report).encode()).hexdigest() == digest

    def _report_files(self, root: Path) -> set[str]:
        """The report and the renderings named like it, in the checkpoint or copied to its top."""
        if self.saved_as is None or root.is_file():
            return set()
        path, root = self.saved_as.parent.resolve() / self.saved_as.name, root.resolve()
        if not path.is_relative_to(root):
            copy = root / path.name
            if not (copy.is_file() and filecmp.cmp(copy, path, shallow=False)):
                return set()
            path = copy
        renderings = (path.with_suffix(suffix) for suffix in RENDERERS if suffix != ".json")
        return {file.relative_to(root).as_posix() for file in (path, *renderings)}
