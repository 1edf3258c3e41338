"""From the outcomes of checks to a report, and to its files."""

import platform
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from weighbridge._version import __version__
from weighbridge.execution.runner import Runner, Threads
from weighbridge.ir.checkpoint import Origin
from weighbridge.ir.findings import Finding, WeighbridgeError, fold_findings
from weighbridge.ir.scheme import Fidelity
from weighbridge.reports.files import check_report_path, write_report
from weighbridge.reports.model import Report, Subject
from weighbridge.storage import inventory
from weighbridge.storage.digests import digest_file, digest_files
from weighbridge.verifiers.audit.files import is_read_by_loaders
from weighbridge.verifiers.gate.file_hashes import is_model_file
from weighbridge.verifiers.job import Outcome

ReportPaths = str | Path | Sequence[str | Path] | None

_LIBRARIES = ("numpy", "numba", "torch", "triton", "transformers", "compressed_tensors", "humming")


@dataclass(frozen=True)
class Audited(Outcome):
    """The outcome of an audit, and the base model that completed the checkpoint."""

    base: Origin | None = None


class Watch:
    """Files are hashed after the checks, so the hashes vouch for them only if nothing changed in between."""

    def __init__(self, origins: Iterable[Origin]) -> None:
        self._stamps = {origin.root: _stamps(origin.root) for origin in origins}

    def confirm(self) -> None:
        for root, before in self._stamps.items():
            if changed := sorted(str(path) for path, _ in before ^ _stamps(root)):
                raise WeighbridgeError(
                    f"{changed[0]} changed while it was being checked. Run again once nothing writes to it."
                )


def _stamps(root: Path) -> set[tuple[Path, tuple[int, int]]]:
    """Logs and the like may grow beside the files that make the model."""
    names = inventory.list_files(root) if root.is_dir() else []
    paths = [root / name for name in names if is_model_file(name) or is_read_by_loaders(name)] or [root]
    stats = ((path, path.stat()) for path in paths if path.is_file())
    return {(path, (stat.st_size, stat.st_mtime_ns)) for path, stat in stats}


def report_paths(given: ReportPaths) -> list[Path]:
    """Checked before the work starts, so that a mistyped name does not waste it."""
    names = [] if given is None else [given] if isinstance(given, str | Path) else given
    paths = [Path(name).expanduser() for name in names]
    for path in paths:
        check_report_path(path)
        if is_model_file(path.name) or is_read_by_loaders(path.name) or path.name.endswith(".index.json"):
            raise WeighbridgeError(
                f"{path}: this is the name of a model's own file. Give the report another."
            )
    return paths


def describe(origin: Origin, format_name: str | None, hash_with: Runner | None = None) -> Subject:
    """Files are hashed only if a runner is given."""
    files = digests(origin.root, hash_with) if hash_with else {}
    return Subject(path=origin.label, format=format_name, hub_commit=origin.commit, files=files)


def digests(root: Path, runner: Runner) -> dict[str, str]:
    """A lone safetensors file is decoded by the config beside it, so that counts too."""
    files, config = digest_files(root, runner), root.parent / inventory.CONFIG
    if root.suffix.lower() == ".safetensors" and root.is_file() and config.is_file():
        files[inventory.CONFIG] = digest_file(config)
    return files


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
        versions=_versions(),
    )


def _base(outcomes: Sequence[Outcome], with_hashes: bool, reference: Subject | None) -> Subject | None:
    origin = next((outcome.base for outcome in outcomes if isinstance(outcome, Audited)), None)
    if origin is None:
        return None
    if reference is not None and reference.path == origin.label:
        return reference
    return describe(origin, None, Threads() if with_hashes else None)


def save(report: Report, paths: Iterable[Path]) -> Report:
    for path in paths:
        write_report(report, path)
    return report


def _versions() -> dict[str, str]:
    """Those libraries that this process has loaded."""
    loaded = {name: getattr(sys.modules.get(name), "__version__", None) for name in _LIBRARIES}
    libraries = {name.replace("_", "-"): str(version) for name, version in loaded.items() if version}
    return {"weighbridge": __version__, "python": platform.python_version(), **libraries}
