"""Several checkpoints in one audit: finding them in a folder, and one report for all."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from weighbridge.formats.registry import Location
from weighbridge.ir.findings import CheckpointError, Finding, WeighbridgeError
from weighbridge.reports.assembly import assemble
from weighbridge.reports.model import Check, Report, Subject
from weighbridge.storage import inventory
from weighbridge.verifiers.job import Outcome
from weighbridge.verifiers.sidecars import is_sidecar_input

# A folder with one of these is one model, however much else it has lost.
_OWN_FILES = (inventory.PROVENANCE, inventory.TORCH_SINGLE_FILE)
_SINGLE_FILES = (".gguf", ".pt", ".pth")


def models_in(location: Location) -> list[Path] | None:
    """The checkpoints below a folder that is not one itself. Subfolders with none are among them."""
    folder = Path(os.path.expanduser(location))
    found = list(_search(folder, frozenset())) if str(location).strip() and os.path.isdir(folder) else []
    # A folder with one GGUF or .pt file stands for that file.
    if found in ([], [folder]) or (len(found) == 1 and found[0].parent == folder and found[0].is_file()):
        return None
    empty = [
        path
        for path in _entries(folder)
        if path.is_dir() and not any(each.is_relative_to(path) for each in found)
    ]
    return sorted([*found, *empty])


def _search(folder: Path, above: frozenset[Path]) -> Iterator[Path]:
    if folder.resolve() in above:
        return
    try:
        entries = _entries(folder)
        is_model = _are_one_model(entries) or is_sidecar_input(folder)
    except (OSError, WeighbridgeError):
        is_model = True  # its own audit says what is wrong
    if is_model:
        yield folder
        return
    for path in entries:
        if path.is_dir():
            yield from _search(path, above | {folder.resolve()})
        elif path.suffix.lower() in _SINGLE_FILES:
            splits = [split for split in inventory.split_paths(path) if split in entries]
            yield from [path] if path == splits[0] else []
        elif _is_loose(path.name) or not path.exists():  # or a link to a model that is gone
            yield path


def _entries(folder: Path) -> list[Path]:
    return sorted(
        path
        for path in folder.iterdir()
        if not path.name.startswith(".") and not inventory.is_clutter(path.name)
    )


def _are_one_model(entries: list[Path]) -> bool:
    """A repository of GGUF files often has a config and a tokenizer too, which are no model by themselves."""
    marks = [path.name.lower() for path in entries if _marks_a_model(path)]
    if len({inventory.split_names(path.name)[0] for path in entries if inventory.is_gguf(path.name)}) > 1:
        return any(name != inventory.CONFIG and not inventory.is_read_by_loaders(name) for name in marks)
    # A stray weight file must not hide the models beside it.
    if all(map(_is_loose, marks)) and any(os.path.exists(path / inventory.CONFIG) for path in entries):
        return False
    return bool(marks)


def _is_loose(name: str) -> bool:
    """Whether a safetensors file is a checkpoint of its own, by its name."""
    is_part = inventory.stands_for_its_folder(name, [inventory.CONFIG])
    return name.lower().endswith(".safetensors") and not is_part


def _marks_a_model(path: Path) -> bool:
    name = path.name.lower()
    if path.is_dir() or name.endswith((*_SINGLE_FILES, ".py", ".jinja")):
        return False
    return name in _OWN_FILES or inventory.shapes_the_model(name)


def audit_each(given: Sequence[Location], audit_one: Callable[[Location], Report]) -> Report:
    """Each checkpoint is a check of the report, and has its own report among the `members`."""
    members, notes = [], []
    for location in dict.fromkeys(map(str, given)):
        found = models_in(location)
        for path in [location] if found is None else found:
            if found and Path(path).is_dir() and not any(_search(Path(path), frozenset())):
                notes.append(
                    Finding("no-checkpoint", "warning", "this folder holds no checkpoint", str(path))
                )
            else:
                members.append(_surviving(str(path), audit_one))
    count = f"{len(members):,} checkpoint{'s' * (len(members) != 1)}"
    report = assemble(
        "audit", [Outcome(_as_check(member)) for member in members], Subject(path=count, format=None)
    )
    # Not folded: that would name one model for the faults of several.
    findings = [*notes, *(_placed(finding, member) for member in members for finding in member.findings)]
    findings.sort(key=lambda finding: ("error", "warning", "info").index(finding.severity))
    return report.model_copy(update={"findings": findings, "members": members})


def _surviving(path: str, audit_one: Callable[[Location], Report]) -> Report:
    try:
        return audit_one(path)
    except CheckpointError as error:
        finding = error.finding
    except Exception as error:  # whatever stops one audit must not hide the others
        cause = str(error) if isinstance(error, WeighbridgeError) else f"{type(error).__name__}: {error}"
        finding = Finding("not-audited", "error", "the audit could not run", found=cause)
    check = Check(name="audit", status="failed", summary="could not run")
    return assemble("audit", [Outcome(check, [finding])], Subject(path=path, format=None))


def _as_check(member: Report) -> Check:
    first = next((check for check in member.checks if check.status != "skipped"), member.checks[0])
    errors = dict.fromkeys(finding.code for finding in member.findings if finding.severity == "error")
    skipped = [check.name for check in member.checks if check.status == "skipped"]
    parts = (
        member.checkpoint.format,
        first.summary,
        ", ".join(errors),
        skipped and f"skipped: {', '.join(skipped)}",
    )
    return Check(
        name=member.checkpoint.path,
        status="passed" if member.passed else "failed",
        summary="; ".join(str(part) for part in parts if part),
        backend=first.backend,
        figures=first.figures,
    )


def _placed(finding: Finding, member: Report) -> Finding:
    path = member.checkpoint.path
    if finding.file is None or finding.file in (path, Path(path).name):
        return replace(finding, file=path)
    return replace(finding, file=str(Path(path, finding.file)))
