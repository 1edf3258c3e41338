"""`weighbridge.card`: a model card's metadata and section, from a report."""

import os
from dataclasses import replace
from pathlib import Path, PurePath

from weighbridge.cards.front_matter import Card
from weighbridge.cards.metadata import BEGIN, SECTION, Release, describing, is_mended
from weighbridge.cards.section import Place, passed, profile_of, scheme_shares, section
from weighbridge.formats.opening import Opener
from weighbridge.ir.dtypes import ITEM_BYTES
from weighbridge.ir.findings import RefusedError, WeighbridgeError
from weighbridge.reports.model import Report, Subject
from weighbridge.storage import inventory
from weighbridge.storage.hub.identity import is_hub_id, repository_of
from weighbridge.storage.paths import check_writable, local_path, replace_file
from weighbridge.storage.text import read_text
from weighbridge.verifiers.gate.releases import find_report

# The checks that read the checkpoint's own files.
_EVIDENCE = ("audit", "weights", "forward", "model", "kv", "serve")


def card(
    report: Report | str | Path,
    *,
    base_model: str | None = None,
    repo: str | None = None,
    into: str | Path | None = None,
) -> str:
    """A model card with the Hub's metadata and what a report measured. A failed report raises `RefusedError`.

    `report` may be a release that holds one, as for `gate`.
    `repo` is the Hub id that the model will have. `into` is a README to update, whose own text stays.

        weighbridge.card("report.json", base_model="org/model", repo="me/model-w4", into="w4/README.md")
    """
    for option, name in (("--base-model", base_model), ("--repo", repo)):
        if name is not None and not is_hub_id(name):
            raise WeighbridgeError(f"{option} takes a Hub id like org/name, not {name!r}")
    path = None if into is None else _readme(into)
    report = find_report(Opener(), report).report
    _demand_evidence(report)
    old = Card.parse(read_text(path), path) if path and path.exists() else Card("", {}, "")
    shares = scheme_shares(report)
    schemes = None if shares is None else [name for name in shares if name not in ITEM_BYTES]
    release = Release(report.checkpoint.format or "unknown", schemes, base_model or _base_model(report))
    # The Hub would list an unquantized copy as a fine-tune of its source.
    listed = release if release.is_quantized else replace(release, base_model=base_model)
    new = describing(old, listed, is_copied=not is_mended(old))
    text = section(report, release, _hub_id(report.reference), _place(report.checkpoint, repo))
    if SECTION.search(old.body):
        body = SECTION.sub(lambda _: text, old.body, count=1)
    elif BEGIN in old.body.splitlines():
        raise WeighbridgeError(f"{path}: the section that begins with {BEGIN} has no end. Remove that line.")
    else:  # first, since the text below may be about the original
        body = f"\n{text}" + ("\n" + old.body.lstrip("\n") if old.body.strip() else "")
    result = str(replace(new, body=body))
    if path is not None:
        replace_file(path, result.encode())
    return result


def _readme(given: str | Path) -> Path:
    path = local_path(given)
    path = path / "README.md" if path.is_dir() else path
    if path.suffix.lower() != ".md":
        raise WeighbridgeError(f"{path}: --into takes a Markdown file, or the folder that holds README.md")
    check_writable(path)
    return path


def _demand_evidence(report: Report) -> None:
    if report.members:
        raise WeighbridgeError(
            "this report is about several checkpoints. Audit the one that the card is for."
        )
    faults = [f"the {check.name} check failed" for check in report.checks if check.status == "failed"]
    faults += [finding.code for finding in report.findings if finding.severity == "error"]
    if faults or not report.passed:
        causes = f" ({', '.join(dict.fromkeys(faults))})" if faults else ""
        raise RefusedError(f"the report did not pass{causes}, so it supports no card")
    if not any(passed(report, name) for name in _EVIDENCE):
        raise WeighbridgeError(
            "no check of this report read the model's files. "
            "Run `weighbridge verify PATH --report FILE.json`."
        )


def _base_model(report: Report) -> str | None:
    """A dense reference is the original. Any other may only be a step on the way from it."""
    reference, profile = _hub_id(report.reference), profile_of(report)
    if reference == _hub_id(report.checkpoint):
        reference = None
    if reference and report.reference and report.reference.format == "dense":
        return reference
    return repository_of((profile and profile.base_model) or "") or reference


def _hub_id(subject: Subject | None) -> str | None:
    return repository_of(subject.path) if subject and subject.hub_commit else None


def _place(subject: Subject, repo: str | None) -> Place:
    """Of a local path only the last part is given, as something that no server takes for an option."""
    path = PurePath(subject.path.partition("@")[0] if subject.hub_commit else subject.path)
    file = None
    if subject.format == "gguf":
        names = [*(subject.files or subject.sighting.files), path.name]
        file = next((inventory.split_names(name)[0] for name in names if inventory.is_gguf(name)), None)
    is_file = inventory.is_gguf(path.name)
    folder = path.parent if is_file else path
    # Servers take a repository, and no subfolder of one.
    hub_id = _hub_id(subject) if len(folder.parts) == 2 else None
    parts = ["" if is_file or path.name == os.pardir else path.name, file or ""]
    return Place(os.path.join(os.curdir, *filter(None, parts)), repo or hub_id, file)
