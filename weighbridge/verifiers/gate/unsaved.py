"""Hashes for a report that was never saved, and so has only the stamps of its files."""

from weighbridge.execution.runner import Threads
from weighbridge.reports.model import Report, Subject
from weighbridge.storage.digests import digest_file
from weighbridge.storage.sightings import mark_of
from weighbridge.verifiers.gate.releases import Release

# In place of the digest of a file that is no longer as the checks saw it.
UNKNOWN_DIGEST = ""


def with_hashes(report: Report, release: Release | None = None) -> Report:
    """The report as if it had been saved. `release` is where its checkpoint is now."""
    # An audit of headers alone has not seen the bytes that a hash would vouch for.
    if report.checkpoint.files or report.check("values") is not None:
        return report
    reference = report.reference and _hashed(report.reference)
    if reference is not None and UNKNOWN_DIGEST in reference.files.values():
        reference = report.reference
    update = {
        "checkpoint": _hashed(report.checkpoint, release),
        "reference": reference,
        "base": report.base and _hashed(report.base),
    }
    return report.model_copy(update=update)


def _hashed(subject: Subject, release: Release | None = None) -> Subject:
    seen = subject.sighting
    root, known = (release.root, release.digests) if release else (None, {})

    def digest(name: str) -> str:
        path, mark = seen.files[name]
        if root is not None and name in known and mark_of(root / name if root.is_dir() else root) == mark:
            return known[name]
        if mark_of(path) == mark and (found := digest_file(path)) and mark_of(path) == mark:
            return found
        return UNKNOWN_DIGEST

    names = list(seen.files)
    return subject.model_copy(update={"files": dict(zip(names, Threads().map(digest, names), strict=True))})
